"""Asking at the terminal, before a large download or a removal that breaks an export."""

import sys
from contextlib import suppress
from pathlib import Path

from laguna_lab.errors import LagunaError

LARGE_BYTES = 10 * 10**9


class LargeDownload(LagunaError):
    """A download needs consent, and there is no terminal to ask at. The argument is a sentence with the sizes."""

    def __str__(self) -> str:
        return f"{self.args[0]} To go ahead, add --yes (in Python, yes=True)."


def confirm_download(name: str, download_bytes: int, container_bytes: int, peak_bytes: int, folder: Path) -> None:
    if download_bytes < LARGE_BYTES:
        return
    cost = (
        f"{name} is a download of {download_bytes / 1e9:.0f} GB, and takes {container_bytes / 1e9:.0f} GB in {folder} "
        f"({peak_bytes / 1e9:.0f} GB at the peak)."
    )
    if not can_ask():
        raise LargeDownload(cost)
    if not user_agrees(cost):
        raise LagunaError("No weights were downloaded.")


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def user_agrees(warning: str) -> bool:
    print(f"{warning} Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    with suppress(UnicodeDecodeError):
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    return False
