"""The rows that a matrix multiplies, and their rounding to int8 in groups of 32 within one token."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from .isa import I32, LANES, Value
from .jit import inline, kernel
from .vectors import load_upto, max_lane, maximum, rint, store, sum_lanes
from .weight_format import GROUP


class Activations(NamedTuple):
    """The input of a product, as it came and rounded. A format reads the one that suits it.

    numba cannot pass a named tuple into a `prange` loop, so kernels put this together inside the loop.
    """

    floats: np.ndarray  # float32 [T, columns]
    codes: np.ndarray  # int8 [T, groups, 32], padded with zeros to whole tiles
    scales: np.ndarray  # float32 [T, groups]
    sums: np.ndarray  # int32 [T, groups, 3]: the sums of a group's first sixteen codes, of its last, and of all


WHOLE = 2
ACTIVATIONS = types.NamedTuple(
    (types.float32[:, ::1], types.int8[:, :, ::1], types.float32[:, ::1], types.int32[:, :, ::1]), Activations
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
        """Those of columns 4i to 4i + 3, as one int32."""
        return self.builder.load(self.builder.gep(self._codes[token], [I32(i)]), align=1)

    def sums(self, columns: range) -> list[Value]:
        """For each token, over the whole group or one half of it."""
        which = WHOLE if len(columns) == GROUP else columns.start // LANES
        return [self.builder.load(self.builder.gep(place, [I32(which)])) for place in self._sums]


@kernel()
def room_for_codes(tokens: int, columns: int, tile_columns: int) -> tuple:
    """The codes, scales and sums of `Activations`, not yet filled."""
    groups = -(-columns // tile_columns) * tile_columns // GROUP
    codes = np.empty((tokens, groups, GROUP), np.int8)
    return codes, np.empty((tokens, groups), np.float32), np.empty((tokens, groups, 3), np.int32)


@inline
def quantize_token(x: np.ndarray, token: int, codes: np.ndarray, scales: np.ndarray, sums: np.ndarray) -> None:
    """Each group of 32 activations becomes int8 codes within +-127 and a float32 scale."""
    for group in range(codes.shape[1]):
        column = group * GROUP
        a = load_upto(x, (token, column), x.shape[1] - column)
        b = load_upto(x, (token, column + LANES), x.shape[1] - column - LANES)
        scale = max(max_lane(maximum(abs(a), abs(b))), np.float32(1e-30)) / np.float32(127)  # zeros need a scale too
        inverse = np.float32(1) / scale
        a, b = rint(a * inverse), rint(b * inverse)
        store(codes, (token, group, 0), a)
        store(codes, (token, group, LANES), b)
        first, last = sum_lanes(a), sum_lanes(b)
        if first + last != first + last:  # codes cannot hold a NaN, so the scale carries it on to the logits
            scale, first, last = first + last, np.float32(0), np.float32(0)
        scales[token, group] = scale
        sums[token, group, 0], sums[token, group, 1], sums[token, group, WHOLE] = first, last, first + last
