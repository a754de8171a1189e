"""Direct I/O: reading files without the page cache, which would hold a second copy of the weights."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from laguna_lab.errors import LagunaError, cannot_read, reading
from .files import drop_page_cache
from .memory import mapped_zeros

if sys.platform == "win32":
    from . import windows

ALIGNMENT = 4096  # of the offsets, lengths and buffers of direct I/O


class DiskFile:
    """A file that is open for positioned reads: by direct I/O where there is that, or else through the page cache.

    Threads may share one. Offsets and buffers must be multiples of ALIGNMENT.
    """

    def __init__(self, path: Path, direct: bool = True) -> None:
        self.path = path
        with reading(path):
            file = _open_direct(path) if direct else None
            self.direct, self._file = file is not None, file or _open(path, direct=False)
        with suppress(AttributeError, OSError):  # readahead would leave pages in the cache that we never drop
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def stamp(self) -> tuple[int, int, int]:
        """The inode, size and modification time, which show whether the file has changed."""
        try:  # here and in `read`, `with reading` would slow every expert's read
            status = os.fstat(self._file.fileno())
        except OSError as error:
            raise cannot_read(self.path, error) from error
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, offset: int, buffer: np.ndarray, needed: int | None = None) -> None:
        """Fill a flat uint8 array, or raise. At the end of the file, its first `needed` bytes are enough."""
        done, needed = 0, len(buffer) if needed is None else needed
        try:
            while done < needed:
                start = done - done % ALIGNMENT if self.direct else done
                end = start + self._read_some(offset + start, buffer[start : start + (1 << 30)])  # macOS: under 2 GiB
                if end <= done:
                    raise LagunaError(f"{self.path} is truncated: a read ended before byte {offset + needed}.")
                done = end
        except OSError as error:
            raise cannot_read(self.path, error) from error
        if not self.direct:
            drop_page_cache(self._file, offset, len(buffer))

    def pieces(self) -> Iterator[memoryview]:
        """The whole file, in order. Each piece is overwritten by the next."""
        buffer, size = mapped_zeros((8 << 20,)), self.stamp()[1]
        for offset in range(0, size, len(buffer)):
            count = min(len(buffer), size - offset)
            self.read(offset, buffer, count)
            yield buffer[:count].data

    def close(self) -> None:
        self._file.close()

    def _read_some(self, offset: int, buffer: np.ndarray) -> int:
        return _read_at(self._file, buffer, offset)


def _open_direct(path: Path) -> FileIO | None:
    """None where the file system has no direct I/O. Some refuse it only at the first read."""
    with suppress(OSError), ExitStack() as cleanup:
        file = cleanup.enter_context(_open(path, direct=True))
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        _read_at(file, mapped_zeros((ALIGNMENT,)), 0)
        cleanup.pop_all()
        return file
    return None


def _open(path: Path, direct: bool) -> FileIO:
    if sys.platform == "win32":
        return FileIO(windows.open_overlapped(path, direct))
    extra = os.O_DIRECT if direct and sys.platform != "darwin" else 0
    return FileIO(path, opener=lambda name, flags: os.open(name, flags | extra))


def _read_at(file: FileIO, buffer: np.ndarray, offset: int) -> int:
    if sys.platform == "win32":
        return windows.read_at(file.fileno(), buffer, offset)
    return os.preadv(file.fileno(), [buffer.data], offset)
