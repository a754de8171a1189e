"""The `laguna-lab` command, and the command line of app.py."""

from .commands import app_main, main

__all__ = ["app_main", "main"]
