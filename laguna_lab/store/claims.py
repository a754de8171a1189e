"""A forward for released programs. New code imports folder_lock.py."""

from .folder_lock import ContainerExists

__all__ = ["ContainerExists"]
