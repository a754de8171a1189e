"""The live expert cache: slots of memory that follow the ledger's decisions."""

import mmap
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from ..kernels.memory import map_memory
from ..probes import Probes
from .ledger import Ledger
from .policy import Key, Policy
from .reader import ExpertReader


class Pool:
    """Slots of one size, in one block of memory, so that one kernel launch can reach any of them."""

    def __init__(self, size: int, slots: int) -> None:
        self.size = size
        self._mapping = map_memory(size * slots)
        self.memory = np.frombuffer(self._mapping, np.uint8)
        self.free = list(range(size * (slots - 1), -1, -size))  # offsets; the one freed last is used first

    def give_back(self, start: int) -> None:
        """Return a free slot's pages to the system."""
        with suppress(AttributeError, OSError):
            self._mapping.madvise(mmap.MADV_DONTNEED, start, self.size)


class ExpertCache:
    def __init__(
        self,
        reader: ExpertReader,
        sizes: Mapping[int, int],
        slots: int,
        new_policy: Callable[[], Policy],
        probes: Probes,
    ) -> None:
        """`sizes` is the bytes of one expert, by layer. The cache has room for `slots` of the largest."""
        self.hits = self.misses = self.bytes_read = 0
        self.stall_seconds = 0.0
        self._reader, self._sizes, self._new_policy = reader, sizes, new_policy
        self._probes = probes
        self._capacity = slots * max(sizes.values(), default=0)
        self._clear()

    def _clear(self) -> None:
        self._ledger = Ledger(self._new_policy(), self._capacity, self._sizes)
        self._pools = {size: Pool(size, self._capacity // size) for size in set(self._sizes.values())}
        self._starts: dict[Key, int] = {}  # where each cached expert lies in its pool
        self._unfilled: set[Key] = set()  # admitted, but its read has not finished: it failed, or was interrupted
        self._in_order = True

    def close(self) -> None:
        self._pools, self._in_order = {}, False

    def fetch(self, layer: int, experts: list[int]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Bring in a layer's distinct `experts`, in as many rounds as the cache's size makes necessary.

        Each round yields its experts, a block of memory, and where each one's record starts in it. They stay there
        until the next round.
        """
        if not self._in_order:  # Ctrl-C fell between two of the lines below that change the books
            self._clear()
        pool = self._pools[self._sizes[layer]]
        waiting = [(layer, expert) for expert in experts]
        missing = [key for key in waiting if key not in self._starts or key in self._unfilled]
        self.hits += len(waiting) - len(missing)
        self.misses += len(missing)
        if self._probes.listeners:
            self._probes.emit("experts", layer=layer, experts=experts, misses=[expert for _, expert in missing])
        self._ledger.policy.requested(waiting)

        while waiting:
            if missing:
                keys, waiting = self._place(waiting, pool)
                self._fill([key for key in keys if key in self._unfilled], pool)
            else:
                keys, waiting = waiting, []
            yield np.array([expert for _, expert in keys]), pool.memory, np.array([self._starts[key] for key in keys])

    def _place(self, wanted: list[Key], pool: Pool) -> tuple[list[Key], list[Key]]:
        self._reader.settle()
        self._in_order = False
        keys, evicted, waiting = self._ledger.admit(wanted)
        for key in evicted:
            owner = self._pools[self._sizes[key[0]]]
            owner.free.append(self._starts.pop(key))
            self._unfilled.discard(key)
            if len(self._pools) > 1:  # its bytes may now be spent in another pool
                owner.give_back(owner.free[-1])
        for key in keys:
            if key not in self._starts:
                self._starts[key] = pool.free.pop()
                self._unfilled.add(key)
        self._in_order = True
        return keys, waiting

    def _fill(self, keys: list[Key], pool: Pool) -> None:
        began = time.perf_counter()
        self._reader.read({key: pool.memory[self._starts[key] :][: pool.size] for key in keys})
        self._unfilled.difference_update(keys)
        self.bytes_read += len(keys) * pool.size
        self.stall_seconds += time.perf_counter() - began
