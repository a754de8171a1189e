"""The Policy seam: which expert leaves when the cache is full. A policy does no I/O and never alters routing."""

from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from typing import Protocol

Key = tuple[int, int]  # layer, expert


class Policy(Protocol):
    def requested(self, keys: Sequence[Key]) -> None:
        """One event: the distinct experts that one layer needs for one chunk, cached or not."""

    def admitted(self, key: Key) -> None: ...

    def evict(self, in_use: Container[Key]) -> Key:
        """Choose a cached expert that is not in use, and forget it. There always is one."""


class LRU:
    """One queue over all layers; the least recently used expert leaves."""

    def __init__(self) -> None:
        self.queue: OrderedDict[Key, None] = OrderedDict()

    def requested(self, keys: Sequence[Key]) -> None:
        for key in keys:
            if key in self.queue:
                self.queue.move_to_end(key)

    def admitted(self, key: Key) -> None:
        self.queue[key] = None

    def evict(self, in_use: Container[Key]) -> Key:
        key = next(key for key in self.queue if key not in in_use)
        del self.queue[key]
        return key


POLICIES: dict[str, Callable[[], Policy]] = {"lru": LRU}
