"""A forward for released programs. New code imports system/available.py."""

from ..system.available import peak_rss_bytes

__all__ = ["peak_rss_bytes"]
