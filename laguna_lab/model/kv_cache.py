"""One attention layer's keys and values. A global layer keeps them all; a sliding layer keeps a ring."""

import copy
import math
from functools import partial
from typing import Self

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.ops.attention import TILE, attend, cache_shapes, empty_cache
from laguna_lab.kernels.runtime.graph import by_position, position_array
from laguna_lab.spec import AttentionSpec

MARGIN = 128  # a ring's slots beyond its window: tokens that can be added in one step, or taken back


def slots_for(spec: AttentionSpec, tokens: int) -> int:
    return round_up(min(tokens, spec.window + MARGIN) if spec.window else tokens, TILE)


def layer_bytes(spec: AttentionSpec, slots: int, precision: str) -> int:
    shapes = cache_shapes(spec.kv_heads, spec.head_dim, slots, precision)
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shapes)


class KVCache:
    """Attention's state for one sequence. Position p lives in slot p % slots, and only a full ring wraps."""

    def __init__(self, spec: AttentionSpec, context: int, precision: str) -> None:
        self.spec, self.precision = spec, precision
        self.window = spec.window or context
        self.max_slots = slots_for(spec, context)
        self.wraps = self.max_slots < context
        self.arrays = empty_cache(spec.kv_heads, spec.head_dim, 0, precision)  # keys, values, scales
        self.oldest = 0  # positions before this one have been overwritten

    @staticmethod
    def nbytes(spec: AttentionSpec, kv_capacity: int, precision: str) -> int:
        return layer_bytes(spec, slots_for(spec, kv_capacity), precision)

    @staticmethod
    def snapshot_bytes(spec: AttentionSpec, kv_capacity: int, precision: str) -> int:
        return KVCache.nbytes(spec, kv_capacity, precision) if spec.window else 0

    @staticmethod
    def traffic(spec: AttentionSpec, precision: str) -> dict[int | None, int]:
        return {spec.window: layer_bytes(spec, TILE, precision) // TILE}

    def attend(self, qkv: np.ndarray, start: int) -> np.ndarray:
        """Add the keys and values in qkv [T, H + 2G, d], from position `start` on, and attend: -> [T, H, d]."""
        if self.wraps and len(qkv) > MARGIN:  # more at once would overwrite keys that the first query needs
            return np.concatenate([self.attend(qkv[t : t + MARGIN], start + t) for t in range(0, len(qkv), MARGIN)])
        if self.wraps:
            by_position(partial(self._overwrite, len(qkv)), start)
        scale, cap = float(self.spec.scale), float(self.spec.score_cap)
        return attend(qkv, self.arrays, position_array(start), self.window, scale, cap)

    def _overwrite(self, count: int, start: int) -> tuple[()]:
        self.oldest = max(self.oldest, start + count - self.max_slots)
        return ()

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

    @property
    def earliest(self) -> int:
        """The first position whose query would still find all the keys that it sees."""
        return self.oldest + self.window - 1 if self.oldest else 0

    def resize(self, kv_capacity: int) -> None:
        slots = slots_for(self.spec, kv_capacity)
        if slots != self.arrays[1].shape[1]:
            self.arrays = self._moved(slots)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.arrays = self._moved(self.arrays[1].shape[1])
        return twin

    def snapshot(self) -> tuple[list[np.ndarray], int] | None:
        """Only a ring is copied: elsewhere, later tokens overwrite nothing."""
        return ([array.copy() for array in self.arrays], self.oldest) if self.wraps else None

    def restore(self, snapshot: tuple[list[np.ndarray], int]) -> None:
        arrays, self.oldest = snapshot
        _fill(self.arrays, arrays)

    def _moved(self, slots: int) -> list[np.ndarray]:
        """The contents, in new arrays of so many slots."""
        arrays = empty_cache(self.spec.kv_heads, self.spec.head_dim, slots, self.precision)
        _fill(arrays, self.arrays)
        return arrays


def _fill(targets: list[np.ndarray], sources: list[np.ndarray]) -> None:
    """Copy as many slots as both have."""
    for target, source in zip(targets, sources, strict=True):
        target[:, : source.shape[1]] = source[:, : target.shape[1]]
