"""The keys and values of one sequence. A global layer keeps them all; a sliding layer keeps a ring."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..kernels.attention import TILE, attend, cache_shapes, empty_cache
from ..kernels.tiles import round_up
from ..spec import AttentionSpec, ModelSpec

MARGIN = 128  # a ring's slots beyond its window: tokens that can be added in one step, or taken back


def slots_for(spec: AttentionSpec, tokens: int) -> int:
    return round_up(min(tokens, spec.window + MARGIN) if spec.window else tokens, TILE)


def room_for(tokens: int, room: int, context: int) -> int:
    """Growth is in steps of about an eighth. Room is given up only when more than half would stand empty."""
    needed = min(round_up(tokens, max(256, 1 << max(tokens.bit_length() - 4, 0))), context)
    return room if tokens <= room <= 2 * needed else needed


def layer_bytes(spec: AttentionSpec, slots: int, precision: str) -> int:
    shapes = cache_shapes(spec.kv_heads, spec.head_dim, slots, precision)
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shapes)


def ring_bytes(spec: AttentionSpec, precision: str) -> int:
    return layer_bytes(spec, slots_for(spec, (spec.window or 0) + MARGIN), precision)


def kv_bytes(spec: ModelSpec, tokens: int, precision: str) -> int:
    """The most that a State of `tokens` and one snapshot of it hold, counting the copy made while a layer grows."""
    sizes = []
    for attention in (layer.attention for layer in spec.layers):
        sizes += [layer_bytes(attention, slots_for(attention, tokens), precision)] * (2 if attention.window else 1)
    return sum(sizes) + max(sizes)


def attended_bytes(spec: ModelSpec, depth: int, precision: str) -> int:
    """The keys and values that one token at position `depth` passes over."""
    attentions = (layer.attention for layer in spec.layers)
    return sum(layer_bytes(each, TILE, precision) // TILE * min(depth, each.window or depth) for each in attentions)


class KVCache:
    """One layer's. Position p lives in slot p % slots; the arrays grow on demand, and only a full ring wraps."""

    def __init__(self, spec: AttentionSpec, context: int, precision: str) -> None:
        self.spec, self.precision = spec, precision
        self.window = spec.window or context
        self.max_slots = slots_for(spec, context)
        self.wraps = self.max_slots < context
        self.arrays = empty_cache(spec.kv_heads, spec.head_dim, 0, precision)  # keys, values, scales
        self.slot_bytes = layer_bytes(spec, TILE, precision) // TILE
        self.oldest = 0  # positions before this one have been overwritten

    def attend(self, qkv: np.ndarray, start: int) -> np.ndarray:
        """Add the keys and values in qkv [T, H + 2G, d], from position `start` on, and attend: [T, H, d]."""
        if self.wraps and len(qkv) > MARGIN:  # more at once would overwrite keys that the first query needs
            return np.concatenate([self.attend(qkv[t : t + MARGIN], start + t) for t in range(0, len(qkv), MARGIN)])
        self.oldest = max(self.oldest, start + len(qkv) - self.max_slots)
        return attend(qkv, self.arrays, start, self.window, self.spec.scale)

    def read(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys and values of these positions, as attention sees them: float32 [G, end - first, d]."""
        keys, values, scales = self.arrays
        slots = np.arange(first, end) % values.shape[1]
        block, lane = np.divmod(slots, keys.shape[3])
        both = np.stack([keys[:, block, :, lane].transpose(1, 0, 2), values[:, slots, : self.spec.head_dim]])
        both = (both.view(np.float16) if self.precision == "f16" else both).astype(np.float32)
        if self.precision == "int8":
            both *= scales[:, block, :, lane].transpose(2, 1, 0)[..., None]
        return both[0], both[1]

    def resize(self, tokens: int) -> None:
        slots = slots_for(self.spec, tokens)
        if slots != self.arrays[1].shape[1]:
            self.arrays = self.moved(slots)

    def moved(self, slots: int) -> Any:
        """The contents, in new arrays of so many slots."""
        arrays = empty_cache(self.spec.kv_heads, self.spec.head_dim, slots, self.precision)
        for new, old in zip(arrays, self.arrays, strict=True):
            new[:, : old.shape[1]] = old[:, : new.shape[1]]
        return arrays

    def can_continue_from(self, length: int) -> bool:
        """Is everything that a query at position `length` sees still here?"""
        return length == 0 or max(length - self.window + 1, 0) >= self.oldest


@dataclass(frozen=True)
class Snapshot:
    length: int
    rings: dict[int, tuple[list[np.ndarray], int]]  # layer -> arrays, oldest


class State:
    """The numba decoder's side of backend.State."""

    def __init__(self, spec: ModelSpec, context: int, precision: str) -> None:
        self.layers = [KVCache(layer.attention, context, precision) for layer in spec.layers]
        self.context, self.length = context, 0
        self.room = 0  # the tokens that the arrays can hold

    def room_for(self, tokens: int) -> int:
        return room_for(tokens, self.room, self.context)

    def resize(self, room: int) -> None:
        self.room = 0  # so that an interrupted resize is done again
        for cache in self.layers:
            cache.resize(room)
        self.room = room

    def attended_bytes(self) -> int:
        return sum(cache.slot_bytes * min(self.length, cache.window) for cache in self.layers)

    def cut_back(self, length: int) -> bool:
        if not 0 <= length <= self.length or not all(cache.can_continue_from(length) for cache in self.layers):
            return False
        self.length = length
        for cache in self.layers:
            cache.oldest = min(cache.oldest, length)
        return True

    @property
    def earliest(self) -> int:
        """The least length, but for 0, that it can be cut back to."""
        return max((cache.oldest + cache.window - 1 for cache in self.layers if cache.oldest), default=0)

    def arrays(self) -> list[np.ndarray]:
        return [array for cache in self.layers for array in cache.arrays if array.size]

    def copy(self) -> "State":
        twin = copy.copy(self)
        twin.layers = [copy.copy(cache) for cache in self.layers]
        for cache in twin.layers:
            cache.arrays = cache.moved(cache.arrays[1].shape[1])
        return twin

    def save(self) -> Snapshot:
        """Only rings are copied: in the other layers, later tokens overwrite nothing."""
        rings = {index: cache for index, cache in enumerate(self.layers) if cache.wraps}
        return Snapshot(self.length, {i: ([a.copy() for a in c.arrays], c.oldest) for i, c in rings.items()})

    def restore(self, snapshot: Snapshot) -> None:
        self.length = 0  # so that an interruption leaves an empty state, not a mixed one
        for index, (arrays, oldest) in snapshot.rings.items():
            cache = self.layers[index]
            cache.oldest = oldest
            for current, saved in zip(cache.arrays, arrays, strict=True):
                current[:, : saved.shape[1]] = saved[:, : current.shape[1]]
        self.length = snapshot.length
