"""The keys and values of one sequence. A global layer keeps them all; a sliding layer keeps a ring."""

from dataclasses import dataclass

import numpy as np

from ..kernels.attention import TILE, attend, empty_cache
from ..kernels.isa import LANES
from ..kernels.tiles import round_up
from ..spec import AttentionSpec, ModelSpec

MARGIN = 128  # a ring's slots beyond its window: tokens that can be added in one step, or taken back


def max_slots(spec: AttentionSpec, context: int) -> int:
    return round_up(min(context, spec.window + MARGIN) if spec.window else context, TILE)


def kv_bytes(spec: ModelSpec, context: int, exact: bool) -> int:
    """The most that a State and one snapshot of it hold, counting the copy made while a layer grows."""
    sizes = []
    for attention in (layer.attention for layer in spec.layers):
        per_slot = attention.kv_heads * (attention.head_dim + round_up(attention.head_dim, LANES)) * (4 if exact else 2)
        sizes += [per_slot * max_slots(attention, context)] * (2 if attention.window else 1)
    return sum(sizes) + max(sizes)


class KVCache:
    """One layer's. Position p lives in slot p % slots; the arrays grow on demand, and only a full ring wraps."""

    def __init__(self, spec: AttentionSpec, context: int, exact: bool) -> None:
        self.spec, self.exact = spec, exact
        self.window = spec.window or context
        self.max_slots = max_slots(spec, context)
        self.wraps = self.max_slots < context
        self.arrays = empty_cache(spec.kv_heads, spec.head_dim, 0, exact)  # keys, values
        self.oldest = 0  # positions before this one have been overwritten

    def attend(self, qkv: np.ndarray, start: int) -> np.ndarray:
        """Add the keys and values in qkv [T, H + 2G, d], from position `start` on, and attend: [T, H, d]."""
        if self.wraps and len(qkv) > MARGIN:  # more at once would overwrite keys that the first query needs
            return np.concatenate([self.attend(qkv[t : t + MARGIN], start + t) for t in range(0, len(qkv), MARGIN)])
        end = start + len(qkv)
        if self.arrays[1].shape[1] < min(end, self.max_slots):
            self._grow(min(max(end * 3 // 2, 256), self.max_slots))
        self.oldest = max(self.oldest, end - self.max_slots)
        return attend(qkv, *self.arrays, start, self.window, self.spec.scale)

    def _grow(self, slots: int) -> None:
        grown = empty_cache(self.spec.kv_heads, self.spec.head_dim, slots, self.exact)
        for new, old in zip(grown, self.arrays, strict=True):
            new[:, : old.shape[1]] = old
        self.arrays = grown

    def can_continue_from(self, length: int) -> bool:
        """Is everything that a query at position `length` sees still here?"""
        return length == 0 or max(length - self.window + 1, 0) >= self.oldest


@dataclass(frozen=True)
class Snapshot:
    length: int
    rings: dict[int, tuple[np.ndarray, np.ndarray, int]]  # layer -> keys, values, oldest


class State:
    """The numba decoder's side of backend.State."""

    def __init__(self, spec: ModelSpec, context: int, exact: bool) -> None:
        self.layers = [KVCache(layer.attention, context, exact) for layer in spec.layers]
        self.length = 0

    def cut_back(self, length: int) -> bool:
        if not 0 <= length <= self.length or not all(cache.can_continue_from(length) for cache in self.layers):
            return False
        self.length = length
        for cache in self.layers:
            cache.oldest = min(cache.oldest, length)
        return True

    def save(self) -> Snapshot:
        """Only rings are copied: in the other layers, later tokens overwrite nothing."""
        rings = {index: cache for index, cache in enumerate(self.layers) if cache.wraps}
        return Snapshot(self.length, {i: (c.arrays[0].copy(), c.arrays[1].copy(), c.oldest) for i, c in rings.items()})

    def restore(self, snapshot: Snapshot) -> None:
        self.length = 0  # so that an interruption leaves an empty state, not a mixed one
        for index, (keys, values, oldest) in snapshot.rings.items():
            self.layers[index].arrays, self.layers[index].oldest = (keys.copy(), values.copy()), oldest
        self.length = snapshot.length
