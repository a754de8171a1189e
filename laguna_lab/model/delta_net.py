"""The gated delta net: a mixer whose memory has a fixed size, however long the sequence."""

import copy
import math
from functools import partial
from typing import Self

import numpy as np

from laguna_lab.kernels.ops.delta_rule import MARGIN, convolve, delta_rule, gates, memory_shape, remember
from laguna_lab.kernels.ops.nonlinear import silu
from laguna_lab.kernels.ops.pointwise import rms_norm, times
from laguna_lab.kernels.runtime.graph import RECORDING, by_position
from laguna_lab.probes import Probes
from laguna_lab.spec import DeltaNetSpec
from laguna_lab.system.memory import mapped_copy, mapped_zeros
from .batch import Batch, Phase
from .weights import BLOCK, Weights


class DeltaState:
    """A delta net's state for one sequence: each head's matrix, and rings with the latest tokens' inputs.

    A token cannot be taken out of a matrix. So after a prompt or a draft the matrices are left a few tokens behind, at
    position `oldest`, and those tokens pass again with the next. Any earlier position takes a snapshot.
    """

    def __init__(self, spec: DeltaNetSpec) -> None:
        self.arrays = [mapped_zeros(shape, "f4") for shape in _shapes(spec)]  # matrices, qkv, rates
        self.oldest = 0

    @staticmethod
    def nbytes(spec: DeltaNetSpec, kv_capacity: int, precision: str) -> int:
        return 4 * sum(map(math.prod, _shapes(spec)))  # always float32, as errors would add up from token to token

    snapshot_bytes = nbytes

    @staticmethod
    def traffic(spec: DeltaNetSpec, precision: str) -> dict[int | None, int]:
        return {1: 2 * 4 * math.prod(_shapes(spec)[0])}  # read and written

    @property
    def earliest(self) -> int:
        return self.oldest

    def advance(self, count: int, undoable: int, start: int) -> tuple[np.ndarray]:
        """The kernels' `marks` for `count` tokens from `start` on, of which so many may be taken back."""
        marks = np.array([self.oldest, start, max(self.oldest, start + count - min(undoable, MARGIN))])
        if not RECORDING.get():  # a recording computes nothing
            self.oldest = int(marks[2])
        return (marks,)

    def resize(self, kv_capacity: int) -> None:
        """Its size is fixed."""

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.arrays, _ = self.snapshot()
        return twin

    def snapshot(self) -> tuple[list[np.ndarray], int]:
        return [mapped_copy(array) for array in self.arrays], self.oldest

    def restore(self, snapshot: tuple[list[np.ndarray], int]) -> None:
        arrays, self.oldest = snapshot
        for ours, saved in zip(self.arrays, arrays, strict=True):
            ours[:] = saved


def _shapes(spec: DeltaNetSpec) -> list[tuple[int, ...]]:
    matrices = memory_shape(spec.value_heads, spec.key_dim, spec.value_dim)
    return [matrices, (MARGIN + spec.taps - 1, spec.channels), (MARGIN, 2 * spec.value_heads)]


class DeltaNet:
    """The mixer of linear attention: each token writes its value into a matrix by its key, and reads by its query."""

    State = DeltaState

    def __init__(self, layer: int, spec: DeltaNetSpec, weights: Weights, eps: float, probes: Probes) -> None:
        self.layer, self.spec, self.eps, self.probes = layer, spec, eps, probes
        self.qkv, self.rates = weights.linear("qkv"), weights.linear("rates")
        self.gate, self.out = weights.linear("gate"), weights.linear("out")
        self.taps, self.norm = weights.vector("conv").reshape(spec.taps, -1), weights.vector("norm")
        self.decay = weights.vector("log_decay"), weights.vector("decay_bias")

    def new_state(self, context: int, precision: str) -> DeltaState:
        return DeltaState(self.spec)

    def __call__(self, x: np.ndarray, batch: Batch) -> np.ndarray:  # [T, D] -> [T, D]
        tokens, tap = len(x), partial(self.probes.tap, self.layer, start=batch.spans[0].start)
        if tokens > BLOCK:
            return np.concatenate([self(x[t : t + BLOCK], batch.part(t, t + BLOCK)) for t in range(0, tokens, BLOCK)])
        qkv, rates = tap("qkv", self.qkv(x)), tap("rates", self.rates(x))  # [T, channels], [T, 2V]
        spans = []
        for span, rows in zip(batch.spans, batch.rows, strict=True):
            state, count = span.state.layers[self.layer], len(span.ids)
            undoable = count - 1 if span.phase is Phase.DECODE else MARGIN  # a draft, or the end of a prompt
            (marks,) = by_position(partial(state.advance, count, undoable), span.start)
            spans.append(self._recur(qkv[rows], rates[rows], state, marks))
        heads = tap("heads", spans[0] if len(spans) == 1 else np.concatenate(spans))  # [T, V, d]
        normed = rms_norm(heads.reshape(-1, self.spec.value_dim), self.norm, self.eps).reshape(*heads.shape)
        gate = tap("gate", silu(self.gate(x)).reshape(*heads.shape))
        return self.out(times(normed, gate).reshape(tokens, -1))

    def _recur(self, qkv: np.ndarray, rates: np.ndarray, state: DeltaState, marks: np.ndarray) -> np.ndarray:
        """One sequence's rows pass the convolution and the delta rule: -> [T, V, d]."""
        spec, (memory, earlier_qkv, earlier_rates) = self.spec, state.arrays
        inputs = qkv, earlier_qkv, self.taps, marks
        qk = convolve(*inputs, 0, 2 * spec.key_heads, spec.key_dim, unit=True)
        v = convolve(*inputs, 2 * spec.key_heads * spec.key_dim, spec.value_heads, spec.value_dim, unit=False)
        gate = gates(rates, earlier_rates, marks, *self.decay)
        remember(qkv, earlier_qkv, marks)
        remember(rates, earlier_rates, marks)
        return delta_rule(memory, qk, v, gate, marks, spec.value_dim, spec.key_dim**-0.5, spec.tiled)
