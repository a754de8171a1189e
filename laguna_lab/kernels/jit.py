"""How kernels are compiled, cached between runs, and given threads."""

import ctypes
import functools
import hashlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import event, sigutils
from numba.extending import register_jitable

from ..errors import LagunaError, whole_number
from ..system.cores import fast_cores
from ..system.files import check_can_write
from .isa import ISA

log = logging.getLogger(__name__)

# Work on fewer rows than this stays on the calling thread: waking the others would cost more than it saves.
FEW_ROWS = 32

KERNELS: dict[Any, tuple[str, ...]] = {}  # each kernel, and the argument types that it is compiled for

# numba's fallback threading layer aborts the process when two threads enter it, even on behalf of two models.
LAUNCH_LOCK = threading.RLock()


class Launch:
    """What the holder of LAUNCH_LOCK has chosen. A kernel that asked numba itself could not be cached."""

    workers = 1  # the threads among which a kernel shares its work


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that is compiled into the kernels that call it. It cannot allocate, so it counts no references."""
    return register_jitable(forceinline=True, _nrt=False, error_model="numpy")(function)


def kernel(*signatures: str, parallel: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A function that Python calls. It releases the GIL, and its machine code is kept on disk.

    It returns one array at most. numba runs Python code to hand back each array of a tuple, and does not check for
    errors there, so Ctrl-C would come out as a SystemError. Kernels that only other kernels call may return tuples.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # Only loops that say `prange` run in parallel; numba would otherwise launch threads for np.zeros too.
        only_prange = dict.fromkeys(["comprehension", "reduction", "inplace_binop", "setitem", "numpy"], False)
        compiled = numba.njit(function, nogil=True, error_model="numpy", parallel=parallel and only_prange)
        if folder := _cache_folder():
            # numba reads this setting once, here; other users of numba in the process keep their own.
            theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
            try:
                compiled.enable_caching()
            finally:
                numba.config.CACHE_DIR = theirs
        KERNELS[compiled] = signatures
        return compiled

    return decorate


@functools.cache
def _cache_folder() -> Path | None:
    """A folder named after all the kernels' source, since numba misses changes to a helper in another file."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("laguna-lab", appauthor=False))
    folder = root / "kernels" / f"{ISA}-{hashlib.sha256(source).hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        check_can_write(folder)
    except OSError as error:
        log.warning("Cannot keep compiled kernels (%s), so each run compiles them. Set NUMBA_CACHE_DIR.", error)
        return None
    return folder


class _CompileNotice(event.Listener):
    """Explains the wait, once. numba sends this event only when its cache has nothing to offer."""

    said = False

    def on_start(self, compilation: Any) -> None:
        if not self.said and KERNELS.get(compilation.data["dispatcher"]):
            self.said = True
            log.warning("Compiling kernels for this CPU (%s). This takes about a minute; later runs reuse them.", ISA)

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


def compile_kernels() -> None:
    """Compile or load every kernel now, so that the wait is not part of the first token."""
    for compiled, signatures in list(KERNELS.items()):  # another thread may add a format's product
        for signature in signatures:
            compiled.compile(sigutils.normalize_signature(f"({signature},)")[0])  # a call's own cache key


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
        ours, theirs = Launch.workers, numba.get_num_threads()
        try:
            Launch.workers = count
            if count != theirs:
                numba.set_num_threads(count)
            yield
        finally:
            Launch.workers = ours
            if count != theirs:
                numba.set_num_threads(theirs)


def release_workers() -> None:
    """End the workers that this thread's launches have started, so that another thread's run at full speed.

    OpenMP keeps a pool for each thread that launches. Once there are more workers than cores, they sleep between
    launches instead of spinning, which halves a small model's speed. The next launch starts a new pool.
    """
    with LAUNCH_LOCK, suppress(ValueError, AttributeError, OSError):  # no launch yet; or OpenMP is older than 5.0
        if numba.threading_layer() == "omp":
            ctypes.CDLL(sys.modules["numba.np.ufunc.omppool"].__file__).omp_pause_resource_all(1)  # omp_pause_soft
