"""Compiling a model's kernels before it answers: on several cores, and while its weights are still on their way.

numba's compiler is mostly Python and holds one lock, so threads would gain nothing. Child processes fill the cache on
disk instead, and take the compiler's memory with them when they end. They only save time: whatever they leave undone,
for any reason, this process compiles, and any error shows then.
"""

import gc
import logging
import sys
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from subprocess import Popen

from laguna_lab.kernels.code_cache import CACHE_ROOT, cache_folder
from laguna_lab.kernels.jit import announce_compiling, default_threads
from laguna_lab.kernels.ops.variants import VARIANTS
from laguna_lab.model.needs import decoder_kernels
from laguna_lab.plan.budget import RUNTIME_BYTES, parse_ram
from laguna_lab.system.children import python_child
from laguna_lab.weights.container.manifest import Manifest

log = logging.getLogger(__name__)

CHILD_BYTES = 500_000_000  # more than a child takes, even for all the kernels of a model in many formats
MOST_CHILDREN = 4  # more would all wait for the slowest kernel
KERNELS_PER_CHILD = 3  # the fewest that are worth starting one for
REPORT_SECONDS = 4.0


def compile_missing(names: Collection[str], threads: int, ram: int) -> None:
    """Compile those of these kernels that are not yet on disk, on up to `threads` cores and within `ram`."""
    if missing := _missing(names):
        children = _child_count(missing, threads, ram)
        with _compiling(missing, children if children > 1 else 0):  # one would be no faster than this process
            pass


@contextmanager
def compiling_for(manifest: Manifest, ram: int | None = None, kv: str | None = None) -> Iterator[None]:
    """Surrounds a download and its conversion. Once it ends, the kernels that this model needs are on disk.

    `ram` and `kv` are those that it will be loaded with, if that is known.
    """
    missing = _missing(decoder_kernels(manifest, kv or ("f32" if manifest.exact else "f16")))
    if missing and cache_folder():
        with _compiling(missing, _child_count(missing, default_threads(), parse_ram(ram))):
            yield
    else:
        yield


def load_kernels(names: Collection[str]) -> None:
    """Bring them into this process, so that no token waits for one."""
    for name in sorted(names):
        VARIANTS[name].compile()


def _missing(names: Collection[str]) -> list[str]:
    return [name for name, variant in VARIANTS.items() if name in names and not variant.is_compiled()]


def _child_count(missing: list[str], threads: int, ram: int) -> int:
    worthwhile, fit = -(-len(missing) // KERNELS_PER_CHILD), max(ram - RUNTIME_BYTES, 0) // CHILD_BYTES
    return min(threads, worthwhile, fit, MOST_CHILDREN) if cache_folder() else 0


@contextmanager
def _compiling(names: list[str], children: int) -> Iterator[None]:
    """Children compile during the block. At its end, wait for them, and do the rest. An error stops them at once."""
    announce_compiling()
    work = _Work(names)
    with ThreadPoolExecutor(MOST_CHILDREN) as feeders, ExitStack() as running:
        feeding: list[Future[None]] = []
        with suppress(OSError):  # no process can be started
            for _ in range(children):
                code = f"import {__name__}; {__name__}.compile_as_asked()"
                child = running.enter_context(python_child(code, NUMBA_CACHE_DIR=str(CACHE_ROOT)))
                feeding.append(feeders.submit(work.feed, child))
        yield
        while wait(feeding, timeout=0.2).not_done:
            work.report(list(work.with_children))
    for name in _missing(names):
        work.report([name])
        VARIANTS[name].compile()


class _Work:
    """The kernels to compile, which children take one at a time as they become free."""

    def __init__(self, names: list[str]) -> None:
        self._names, self._waiting = names, deque(names)
        self.with_children: list[str] = []
        self._reported: list[str] = []
        self._quiet_until = time.monotonic() + REPORT_SECONDS

    def feed(self, child: Popen[str]) -> None:
        """Hand a child one name after another, until there is none left or it has died."""
        assert child.stdin
        assert child.stdout
        with suppress(IndexError, OSError, ValueError):  # none is left; or its pipes are broken, or closed
            while child.poll() is None:
                self.with_children.append(name := self._waiting.popleft())
                try:
                    print(name, file=child.stdin, flush=True)
                    if f"{name}\n" not in child.stdout:  # reads up to that line
                        return
                finally:
                    self.with_children.remove(name)

    def report(self, now: list[str]) -> None:
        """Say how far it is, at most every few seconds. Terminals, notebooks and the app all show a warning."""
        if now and now != self._reported and time.monotonic() >= self._quiet_until:
            self._reported, self._quiet_until = now, time.monotonic() + REPORT_SECONDS
            done = len(self._names) - len(_missing(self._names))
            log.warning("Compiling kernels: %d of %d done, now %s.", done, len(self._names), ", ".join(sorted(now)))


def compile_as_asked() -> None:
    """A child's life: compile each kernel that is named on its input, and then repeat the name."""
    gc.disable()  # collecting would take a tenth of the time, and free little
    for line in sys.stdin:
        VARIANTS[line.strip()].compile()
        print(line.strip(), flush=True)
