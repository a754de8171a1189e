"""One attention layer's keys and values. A global layer keeps them all; a sliding layer keeps a ring."""

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.ops.attention import TILE, cache_shapes
from laguna_lab.spec import AttentionSpec
from .batch import Span
from .mixer_state import MixerState, Shapes

MARGIN = 128  # a ring's slots beyond its window: tokens that can be added in one step, or taken back


def slots_for(spec: AttentionSpec, tokens: int) -> int:
    return round_up(min(tokens, spec.window + MARGIN) if spec.window else tokens, TILE)


class KVCache(MixerState):
    """Attention's state: keys, values and scales. Position p lives in slot p % slots, and only a full ring wraps."""

    def __init__(self, spec: AttentionSpec, context: int, precision: str) -> None:
        super().__init__(spec, context, precision)
        self.window, self.max_slots = spec.window or context, slots_for(spec, context)
        self.overwrites = self.max_slots < context

    @staticmethod
    def shapes(spec: AttentionSpec, kv_capacity: int, precision: str) -> Shapes:
        return cache_shapes(spec.kv_heads, spec.head_dim, slots_for(spec, kv_capacity), precision)

    @classmethod
    def snapshot_bytes(cls, spec: AttentionSpec, kv_capacity: int, precision: str) -> int:
        return cls.nbytes(spec, kv_capacity, precision) if spec.window else 0

    @classmethod
    def traffic(cls, spec: AttentionSpec, precision: str) -> dict[int | None, int]:
        return {spec.window: cls.nbytes(spec, TILE, precision) // TILE}

    def begin(self, span: Span) -> None:
        self.oldest = max(self.oldest, span.start + len(span.ids) - self.max_slots)

    def erase_outside(self, arrays: list[np.ndarray], first: int, end: int) -> None:
        keys, values, scales = arrays
        unused = np.arange(end, first + values.shape[1]) % max(values.shape[1], 1)
        block, lane = np.divmod(unused, keys.shape[3])
        keys[:, block, :, lane] = values[:, unused] = 0
        if scales.size:
            scales[:, block, :, lane] = 0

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
