"""The activations that a matrix multiplies, and their quantization to int8 in groups of 32 within one token."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from laguna_lab.kernels.isa import I32, LANES, Value
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.steps import share, step, tasks_for
from laguna_lab.kernels.simd.vectors import load_upto, max_lane, maximum, rint, store, sum_lanes
from .weight_format import GROUP


class Activations(NamedTuple):
    """The input of a product, both as floats and quantized. Each format reads the one that it needs."""

    floats: np.ndarray  # float32 [T, columns]
    codes: np.ndarray  # int8 [T, groups, 32], padded with zeros to whole tiles
    scales: np.ndarray  # float32 [T, groups]
    sums: np.ndarray  # int32 [T, groups, 3]: the sums of a group's first sixteen codes, of its last, and of all
    groups: int  # how many groups this product reads. `codes` may be padded further, for another format


WHOLE = 2  # the index in `sums` of the sum of a whole group
ACTIVATIONS = types.NamedTuple(
    (types.float32[:, ::1], types.int8[:, :, ::1], types.float32[:, ::1], types.int32[:, :, ::1], types.int64),
    Activations,
)


class GroupInputs:
    """Writes the IR that loads one group of activations, for an intrinsic(memory, at, codes, sums, tokens, group)."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        self.builder = builder

        def places(argument: int) -> list[Value]:
            kind = signature.args[argument]
            array = context.make_array(kind)(context, builder, args[argument])
            indices = ((token, args[5], args[5].type(0)) for token in cgutils.unpack_tuple(builder, args[4]))
            found = (cgutils.get_item_pointer(context, builder, kind, array, index) for index in indices)
            return [builder.bitcast(place, I32.as_pointer()) for place in found]

        self._codes, self._sums = places(2), places(3)

    def four_codes(self, token: int, i: int) -> Value:
        """The int8 codes of columns 4i to 4i + 3, as one int32."""
        return self.builder.load(self.builder.gep(self._codes[token], [I32(i)]), align=1)

    def sums(self, columns: range) -> list[Value]:
        """For each token, the sum of its codes in `columns`: the whole group, or one half of it."""
        which = WHOLE if len(columns) == GROUP else columns.start // LANES
        return [self.builder.load(self.builder.gep(place, [I32(which)])) for place in self._sums]


def quantize_rows(x: np.ndarray, columns: int) -> Activations:
    """Quantize x [T, D], padded to `columns`, which is a matrix's `code_columns`."""
    tokens, groups = len(x), columns // GROUP
    rounded = empty((tokens, groups, GROUP), np.int8), empty((tokens, groups)), empty((tokens, groups, 3), np.int32)
    if groups:
        _quantize_rows(tasks_for(tokens, 2 * x.size), x, *rounded)
    return Activations(x, *rounded, groups)


@step
def _quantize_rows(
    task: int, tasks: int, x: np.ndarray, codes: np.ndarray, scales: np.ndarray, sums: np.ndarray
) -> None:
    """Each group of 32 activations becomes int8 codes within +-127 and a float32 scale."""
    for t in share(len(x), task, tasks):
        for group in range(codes.shape[1]):  # in two loops, since short ones let the CPU work on many groups at once
            a, b = _load_group(x, t, group)
            peak = max(max_lane(maximum(abs(a), abs(b))), np.float32(1e-30))  # zeros need a scale too
            scales[t, group] = peak / np.float32(127)
        for group in range(codes.shape[1]):
            a, b = _load_group(x, t, group)
            inverse = np.float32(1) / scales[t, group]
            a, b = rint(a * inverse), rint(b * inverse)
            store(codes, (t, group, 0), a)
            store(codes, (t, group, LANES), b)
            first, last = sum_lanes(a), sum_lanes(b)
            if first + last != first + last:  # codes cannot hold a NaN, so the scale carries it on to the logits
                scales[t, group], first, last = first + last, np.float32(0), np.float32(0)
            sums[t, group, 0], sums[t, group, 1], sums[t, group, WHOLE] = first, last, first + last


@inline
def _load_group(x: np.ndarray, t: int, group: int) -> tuple:
    column, left = group * GROUP, x.shape[1] - group * GROUP
    return load_upto(x, (t, column), left), load_upto(x, (t, column + LANES), left - LANES)
