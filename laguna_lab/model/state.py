"""All that the numba decoder keeps of one sequence: a state from each layer's mixer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.runtime.spans import STATE_WORDS, state_line
from laguna_lab.spec import ModelSpec
from .batch import Span
from .mixer import MIXERS
from .mixer_state import MixerState
from .mtp_state import RecentTokens


def capacity_for(tokens: int, kv_capacity: int, context: int) -> int:
    """The capacity that a state should have. It grows by about an eighth, and shrinks once over half would be empty."""
    needed = min(round_up(tokens, max(256, 1 << max(tokens.bit_length() - 4, 0))), context)
    return kv_capacity if tokens <= kv_capacity <= 2 * needed else needed


def kv_bytes(spec: ModelSpec, tokens: int, precision: str, layers: range | None = None) -> int:
    """The peak bytes of a state of `tokens` and one snapshot, counting the copy that is made while a layer grows."""
    sizes = [kind.nbytes(mixer, tokens, precision) for kind, mixer in _parts(spec, layers)]
    return sum(sizes) + max(sizes) + snapshot_bytes(spec, tokens, precision, layers)


def snapshot_bytes(spec: ModelSpec, tokens: int, precision: str, layers: range | None = None) -> int:
    return sum(kind.snapshot_bytes(mixer, tokens, precision) for kind, mixer in _parts(spec, layers))


def attended_bytes(spec: ModelSpec, precision: str, layers: Sequence[int] | None = None) -> Callable[[int], int]:
    """A function of a token's position: the bytes of state that decoding it reads."""
    by_window: Counter[int | None] = Counter()
    for kind, mixer in _parts(spec, layers or range(len(spec.layers))):
        by_window.update(kind.traffic(mixer, precision))

    def at(depth: int) -> int:
        total = 0
        for window, slot_bytes in by_window.items():
            total += slot_bytes * min(depth, window or depth)
        return total

    return at


def _parts(spec: ModelSpec, layers: Sequence[int] | None) -> list[tuple[type[MixerState], Any]]:
    """The class of the state of each of these layers, and the spec that sizes it. None is all layers."""
    layers = layers or range(len(spec.stored_layers))
    mixers = (spec.stored_layers[index].attention for index in layers)
    parts = [(MIXERS[type(mixer)].State, mixer) for mixer in mixers]
    return [*parts, (RecentTokens, spec.hidden_size)] if len(spec.layers) in layers else parts


@dataclass(eq=False)
class Snapshot:
    """What a state needs, besides its rows, in order to return to `length`: the layers that later tokens overwrite."""

    length: int
    layers: Any  # by layer: a copy, or None
    earliest: int = 0  # the least length that a state can be cut back to, once this is restored


class FileSnapshot(NamedTuple):
    """A snapshot as a file has it. A layer that it leaves out has None in both lists."""

    earliest: int
    oldest: list[int | None]  # by layer: the first position that the layer still holds
    arrays: Iterator[list[np.ndarray] | None]  # by layer, in RAM


@dataclass(eq=False)
class Rows:
    """The keys and values of positions `start` to `end`, in the layers that keep every position."""

    start: int
    end: int
    layers: Any  # by layer: arrays, or None


