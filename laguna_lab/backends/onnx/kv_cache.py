"""The keys and values of one sequence, in the devices' memory.

Rope is applied before attention, so a cache need not begin at position 0. A sliding layer's cache is an ordinary one
whose latest rows are moved to its front when it is full. That bounds it on every provider, and it can still be
truncated, which onnxruntime's own sliding_window_cache on CUDA cannot.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.model.kv_cache import MARGIN
from laguna_lab.spec import AttentionSpec
from .device import Tensor
from .graph import OnnxGraph
from .targets import Target

SMALLEST_BUCKET = 1024


def head_size(spec: AttentionSpec) -> int:
    """GroupQueryAttention takes heads in multiples of 8. Others are padded with zeros."""
    return round_up(spec.head_dim, 8)


def kv_dtype(target: Target) -> Any:
    import ml_dtypes  # takes a second, which a run on numba must not pay

    return ml_dtypes.bfloat16 if target.bf16 else np.float32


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


class Mover:
    """Allocates and copies KV caches on one device. It pools one freed cache of each size."""

    def __init__(self, graph: OnnxGraph) -> None:
        self.graph, self.device, self.dtype = graph, graph.device, kv_dtype(graph.device.target)
        self.spares: dict[tuple[int, ...], KVTensors] = {}

    def blank(self, spec: AttentionSpec, first: int, slots: int) -> KVTensors:
        shape = 1, spec.kv_heads, slots, head_size(spec)
        if spare := self.spares.pop(shape, None):
            return spare._replace(first=first)
        return KVTensors(first, slots, self.device.empty(shape, self.dtype), self.device.empty(shape, self.dtype))

    def zeros(self, spec: AttentionSpec, slots: int) -> KVTensors:
        """A kernel may multiply rows beyond the end by zero, so they must never be NaN."""
        shape = 1, spec.kv_heads, slots, head_size(spec)
        return KVTensors(0, slots, *(self.device.upload(np.zeros(shape, self.dtype)) for _ in range(2)))

    def move(self, spec: AttentionSpec, old: KVTensors, first: int, slots: int) -> KVTensors:
        """A new cache of `slots` rows, which begins at position `first`."""
        new, rows = self.blank(spec, first, slots), np.arange(first - old.first, first - old.first + slots)
        inputs = {"keys": old.keys, "values": old.values, "rows": rows.clip(0, old.slots - 1).astype(np.int32)}
        sizes = {"heads": spec.kv_heads, "head_size": head_size(spec), "slots": old.slots, "new_slots": slots}
        self.graph(inputs, {"new_keys": new.keys, "new_values": new.values}, **sizes)
        return new

    def give_back(self, rows: KVTensors) -> None:
        self.spares[tuple(rows.keys.shape())] = rows


class DeviceKVCache:
    """One layer's keys and values."""

    def __init__(self, spec: AttentionSpec, mover: Mover) -> None:
        self.spec, self.mover, self.rows = spec, mover, KVTensors(0, 0, None, None)

    def resize(self, kv_capacity: int, length: int) -> None:
        slots = slots_for(self.mover.device.target, self.spec, kv_capacity)
        if not length:
            self.rows = KVTensors(0, 0, None, None)  # freed first
            self.rows = self.mover.zeros(self.spec, slots)
        elif slots != self.rows.slots:
            self.mover.spares.clear()
            self.rows = self.mover.move(self.spec, self.rows, self.rows.first, slots)

    def make_room(self, start: int, tokens: int) -> KVTensors:
        """The cache, with free rows for `tokens` from position `start`."""
        if start + tokens > self.rows.first + self.rows.slots:
            assert self.spec.window  # a global layer's cache is resized in advance
            self.replace(self.mover.move(self.spec, self.rows, start - self.spec.window - MARGIN, self.rows.slots))
        return self.rows

    def replace(self, rows: KVTensors) -> None:
        old, self.rows = self.rows, rows
        self.mover.give_back(old)

    def can_continue_from(self, length: int) -> bool:
        """Is everything that a query at position `length` sees still here?"""
        return not length or max(length - (self.spec.window or length) + 1, 0) >= self.rows.first or not self.rows.first


@dataclass(frozen=True)
class OnnxSnapshot:
    """What an OnnxState needs in order to return to `length`."""

    length: int
    sliding: dict[int, KVTensors]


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

    def cut_back(self, length: int) -> bool:
        if not 0 <= length <= self.length or not all(cache.can_continue_from(length) for cache in self.layers):
            return False
        self.length = length
        if not length:
            for cache in self.layers:
                cache.rows = cache.rows._replace(first=0)
        return True

    def copy(self) -> "OnnxState":
        twin = OnnxState([DeviceKVCache(cache.spec, cache.mover) for cache in self.layers])
        for ours, theirs in zip(self.layers, twin.layers, strict=True):
            theirs.rows = ours.mover.move(ours.spec, ours.rows, ours.rows.first, ours.rows.slots)
        twin.length, twin.kv_capacity = self.length, self.kv_capacity
        return twin

    def save(self) -> OnnxSnapshot:
        """Only sliding layers are copied: in the others, later tokens overwrite nothing."""
        sliding = {i: cache for i, cache in enumerate(self.layers) if cache.spec.window and self.length}
        copies = {i: c.mover.move(c.spec, c.rows, c.rows.first, c.rows.slots) for i, c in sliding.items()}
        return OnnxSnapshot(self.length, copies)

    def restore(self, snapshot: OnnxSnapshot) -> None:
        self.length = 0  # so that an interruption leaves an empty state, not a mixed one
        for index, saved in snapshot.sliding.items():
            cache = self.layers[index]
            cache.replace(cache.mover.move(cache.spec, saved, saved.first, cache.rows.slots))
        if not snapshot.length:
            self.cut_back(0)
        self.length = snapshot.length
