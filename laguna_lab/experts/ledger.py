"""Which experts are in the cache: every decision, and no I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import LagunaError
from .policy import Key, Policy


class Round(NamedTuple):
    keys: list[Key]  # now in the cache together
    evicted: list[Key]
    waiting: list[Key]  # did not fit beside `keys`


class Ledger:
    def __init__(self, policy: Policy, capacity: int, sizes: Mapping[int, int]) -> None:
        """`capacity` is in bytes, as are `sizes`: an expert's size may differ from layer to layer."""
        self.policy, self.capacity, self.sizes = policy, capacity, sizes
        self.cached: set[Key] = set()
        self.used = 0

    def admit(self, keys: Sequence[Key]) -> Round:
        """Make room for as many of one layer's experts as fit at once. All are looked up before any is admitted."""
        size = self.sizes[keys[0][0]]
        held = [key for key in keys if key in self.cached]
        missing = [key for key in keys if key not in self.cached]
        room = self.capacity // size - len(held)
        in_use, evicted = {*held, *missing[:room]}, []
        for key in missing[:room]:
            while self.used + size > self.capacity:
                victim = self.policy.evict(in_use)
                if victim in in_use or victim not in self.cached:
                    raise LagunaError(f"The cache policy evicted {victim}, which is in use or not in the cache.")
                self.cached.remove(victim)
                self.used -= self.sizes[victim[0]]
                evicted.append(victim)
            self.cached.add(key)
            self.used += size
            self.policy.admitted(key)
        return Round(held + missing[:room], evicted, missing[room:])
