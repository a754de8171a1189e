"""The keys and values of one sequence, in the devices' memory.

Rope is applied before attention, so a cache need not begin at position 0. A sliding layer's cache is an ordinary one
whose latest rows are moved to its front when it is full. That bounds it on every provider, and it can still be
truncated, which onnxruntime's own sliding_window_cache on CUDA cannot.
"""

from typing import NamedTuple

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.model.kv_cache import MARGIN
from laguna_lab.model.state import Snapshot
from laguna_lab.spec import AttentionSpec
from .device import Tensor
from .graph import OnnxGraph
from .targets import Target

SMALLEST_BUCKET = 1024


def head_size(spec: AttentionSpec) -> int:
    """GroupQueryAttention takes heads in multiples of 8. Others are padded with zeros."""
    return round_up(spec.head_dim, 8)


def slots_for(target: Target, spec: AttentionSpec, tokens: int) -> int:
    """The rows of a cache with room for `tokens`. Where each size is compiled, sizes double."""
    if target.compiled:
        tokens = max(1 << (tokens - 1).bit_length(), SMALLEST_BUCKET)
    return min(tokens, round_up(spec.window + MARGIN + target.step, 64)) if spec.window else tokens


class KVTensors(NamedTuple):
    """A cache's tensors. They are replaced together, so that an interruption never mixes two layouts."""

    first: int  # the position in row 0
    slots: int
    keys: Tensor  # [1, G, slots, d]
    values: Tensor


class DeviceKVCache:
    """One layer's keys and values. `mover` is the graph that copies rows on the layer's device."""

    def __init__(self, spec: AttentionSpec, mover: OnnxGraph) -> None:
        self.spec, self.mover, self.device = spec, mover, mover.device
        self.rows, self._dtype = KVTensors(0, 0, None, None), mover.device.target.dtype

    def resize(self, kv_capacity: int, length: int) -> None:
        slots = slots_for(self.device.target, self.spec, kv_capacity)
        if not length:
            self.rows = KVTensors(0, 0, None, None)  # freed first
            # A kernel may multiply rows beyond the end by zero, so they must never be NaN.
            zeros = (self.device.upload(np.zeros(self._shape(slots), self._dtype)) for _ in range(2))
            self.rows = KVTensors(0, slots, *zeros)
        elif slots != self.rows.slots:
            self.device.spare_caches.clear()
            self.rows = self.moved(self.rows, self.rows.first, slots)

    def make_room(self, start: int, tokens: int) -> KVTensors:
        """The cache, with free rows for `tokens` from position `start`."""
        if start + tokens > self.rows.first + self.rows.slots:
            assert self.spec.window  # a global layer's cache is resized in advance
            self.replace(self.moved(self.rows, start - self.spec.window - MARGIN, self.rows.slots))
        return self.rows

    def blank(self, first: int, slots: int) -> KVTensors:
        if spare := self.device.spare_caches.pop(shape := self._shape(slots), None):
            return spare._replace(first=first)
        return KVTensors(first, slots, self.device.empty(shape, self._dtype), self.device.empty(shape, self._dtype))

    def moved(self, old: KVTensors, first: int, slots: int) -> KVTensors:
        """A copy of `old` with `slots` rows, which begins at position `first`."""
        new, rows = self.blank(first, slots), np.arange(first - old.first, first - old.first + slots)
        inputs = {"keys": old.keys, "values": old.values, "rows": rows.clip(0, old.slots - 1).astype(np.int32)}
        sizes = {"heads": self.spec.kv_heads, "head_size": head_size(self.spec), "slots": old.slots, "new_slots": slots}
        self.mover(inputs, {"new_keys": new.keys, "new_values": new.values}, **sizes)
        return new

    def copy_rows(self) -> KVTensors:
        return self.moved(self.rows, self.rows.first, self.rows.slots)

    def replace(self, rows: KVTensors) -> None:
        old, self.rows = self.rows, rows
        self.device.spare_caches[self._shape(old.slots)] = old

    @property
    def earliest(self) -> int:
        """The first position whose query would still find all the keys that it sees."""
        return self.rows.first + self.spec.window - 1 if self.spec.window and self.rows.first else 0

    def fill(self, snapshot: Snapshot, layer: int) -> None:
        """Only sliding layers are copied: in the others, later tokens overwrite nothing."""
        if self.spec.window:
            snapshot.layers[layer], snapshot.earliest = self.copy_rows(), max(snapshot.earliest, self.earliest)

    def _shape(self, slots: int) -> tuple[int, ...]:
        return 1, self.spec.kv_heads, slots, head_size(self.spec)


class OnnxState:
    """One sequence's KV caches: the ONNX backend's implementation of the state in backends/protocol.py."""

    def __init__(self, layers: list[DeviceKVCache]) -> None:
        self.layers, self.length = layers, 0
        self.kv_capacity = 0  # the tokens that the caches can hold

    def resize(self, kv_capacity: int) -> None:
        self.kv_capacity = 0  # so that an interrupted resize is done again
        for cache in self.layers:
            cache.resize(kv_capacity, self.length)
        self.kv_capacity = kv_capacity

    @property
    def earliest(self) -> int:
        return max(cache.earliest for cache in self.layers)

    def cut_back(self, length: int) -> bool:
        if length and not self.earliest <= length <= self.length:
            return False
        self.length = length
        if not length:
            for cache in self.layers:
                cache.rows = cache.rows._replace(first=0)
        return True

    def copy(self, kv_capacity: int) -> "OnnxState":
        twin = OnnxState([DeviceKVCache(cache.spec, cache.mover) for cache in self.layers])
        for ours, theirs in zip(self.layers, twin.layers, strict=True):
            theirs.rows = ours.moved(ours.rows, ours.rows.first, slots_for(ours.device.target, ours.spec, kv_capacity))
        twin.length, twin.kv_capacity = min(self.length, kv_capacity), kv_capacity
        return twin

    def save(self) -> Snapshot:
        snapshot = self.blank_snapshot(self.length)
        for layer, cache in enumerate(self.layers if self.length else ()):
            cache.fill(snapshot, layer)
        return snapshot

    def blank_snapshot(self, length: int) -> Snapshot:
        return Snapshot(length, [None] * len(self.layers))

    def restore(self, snapshot: Snapshot) -> None:
        self.length = 0  # so that an interruption leaves an empty state, not a mixed one
        for cache, saved in zip(self.layers, snapshot.layers, strict=True):
            if saved:
                cache.replace(cache.moved(saved, saved.first, cache.rows.slots))
        if not snapshot.length:
            self.cut_back(0)
        self.length = snapshot.length
