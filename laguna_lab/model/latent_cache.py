"""What one layer of latent attention keeps: each position's latent and rope key, and any indexer's key."""

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.ops.attention import TILE
from laguna_lab.kernels.ops.indexer import KEY_TYPES, key_precision
from laguna_lab.kernels.ops.latent import cache_shapes
from laguna_lab.spec import LatentSpec
from .mixer_state import MixerState, Shapes, array_bytes


class LatentCache(MixerState):
    """Latent attention's state: latents, their scales, and the indexer's keys. It can be cut back to anywhere."""

    @staticmethod
    def shapes(spec: LatentSpec, kv_capacity: int, precision: str) -> Shapes:
        slots, key_dim = round_up(kv_capacity, TILE), spec.indexer.head_dim if spec.indexer else 0
        keys = (slots // LANES, key_dim, LANES), KEY_TYPES[key_precision(precision)]
        return [*cache_shapes(spec.kv_rank + spec.rope.dims, slots, precision), keys]

    @classmethod
    def traffic(cls, spec: LatentSpec, precision: str) -> dict[int | None, int]:
        latents, scales, keys = array_bytes(cls.shapes(spec, TILE, precision))
        return {spec.top_k: (latents + scales) // TILE, None: keys // TILE}

    def erase_outside(self, arrays: list[np.ndarray], first: int, end: int) -> None:
        latents, scales, keys = arrays
        block, lane = np.divmod(np.arange(end, len(latents)), LANES)
        latents[end:] = scales[end:] = keys[block, :, lane] = 0
