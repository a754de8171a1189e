"""All that the ONNX backend keeps of one sequence: a state for each layer, in the memory of that layer's device."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from laguna_lab.model.state import FileSnapshot, Rows, Snapshot
from .binding import Values
from .copying import Array

NEVER = 1 << 30  # a position beyond any context


class TokenStep:
    """Tokens that pass a graph at once."""

    def __init__(self, start: int, count: int, width: int, snapshot: Snapshot | None) -> None:
        self.start, self.count, self.width = start, count, width  # `width` includes any padding
        self.snapshot = snapshot  # to be filled after these tokens
        self._shared: dict[Hashable, dict[str, np.ndarray]] = {}

    def shared(self, key: Hashable, make: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Small inputs that layers of a kind have in common. They are made once, and so travel once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


class FilePart(NamedTuple):
    """One layer's part of a snapshot, as a file has it."""

    oldest: int  # the first position that it holds
    earliest: int  # the least length that it can be cut back to
    download: Callable[[], list[np.ndarray]]


class DeviceState(Protocol):
    """One layer's part of a sequence's state. It is saved in snapshots if it `overwrites`, and else by rows."""

    @property
    def overwrites(self) -> bool:
        """Do later tokens overwrite what earlier ones left?"""

    @property
    def earliest(self) -> int:
        """The least length, other than 0, that it can be cut back to."""

    def resize(self, kv_capacity: int, length: int) -> None: ...

    def stepping(self, step: TokenStep) -> AbstractContextManager[tuple[Values, Values]]:
        """Its inputs and outputs of the layer's graph. The step counts as run if the block ends without an error."""

    def clear(self) -> None: ...

    def copy(self, kv_capacity: int) -> "DeviceState": ...

    def fill(self, snapshot: Snapshot, layer: int) -> None:
        """Copy what later tokens would overwrite, if anything, into this layer's place in the snapshot."""

    def restore(self, saved: Any) -> None:
        """`saved` is what `fill` made; or a file's arrays, and the oldest position that they hold."""

    def copy_rows(self, start: int, end: int, to_ram: bool) -> list[Any] | None:
        """A copy of these positions, in RAM or on the device. None if it overwrites."""

    def restore_rows(self, start: int, arrays: Sequence[Array] | None) -> None:
        """If it overwrites, it gets None, and is of no use until a snapshot is restored."""

    def allocate(self, kv_capacity: int) -> list[np.ndarray]:
        """Zeros in RAM, in the shapes that a file has for this many tokens."""

    def for_file(self, saved: Any, length: int) -> FilePart:
        """What `fill` made at this length; or for None, what it holds now. Only if it overwrites."""


class OnnxState:
    """The ONNX backend's implementation of the state in backends/protocol.py, and of prefix_file.py's."""

    def __init__(self, layers: list[DeviceState]) -> None:
        self.layers, self.length = layers, 0
        self.kv_capacity = 0  # the tokens that the caches can hold

    def resize(self, kv_capacity: int) -> None:
        self.kv_capacity = 0  # so that an interrupted resize is done again
        for layer in self.layers:
            layer.resize(kv_capacity, self.length)
        self.kv_capacity = kv_capacity

    @property
    def earliest(self) -> int:
        return max(layer.earliest for layer in self.layers)

    def cut_back(self, length: int) -> bool:
        if length and not self.earliest <= length <= self.length:
            return False
        self.length = length
        if not length:
            for layer in self.layers:
                layer.clear()
        return True

    def copy(self, kv_capacity: int) -> "OnnxState":
        twin = OnnxState([layer.copy(kv_capacity) for layer in self.layers])
        twin.length, twin.kv_capacity = min(self.length, kv_capacity), kv_capacity
        return twin

    def save(self) -> Snapshot:
        snapshot = self.blank_snapshot(self.length)
        for index, layer in enumerate(self.layers if self.length else ()):
            layer.fill(snapshot, index)
        return snapshot

    def blank_snapshot(self, length: int) -> Snapshot:
        return Snapshot(length, [None] * len(self.layers))

    def restore(self, snapshot: Snapshot) -> None:
        self.length = 0  # so that an interruption leaves an empty state, not a mixed one
        for layer, saved in zip(self.layers, snapshot.layers, strict=True):
            if saved:
                layer.restore(saved)
        if not snapshot.length:
            self.cut_back(0)
        self.length = snapshot.length

    def save_rows(self, start: int, end: int) -> Rows:
        return Rows(start, end, [layer.copy_rows(start, end, to_ram=False) for layer in self.layers])

    def restore_rows(self, rows: Rows) -> None:
        for layer, arrays in zip(self.layers, rows.layers, strict=True):
            layer.restore_rows(rows.start, arrays)
        self.length = min(rows.end, self.kv_capacity)

    # A file is written from these, so that only one layer's copy is in RAM at a time.

    def row_layers(self, start: int, end: int) -> Iterator[list[np.ndarray] | None]:
        return (layer.copy_rows(start, end, to_ram=True) for layer in self.layers)

    def for_file(self, snapshot: Snapshot | None) -> FileSnapshot:
        snapshot = snapshot or self.blank_snapshot(self.length)
        layers = zip(self.layers, snapshot.layers, strict=True)
        parts = [layer.for_file(saved, snapshot.length) if layer.overwrites else None for layer, saved in layers]
        oldest, arrays = [each.oldest if each else None for each in parts], (each and each.download() for each in parts)
        return FileSnapshot(max((each.earliest for each in parts if each), default=0), oldest, arrays)
