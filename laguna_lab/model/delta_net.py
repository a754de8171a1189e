"""The gated delta net: a mixer whose memory has a fixed size, however long the sequence."""

import sys
from functools import partial
from typing import Self

import numpy as np

from laguna_lab.kernels.ops.delta_rule import MARGIN, convolve, delta_rule, gates, memory_shape, remember
from laguna_lab.kernels.ops.nonlinear import silu
from laguna_lab.kernels.ops.pointwise import rms_norm, times
from laguna_lab.spec import DeltaNetSpec
from .batch import Phase, Span
from .inputs import Inputs, in_blocks, with_snapshots
from .mixer_state import MixerState, Shapes, array_bytes
from .weights import BLOCK, Weights


class DeltaState(MixerState):
    """A delta net's state: each head's matrix, and rings with the latest tokens' inputs.

    A token cannot be taken out of a matrix. So after a prompt or a draft the matrices are left a few tokens behind, at
    position `oldest`, and those tokens pass again with the next. Any earlier position takes a snapshot.
    """

    overwrites = True

    def __init__(self, spec: DeltaNetSpec, context: int, precision: str) -> None:
        super().__init__(spec, context, precision)
        self.marks = np.zeros(2, np.int64)  # where the matrices stand, and where the latest pass was to leave them

    @staticmethod
    def shapes(spec: DeltaNetSpec, kv_capacity: int, precision: str) -> Shapes:
        """Always float32, as errors would add up from token to token."""
        matrices = memory_shape(spec.value_heads, spec.key_dim, spec.value_dim)
        rings = (MARGIN + spec.taps - 1, spec.channels), (MARGIN, 2 * spec.value_heads)
        return [(shape, "f4") for shape in (matrices, *rings)]

    @classmethod
    def traffic(cls, spec: DeltaNetSpec, precision: str) -> dict[int | None, int]:
        return {1: 2 * array_bytes(cls.shapes(spec, 0, precision))[0]}  # the matrices are read and written

    @property
    def step_arrays(self) -> list[np.ndarray]:
        return [*self.arrays, self.marks]

    @property
    def oldest(self) -> int:
        return self.marks.item(0)

    @oldest.setter
    def oldest(self, position: int) -> None:
        self.marks[:] = position

    @property
    def earliest(self) -> int:
        """If the marks differ, a pass was dropped, and the matrices may be half written."""
        return self.oldest if self.oldest == self.marks.item(1) else sys.maxsize

    def begin(self, span: Span) -> None:
        undoable = len(span.ids) - 1 if span.phase is Phase.DECODE else MARGIN  # a draft, or the end of a prompt
        self.marks[1] = max(self.oldest, span.start + len(span.ids) - min(undoable, MARGIN))

    def erase_outside(self, arrays: list[np.ndarray], first: int, end: int) -> None:
        for ring in arrays[1:]:
            ring[np.arange(end, max(first + MARGIN, len(ring))) % len(ring)] = 0

    def copy(self, kv_capacity: int) -> Self:
        twin = super().copy(kv_capacity)
        twin.marks = self.marks.copy()
        return twin


class DeltaNet:
    """The mixer of linear attention: each token writes its value into a matrix by its key, and reads by its query."""

    State, block_rows = DeltaState, BLOCK

    def __init__(self, layer: int, spec: DeltaNetSpec, weights: Weights, eps: float) -> None:
        self.layer, self.spec, self.eps = layer, spec, eps
        self.qkv, self.rates = weights.linear("qkv"), weights.linear("rates")
        self.gate, self.out = weights.linear("gate"), weights.linear("out")
        self.taps, self.norm = weights.vector("conv").reshape(spec.taps, -1), weights.vector("norm")
        self.decay = weights.vector("log_decay"), weights.vector("decay_bias")

    @with_snapshots
    @in_blocks
    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:  # [T, D] -> [T, D]
        spec, spans, tap = self.spec, inputs.spans(self.layer), partial(inputs.tap, self.layer)
        qkv, rates = tap("qkv", self.qkv(x)), tap("rates", self.rates(x))  # [T, channels], [T, 2V]
        values_at = 2 * spec.key_heads * spec.key_dim
        qk = convolve(qkv, spans, self.taps, 0, 2 * spec.key_heads, spec.key_dim, unit=True)
        v = convolve(qkv, spans, self.taps, values_at, spec.value_heads, spec.value_dim, unit=False)
        decay_and_strength = gates(rates, spans, *self.decay)
        heads = delta_rule(qk, v, decay_and_strength, spans, spec.value_dim, spec.key_dim**-0.5, spec.tiled)
        remember(qkv, rates, spans)
        heads = tap("heads", heads)  # [T, V, d]
        normed = rms_norm(heads.reshape(-1, spec.value_dim), self.norm, self.eps).reshape(*heads.shape)
        gate = tap("gate", silu(self.gate(x)).reshape(*heads.shape))
        return self.out(times(normed, gate).reshape(len(x), -1))
