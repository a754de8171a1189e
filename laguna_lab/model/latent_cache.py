"""What one layer of latent attention keeps: each position's latent and rope key, and any indexer's key."""

import copy
import math
from typing import Self

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.ops.attention import TILE
from laguna_lab.kernels.ops.indexer import KEY_TYPES, key_precision
from laguna_lab.kernels.ops.latent import cache_shapes
from laguna_lab.spec import LatentSpec
from laguna_lab.system.memory import mapped_zeros


class LatentCache:
    """Latent attention's state for one sequence. Nothing is overwritten, so it can be cut back to anywhere."""

    earliest = 0

    def __init__(self, spec: LatentSpec, precision: str) -> None:
        self.spec, self.precision, self.oldest = spec, precision, 0
        self.arrays = self._empty(0)  # latents, their scales, the indexer's keys

    @staticmethod
    def nbytes(spec: LatentSpec, kv_capacity: int, precision: str) -> int:
        return sum(_sizes(spec, kv_capacity, precision))

    @staticmethod
    def snapshot_bytes(spec: LatentSpec, kv_capacity: int, precision: str) -> int:
        return 0

    @staticmethod
    def traffic(spec: LatentSpec, precision: str) -> dict[int | None, int]:
        latents, scales, keys = _sizes(spec, TILE, precision)
        return {spec.top_k: (latents + scales) // TILE, None: keys // TILE}

    def resize(self, kv_capacity: int) -> None:
        if round_up(kv_capacity, TILE) != len(self.arrays[0]):
            self.arrays = self._moved(kv_capacity)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.arrays = self._moved(len(self.arrays[0]))
        return twin

    def snapshot(self) -> None:
        return None

    def restore(self, snapshot: None) -> None:
        """It has no snapshots."""

    def _empty(self, tokens: int) -> list[np.ndarray]:
        return [mapped_zeros(shape, dtype) for shape, dtype in _shapes(self.spec, tokens, self.precision)]

    def _moved(self, tokens: int) -> list[np.ndarray]:
        """The contents, in new arrays for so many tokens."""
        arrays = self._empty(tokens)
        for target, source in zip(arrays, self.arrays, strict=True):
            target[: len(source)] = source[: len(target)]
        return arrays


def _shapes(spec: LatentSpec, tokens: int, precision: str) -> list[tuple[tuple[int, ...], str]]:
    slots, key_dim = round_up(tokens, TILE), spec.indexer.head_dim if spec.indexer else 0
    keys = (slots // LANES, key_dim, LANES), KEY_TYPES[key_precision(precision)]
    return [*cache_shapes(spec.kv_rank + spec.rope.dims, slots, precision), keys]


def _sizes(spec: LatentSpec, tokens: int, precision: str) -> list[int]:
    return [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in _shapes(spec, tokens, precision)]
