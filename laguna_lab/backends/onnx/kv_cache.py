"""The keys and values of one sequence, in the devices' memory.

Rope is applied before attention, so a cache need not begin at position 0. A sliding layer's cache is an ordinary one
whose latest rows are moved to its front when it is full. That bounds it on every provider, and it can still be
truncated, which onnxruntime's own sliding_window_cache on CUDA cannot.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.model.kv_cache import MARGIN
from laguna_lab.model.rope import cos_sin
from laguna_lab.model.state import Snapshot
from laguna_lab.spec import AttentionSpec
from .binding import Values
from .copying import Array, copy_rows, zeros_for
from .device import Tensor
from .graph import OnnxGraph
from .state import NEVER, FilePart, TokenStep
from .targets import Target

SMALLEST_BUCKET = 1024


def head_size(spec: AttentionSpec) -> int:
    """GroupQueryAttention takes heads in multiples of 8. Others are padded with zeros."""
    return round_up(spec.head_dim, 8)


def slots_for(target: Target, spec: AttentionSpec, tokens: int, step: int = 0) -> int:
    """The rows of a cache with room for `tokens`, and for a `step` of that many. Compiled sizes double."""
    if target.compiled:
        tokens = max(1 << (tokens - 1).bit_length(), SMALLEST_BUCKET)
    return min(tokens, round_up(spec.window + MARGIN + max(step, target.step), 64)) if spec.window else tokens


class KVTensors(NamedTuple):
    """A cache's tensors. They are replaced together, so that an interruption never mixes two layouts."""

    first: int  # the position in row 0
    slots: int
    keys: Tensor  # [1, G, slots, d]
    values: Tensor


_NO_ROWS = KVTensors(0, 0, *[Tensor(None, 0, (), np.dtype(np.float32))] * 2)


