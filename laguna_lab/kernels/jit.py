"""How kernels are declared, and given threads."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numba
from numba.core import event, sigutils

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.system.cores import fast_cores
from .compiler import Helper, Kernel
from .isa import ISA

log = logging.getLogger(__name__)


# All models share the worker threads, which serve one caller at a time.
LAUNCH_LOCK = threading.RLock()


class Launch:
    """The thread count that the holder of LAUNCH_LOCK has set."""

    workers = 1  # the threads among which a kernel shares its work


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that is compiled into the kernels that call it. It cannot allocate, so it counts no references."""
    return Helper(function)


def kernel(signature: str = "", announce: bool | None = None) -> Callable[[Any], Any]:
    """A function that Python calls. It releases the GIL, and its machine code is kept on disk.

    It is compiled on first use or, for the argument types in `signature`, ahead of that. With `announce`, which is the
    default if there is a signature, the user is told why they wait.

    It returns one array at most. numba runs Python code to hand back each array of a tuple, and does not check for
    errors there, so Ctrl-C would come out as a SystemError. Kernels that only other kernels call may return tuples.
    """

    def decorate(function: Callable[..., Any]) -> Kernel:
        compiled = Kernel(function)
        compiled.signature, compiled.announce = signature, bool(signature) if announce is None else announce
        return compiled

    return decorate


class Variant(NamedTuple):
    """A kernel with the types of its arguments: what is compiled in one go, and kept in one file."""

    kernel: Any
    arguments: tuple

    @classmethod
    def declared(cls, kernel: Any) -> "Variant":
        return cls(kernel, tuple(sigutils.normalize_signature(f"({kernel.signature},)")[0]))

    @property
    def name(self) -> str:
        return self.kernel.__qualname__.strip("_")

    def compile(self) -> None:
        """Or load it, if it is on disk."""
        self.kernel.compile(self.arguments)

    def is_compiled(self) -> bool:
        """In this process, or on disk."""
        return self.arguments in self.kernel.overloads or self.kernel.code_cache.has(self.arguments)


@functools.cache  # so that it is logged once
def announce_compiling() -> None:
    log.warning("Compiling kernels for this CPU (%s). This usually takes under a minute; later runs reuse them.", ISA)


class _CompileNotice(event.Listener):
    """Explains the wait for a kernel's first use. numba sends this event only when the cache has nothing to offer."""

    def on_start(self, compilation: Any) -> None:
        if getattr(compilation.data["dispatcher"], "announce", False):
            announce_compiling()

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


def max_threads() -> int:
    return int(numba.config.NUMBA_NUM_THREADS)


@functools.cache
def default_threads() -> int:
    return min(fast_cores(), max_threads())


def thread_count(threads: int | None) -> int:
    """A user's setting, checked."""
    threads = default_threads() if threads is None else whole_number("threads", threads, 1)
    if threads > max_threads():
        raise LagunaError(f"threads is {threads}, but numba has {max_threads()}. Lower it, or set NUMBA_NUM_THREADS.")
    return threads


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Run kernels on `count` threads. Every call of a kernel belongs inside this block."""
    with LAUNCH_LOCK:
        before = Launch.workers
        try:
            Launch.workers = count
            yield
        finally:
            Launch.workers = before
