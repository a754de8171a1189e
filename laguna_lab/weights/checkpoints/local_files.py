"""Checks on a checkpoint's files that are already on disk: that they are sound, and that they stay the same."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from laguna_lab.errors import LagunaError, reading


class SourceChanged(LagunaError):
    """A file was written to or replaced during its conversion, so the result could mix two models."""


class Stamps:
    """The sizes and times of some files, from before any of them was read."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def check(self, path: Path) -> None:
        """Call this after reading, so that what was read is known to be of the original file."""
        if path in self._stamps and _stamp(path) != self._stamps[path]:
            raise SourceChanged(f"{path} changed during the conversion. Convert again once nothing is writing to it.")

    def check_all(self) -> None:
        for path in self._stamps:
            self.check(path)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """rsync can keep a file's size and modification time, but not the time of its last change."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def checksum_in_name(path: Path) -> str | None:
    """Download caches name a file after its hash: Ollama's directly, and Hugging Face's through a link."""
    blob = Path(os.readlink(path)) if path.is_symlink() else path
    found = re.fullmatch(r"(?:sha256-)?([0-9a-f]{64}|[0-9a-f]{40})", blob.name)
    return found[1] if found and blob.parent.name == "blobs" else None


def matches(path: Path, checksum: str, progress: Callable[[int], object]) -> bool:
    """`checksum` is a SHA-256, or Git's SHA-1 of a small file. `progress` is told how many bytes are done."""
    with reading(path), path.open("rb") as file:
        digest = hashlib.sha256() if len(checksum) == 64 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        while piece := file.read(8 << 20):
            digest.update(piece)
            progress(file.tell())
    return digest.hexdigest() == checksum
