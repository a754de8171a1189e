"""Locks between processes. The system releases one when its holder dies, so a kill never leaves a stale lock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def file_lock(
    path: Path, timeout: float | None = None, *, on_wait: Callable[[], None] = lambda: None, remove: bool = False
) -> Iterator[None]:
    """Hold the lock file `path` against other processes and threads, or raise TimeoutError after `timeout` seconds.

    on_wait: called once if another holds the lock, before the wait. It may raise, to give up.
    remove: delete the lock file at the end.
    """
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        on_wait()
        lock.acquire(timeout=-1 if timeout is None else timeout)
    try:
        yield
    finally:
        if remove:
            with suppress(OSError):  # while still locked, so that a waiter sees the file is gone and makes a new one
                path.unlink()
        lock.release()
