"""Writing files that survive a kill or a power cut. Failures raise OSError, for the caller to explain."""

import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    from . import windows

TEMP_SUFFIX = ".new"  # of every file that `atomic_write` has not yet renamed
RENAME_WAITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # seconds


@contextmanager
def atomic_write(
    path: Path, *, sole_writer: bool = False, durable: bool = True, private: bool = False
) -> Iterator[BinaryIO]:
    """Write a temporary file beside `path`, then rename it. So `path` is either the old file or the whole new one.

    An error removes the temporary file; a kill leaves it. Its name is random, so writers of one path do not collide.

    sole_writer: the caller holds a lock, so the name is fixed (TEMP_SUFFIX is added) and replaces what a kill left.
    durable: wait until the file and its name are on the disk. Without this, a power cut may leave it damaged.
    private: only this user may read a new file. A replaced file keeps its mode and its group in any case.
    """
    temporary = path.with_name((path.name if sole_writer else f".laguna-lab-{secrets.token_hex(6)}") + TEMP_SUFFIX)
    mode = 0o600 if private or os.path.exists(path) else 0o666
    try:
        if sole_writer:
            temporary.unlink(missing_ok=True)
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            _copy_permissions(path, temporary)
            yield file
            if durable:
                sync_file(file)
        rename(temporary, path, durable)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and str(error.filename) == str(temporary):
            error.filename = str(path)  # name the user's file, not the temporary one
        raise


def _copy_permissions(old: Path, temporary: Path) -> None:
    """If there is no old file, or its group cannot be set, the new file keeps its own mode."""
    if sys.platform != "win32":  # where a file has its folder's permissions
        with suppress(OSError):
            status = old.stat()
            os.chown(temporary, -1, status.st_gid)
            temporary.chmod(status.st_mode & 0o777)


def rename(old: Path, new: Path, durable: bool = True) -> None:
    """Rename a file atomically within its folder, replacing any file of the new name.

    Windows refuses while another program has either file open, as a reader or a virus scanner has for a moment.
    """
    for seconds in RENAME_WAITS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            os.replace(old, new)
            break
        time.sleep(seconds)
    else:
        os.replace(old, new)
    if durable:
        sync_folder(new.parent)


def sync_file(file: BinaryIO) -> None:
    """Wait until all that was written to a file is on the disk."""
    file.flush()
    _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Flush the folder's entries to the disk. Windows and some network disks cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync leaves the bytes in the drive's own cache
        import fcntl

        with suppress(OSError):  # network disks lack this
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def preallocate(file: BinaryIO, nbytes: int) -> None:
    """Extend a file with zeros. Where the system can, it takes the space at once, so the file lies in one piece."""
    file.flush()
    if sys.platform == "win32":
        return windows.set_size(file, nbytes)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, nbytes)
    file.truncate(nbytes)


def bypass_page_cache(file: BinaryIO) -> None:
    """On macOS, keep what is written out of the page cache, since even a direct read would use a copy there."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)


def drop_page_cache(file: BinaryIO, offset: int = 0, length: int = 0) -> None:
    """Evict a range of a file, by default all of it, from the page cache. Dirty pages start being written."""
    with suppress(AttributeError, OSError):  # only Linux has posix_fadvise
        os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def is_link(path: Path) -> bool:
    """A symbolic link, or one of Windows' junctions, which `Path.is_symlink` takes for plain folders."""
    try:
        os.readlink(path)
    except (OSError, ValueError):  # ValueError is for other reparse points, such as OneDrive's
        return False
    return True


def hard_link(original: Path, link: Path) -> bool:
    """Give a file a second name. False where that cannot be done: on another drive, or on a file system like exFAT."""
    try:
        link.hardlink_to(original.resolve())
    except OSError:
        return False
    return True


def free_disk_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def check_can_write(folder: Path) -> None:
    """Raise unless a file can be made in the folder. Permissions alone would not show a read-only disk."""
    tempfile.TemporaryFile(dir=folder).close()
