"""A child process that answers requests, each within limits on its CPU time, its memory and its reply.

Nothing can stop a thread in the middle of a large allocation, but a process can be killed. The limits are checked from
outside, since Linux, macOS and Windows have no common way to set them.
"""

import atexit
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from .children import python_process

CHECK_SECONDS = 0.002  # between checks. A process can fill only a few MB of new memory in that time
IDLE_BYTES = 32 << 20  # a child that keeps more than this after a request is ended, which frees the memory


class Limits(NamedTuple):
    """What one request may take."""

    cpu_seconds: float
    memory_bytes: int  # beyond what the child had at its start
    reply_bytes: int


class OverLimit(Exception):
    """The child passed a limit, and was killed. The message completes "it ...", as "needs more than 64 MB"."""


class LimitedChild:
    """Runs a Python script that prints its process id, and then one line for each line of its input.

    The child starts with the first request, and again after it has ended. Only one thread asks at a time.
    """

    def __init__(self, script: Path) -> None:
        self._script, self._lock = script, threading.Lock()
        self._running = ExitStack()
        self._child: Any = None
        atexit.register(self.close)

    def ask(self, request: bytes, limits: Limits) -> bytes:
        """The child's reply. Raises OverLimit, or an OSError if the child cannot start or dies."""
        with self._lock:
            try:
                child = self._child if self._child and self._child.poll() is None else self._start()
                with self._watched(limits):
                    child.stdin.writelines([request, b"\n"])
                    child.stdin.flush()
                    reply = child.stdout.readline(limits.reply_bytes + 1)
                if len(reply) > limits.reply_bytes:
                    raise OverLimit(f"writes more than {limits.reply_bytes / 1e6:.0f} MB")
                if not reply.endswith(b"\n"):
                    raise ChildProcessError("its process ended without a reply")
                if self._grown_bytes() > IDLE_BYTES:
                    self.close()
                return reply
            except BaseException as error:  # Ctrl-C too: the unread reply would go to the next request
                self.close()
                if isinstance(error, psutil.Error):
                    raise ChildProcessError(str(error)) from error
                raise

    def close(self) -> None:
        self._child = None
        self._running.close()

    def _start(self) -> Any:
        self.close()
        self._child = child = self._running.enter_context(python_process(str(self._script), stderr=subprocess.DEVNULL))
        # In a virtual environment on Windows, `child` is only a launcher, so the script gives its own id.
        if not (pid := child.stdout.readline().strip()).isdigit():
            raise ChildProcessError(f"{sys.executable} could not run {self._script}")
        self._process = psutil.Process(int(pid))
        self._bytes_at_start = self._process.memory_info().rss
        return child

    def _grown_bytes(self) -> int:
        return self._process.memory_info().rss - self._bytes_at_start

    def _cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system

    @contextmanager
    def _watched(self, limits: Limits) -> Iterator[None]:
        """During the block, a thread kills the child as soon as it passes a limit. The block then raises OverLimit."""
        done, passed, deadline = threading.Event(), list[str](), self._cpu_seconds() + limits.cpu_seconds

        def watch() -> None:
            with suppress(psutil.Error):  # the child has died, which the block will notice too
                while not passed and not done.wait(CHECK_SECONDS):
                    if self._grown_bytes() > limits.memory_bytes:
                        passed.append(f"needs more than {limits.memory_bytes / 1e6:.0f} MB of memory")
                    elif self._cpu_seconds() > deadline:
                        passed.append(f"still runs after {limits.cpu_seconds:.0f} seconds")
                if passed:
                    self._process.kill()

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
            if passed:
                raise OverLimit(passed[0])
