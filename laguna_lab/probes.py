"""The Probe seam: the engine reports named events to whoever listens.

    "residual"  layer, x [T, D]: the residual stream after a layer
    "experts"   layer, experts, misses: one chunk's distinct experts, and those of them that must be read

Arrays are lent for the length of the call; a listener that keeps one copies it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Listener = Callable[[str, dict[str, Any]], None]


class Probes:
    """Emitters test `listeners` first, so an event that nobody hears is never even built."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.memory_bytes = 0  # a running total of the weights, keys and values that kernels have passed over

    def emit(self, name: str, **fields: Any) -> None:
        for listener in tuple(self.listeners):
            listener(name, fields)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listeners.append(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)