class SequenceState:
    """One sequence's state in every layer. It is a backends.protocol.State."""

    def __init__(self, layers: list[MixerState], length: int = 0, kv_capacity: int = 0) -> None:
        self.layers, self.length, self.kv_capacity = layers, length, kv_capacity
        self._table = np.zeros((len(layers), STATE_WORDS), np.int64)  # where steps find the arrays: runtime/spans.py
        self.table_address = self._table.ctypes.data
        self._fill_table()

    @classmethod
    def new(cls, spec: ModelSpec, layers: range, context: int, precision: str) -> "SequenceState":
        """An empty state. Layers before `layers` get a state with no arrays, so that each keeps its number."""
        parts = [(MixerState, None)] * layers.start + _parts(spec, layers)
        return cls([kind(mixer, context, precision) for kind, mixer in parts])

    def resize(self, kv_capacity: int) -> None:
        self.kv_capacity = 0  # so that an interrupted resize is done again, and no pass runs on a stale table
        for layer in self.layers:
            layer.resize(kv_capacity)
        self._fill_table()
        self.kv_capacity = kv_capacity

    def _fill_table(self) -> None:
        self._table[:] = [state_line(layer.step_arrays) for layer in self.layers]

    def begin(self, span: Span, layers: Iterable[int]) -> None:
        """A span is about to pass these layers, as far as its first snapshot."""
        stretch = _stretch(span, span.start) if span.snapshots else span
        for number in layers:
            if (layer := self.layers[number]).overwrites:
                layer.begin(stretch)

    def fill(self, snapshot: Snapshot, number: int, span: Span) -> None:
        """The span has passed layer `number` as far as the snapshot's length, and is about to go on."""
        if (layer := self.layers[number]).overwrites:
            snapshot.layers[number] = layer.snapshot(snapshot.length)
            snapshot.earliest = max(snapshot.earliest, layer.earliest)
            layer.begin(_stretch(span, snapshot.length))

    @property
    def earliest(self) -> int:
        """The least length, other than 0, that it can be cut back to."""
        return max(layer.earliest for layer in self.layers)

    def cut_back(self, length: int) -> bool:
        if length and not self.earliest <= length <= self.length:
            return False
        self.length = length
        for layer in self.layers:
            layer.oldest = min(layer.oldest, length)
        return True

    def copy(self, kv_capacity: int) -> "SequenceState":
        layers = [layer.copy(kv_capacity) for layer in self.layers]
        return SequenceState(layers, min(self.length, kv_capacity), kv_capacity)

    def save(self) -> Snapshot:
        return Snapshot(self.length, list(self.snapshot_layers()), self.earliest)

    def blank_snapshot(self, length: int) -> Snapshot:
        return Snapshot(length, [None] * len(self.layers))

    def restore(self, snapshot: Snapshot) -> None:
        self.length = 0  # so that an interruption leaves an empty state, not a mixed one
        for layer, saved in zip(self.layers, snapshot.layers, strict=True):
            if saved is not None:
                layer.restore(saved)
        self.length = snapshot.length

    def save_rows(self, start: int, end: int) -> Rows:
        return Rows(start, end, list(self.row_layers(start, end)))

    def restore_rows(self, rows: Rows) -> None:
        for layer in self.layers:
            if layer.overwrites:
                layer.oldest = rows.end + 1  # it is of no use until a snapshot is restored
        for layer, arrays in zip(self.layers, rows.layers, strict=True):
            if arrays is not None:
                layer.restore_rows(rows.start, arrays)
        self.length = min(rows.end, self.kv_capacity)

    # A file is written from these, so that only one layer's copy is in memory at a time.

    def snapshot_layers(self) -> Iterator[tuple[list[np.ndarray], int] | None]:
        return (layer.snapshot(self.length) if layer.overwrites else None for layer in self.layers)

    def for_file(self, snapshot: Snapshot | None) -> FileSnapshot:
        if snapshot:
            oldest, layers = [each and each[1] for each in snapshot.layers], snapshot.layers
        else:
            oldest, layers = [each.oldest if each.overwrites else None for each in self.layers], self.snapshot_layers()
        return FileSnapshot((snapshot or self).earliest, oldest, (each and each[0] for each in layers))

    def row_layers(self, start: int, end: int) -> Iterator[list[np.ndarray] | None]:
        for layer in self.layers:
            arrays = None if layer.overwrites else layer.copy_rows(start, end)
            if arrays and isinstance(recent := self.layers[-1], RecentTokens) and layer is self.layers[-2]:
                layer.erase_outside(arrays, 0, max(recent.made(end) - start, 0))  # an MTP entry tells the next token
            yield arrays


def _stretch(span: Span, start: int) -> Span:
    """The part of a span from position `start` to its next snapshot, or to its end."""
    end = next((each.length for each in span.snapshots if each.length > start), span.start + len(span.ids))
    return span._replace(start=start, ids=span.ids[start - span.start : end - span.start])
