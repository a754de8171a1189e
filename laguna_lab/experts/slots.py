"""The memory that experts are read into."""

from collections.abc import Iterable, Mapping

import numpy as np

from laguna_lab.system.memory import give_back, map_memory


class Pool:
    """Slots of one size, in one block of memory, so that one kernel launch can reach any of them."""

    def __init__(self, size: int, slots: int) -> None:
        self.size = size
        self.mapping = map_memory(size * slots)
        self.memory = np.frombuffer(self.mapping, np.uint8)
        # The byte offsets of unused slots. A free slot is in RAM, and is reused first; an untouched one is not.
        self.free: list[int] = []
        self.untouched = list(range(size * (slots - 1), -1, -size))

    @property
    def resident_bytes(self) -> int:
        return len(self.memory) - self.size * len(self.untouched)


class Slots:
    """A pool for each size of expert. Together they keep no more than `limit` bytes in RAM."""

    def __init__(self, counts: Mapping[int, int], limit: int) -> None:
        """`counts` maps each size of expert to the most slots that can be in use at once."""
        self.pools = {size: Pool(size, count) for size, count in counts.items()}
        self.limit = limit

    def resident_bytes(self) -> int:
        return sum(pool.resident_bytes for pool in self.pools.values())

    def take(self, size: int) -> int:
        pool = self.pools[size]
        if pool.free:
            return pool.free.pop()
        start = pool.untouched.pop()
        self.trim(self.limit)  # another pool may have to give up free slots for this one
        return start

    def release(self, size: int, start: int) -> None:
        self.pools[size].free.append(start)

    def trim(self, limit: int) -> None:
        """Return free slots to the system until at most `limit` bytes are resident."""
        self.limit = limit
        excess = self.resident_bytes() - limit
        for pool in self.pools.values():
            while excess > 0 and pool.free:
                give_back(pool.mapping, pool.free[-1], pool.size)
                pool.untouched.append(pool.free.pop())
                excess -= pool.size

    def release_all_but(self, kept: Iterable[tuple[int, int]]) -> None:
        """Rebuild the free lists, given the size and offset of each slot that is still in use."""
        taken = set(kept)
        for size, pool in self.pools.items():
            untouched = set(pool.untouched)
            starts = range(0, len(pool.memory), size)
            pool.free = [start for start in starts if start not in untouched and (size, start) not in taken]
        self.trim(self.limit)