class DeviceKVCache:
    """One layer's keys and values: a DeviceState. `mover` is the graph that copies rows on the layer's device.

    Its tensors keep their addresses until it is resized, since a CUDA graph holds those.
    """

    def __init__(self, spec: AttentionSpec, mover: OnnxGraph) -> None:
        self.spec, self.mover, self.device, self.rows = spec, mover, mover.device, _NO_ROWS
        self.overwrites = bool(spec.window)

    @property
    def earliest(self) -> int:
        return self._earliest(self.rows.first)

    def resize(self, kv_capacity: int, length: int) -> None:
        slots = slots_for(self.device.target, self.spec, kv_capacity)
        if not length:
            self.clear()
        if slots == self.rows.slots:
            return
        self.device.spare_caches.clear()
        if length:
            self.rows = self._copied(self.rows, self._blank(self.rows.first, slots))
        else:
            self.rows = _NO_ROWS  # freed first
            # A kernel may multiply rows beyond the end by zero, so they must never be NaN.
            zeros = np.zeros(self._shape(slots), self.device.target.dtype)
            self.rows = KVTensors(0, slots, self.device.upload(zeros), self.device.upload(zeros))

    @contextmanager
    def stepping(self, step: TokenStep) -> Iterator[tuple[Values, Values]]:
        target, end, window = self.device.target, step.start + step.count, self.spec.window or 0
        old = self.rows
        if end > old.first + old.slots:
            assert window  # a global layer's cache is resized in advance
            first = max(step.start - window - MARGIN, old.first)
            if step.count > target.step:  # a long step gets a larger cache, only while it runs
                old = self._copied(old, self._blank(first, slots_for(target, self.spec, end, step.count)))
            else:
                old = self._slide(first)
        # GroupQueryAttention appends in place. A compiled graph writes a whole new cache.
        new = self._blank(old.first, old.slots) if target.compiled else old
        inputs: Values = {"keys": old.keys, "values": old.values, **self._positions(step, old)}
        yield inputs, {"new_keys": new.keys, "new_values": new.values}
        if target.compiled:
            self.rows, self.device.spare_caches[old.keys.shape] = new, old
        elif new is not self.rows:
            self._overwrite(new, max(end - window - MARGIN, new.first))

    def clear(self) -> None:
        self.rows = self.rows._replace(first=0)

    def copy(self, kv_capacity: int) -> "DeviceKVCache":
        twin, slots = DeviceKVCache(self.spec, self.mover), slots_for(self.device.target, self.spec, kv_capacity)
        twin.rows = self._copied(self.rows, self._blank(self.rows.first, slots))
        return twin

    def fill(self, snapshot: Snapshot, layer: int) -> None:
        """Only sliding layers are copied: in the others, later tokens overwrite nothing."""
        if self.spec.window:
            snapshot.layers[layer] = self._copied(self.rows, self._blank(self.rows.first, self.rows.slots))
            snapshot.earliest = max(snapshot.earliest, self.earliest)

    def restore(self, saved: KVTensors | tuple[list[np.ndarray], int]) -> None:
        if isinstance(saved, KVTensors):
            self._overwrite(saved, saved.first)
        else:
            self.rows = self.rows._replace(first=NEVER)  # if this is interrupted, the state cannot be cut back
            self._write(0, saved[0])
            self.rows = self.rows._replace(first=saved[1])

    def copy_rows(self, start: int, end: int, to_ram: bool) -> list[Any] | None:
        if self.overwrites:
            return None
        new, shape = zeros_for if to_ram else self.device.empty, self._shape(end - start)
        return self._read(self.rows, start, end, [new(shape, self.rows.keys.dtype) for _ in range(2)])

    def restore_rows(self, start: int, arrays: Sequence[Array] | None) -> None:
        if arrays is None:
            self.rows = self.rows._replace(first=NEVER)
        else:
            self._write(start, arrays)

    def allocate(self, kv_capacity: int) -> list[np.ndarray]:
        return [zeros_for(self._shape(self._file_rows(kv_capacity)), self.device.target.dtype) for _ in range(2)]

    def for_file(self, saved: KVTensors | None, length: int) -> FilePart:
        """Rows beyond `length` are left out. They may be a user's text, which a system prompt's file must not hold."""
        rows = saved or self.rows
        oldest = max(rows.first, length - self._file_rows(length))
        return FilePart(oldest, self._earliest(oldest), lambda: self._read(rows, oldest, length, self.allocate(length)))

    def _file_rows(self, tokens: int) -> int:
        return min(tokens, self.spec.window + MARGIN) if self.spec.window else tokens

    def _earliest(self, first: int) -> int:
        """The first position whose query would find all the keys that it sees, among those from `first` on."""
        return first + self.spec.window - 1 if self.spec.window and first else 0

    def _read(self, rows: KVTensors, start: int, end: int, copies: list[Any]) -> list[Any]:
        """`copies`, filled with the keys and the values of these positions."""
        for tensor, copy in zip((rows.keys, rows.values), copies, strict=True):
            copy_rows(self.device, tensor, start - rows.first, copy, 0, end - start)
        return copies

    def _write(self, row: int, copies: Sequence[Array]) -> None:
        """Write keys and values from this row on, as far as the cache has room."""
        for copy, tensor in zip(copies, (self.rows.keys, self.rows.values), strict=True):
            copy_rows(self.device, copy, 0, tensor, row, copy.shape[2])

    def _slide(self, first: int) -> KVTensors:
        """Move the rows from position `first` to the front. A gather cannot be done in place."""
        moved = self._copied(self.rows, self._blank(first, self.rows.slots))
        self._overwrite(moved, first)
        self.device.spare_caches[moved.keys.shape] = moved
        return self.rows

    def _overwrite(self, source: KVTensors, first: int) -> None:
        """Fill this cache's own tensors with the rows of `source` from position `first`."""
        own = self.rows._replace(first=first)
        self.rows = own._replace(first=NEVER)  # if this is interrupted, the state cannot be cut back
        self.rows = self._copied(source, own)

    def _copied(self, old: KVTensors, new: KVTensors) -> KVTensors:
        """`new`, filled with the rows that `old` has for its positions."""
        rows = np.arange(new.slots, dtype=np.int32) + (new.first - old.first)
        inputs: Values = {"keys": old.keys, "values": old.values, "rows": rows.clip(0, old.slots - 1)}
        self.mover(inputs, {"new_keys": new.keys, "new_values": new.values})
        return new

    def _blank(self, first: int, slots: int) -> KVTensors:
        if spare := self.device.spare_caches.pop(shape := self._shape(slots), None):
            return spare._replace(first=first)
        return KVTensors(first, slots, *(self.device.empty(shape, self.device.target.dtype) for _ in range(2)))

    def _shape(self, slots: int) -> tuple[int, ...]:
        return 1, self.spec.kv_heads, slots, head_size(self.spec)

    def _positions(self, step: TokenStep, rows: KVTensors) -> dict[str, np.ndarray]:
        """The inputs that tell the graph where the step's tokens are: for rope, and in the cache."""
        spec, row = self.spec, step.start - rows.first
        rope = step.shared(spec.rope, lambda: _rope_inputs(spec, step)) if spec.rope.dims else {}
        if self.device.target.compiled:
            return rope | _gather_inputs(step, row, rows.slots, spec.heads // spec.kv_heads)
        # Attention reads `used_rows` on the host, so a CUDA graph holds its value. For one token, a bound will do.
        used = rows.slots if step.count == 1 and self.device.replays else row + step.count
        return rope | step.shared(
            (spec.window, row, used),
            lambda: {"last_row": np.array([row + step.count - 1], np.int32), "used_rows": np.array(used, np.int32)},
        )


def _rope_inputs(spec: AttentionSpec, step: TokenStep) -> dict[str, np.ndarray]:
    cos, sin = cos_sin(spec.rope, step.start, step.width)
    return {"cos": cos, "sin": sin, "table_rows": np.arange(step.width, dtype=np.int64)[None]}


def _gather_inputs(step: TokenStep, row: int, slots: int, group: int) -> dict[str, np.ndarray]:
    """Where each row of a compiled graph's new cache comes from: the old rows, then the tokens without any padding."""
    key_rows = np.arange(slots, dtype=np.int32)
    sources = np.where(key_rows < row, key_rows, slots + np.minimum(key_rows - row, step.count - 1))
    query_rows = row + np.minimum(np.arange(step.width, dtype=np.int32), step.count - 1)
    return {"source_rows": sources, "key_rows": key_rows, "query_rows": query_rows.repeat(group)[:, None]}
