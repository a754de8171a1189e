"""The rows that a matrix multiplies, and their rounding to int8 in groups of 32 within one token."""

from typing import NamedTuple

import numpy as np

from .isa import LANES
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
    sums: np.ndarray  # int32 [T, groups]: the sum of each group's codes


@kernel()
def room_for_codes(tokens: int, columns: int, tile_columns: int) -> tuple:
    """The codes, scales and sums of `Activations`, not yet filled."""
    groups = -(-columns // tile_columns) * tile_columns // GROUP
    codes = np.empty((tokens, groups, GROUP), np.int8)
    return codes, np.empty((tokens, groups), np.float32), np.empty((tokens, groups), np.int32)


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
        total = sum_lanes(a + b)
        finite = total == total  # codes cannot hold a NaN, so the scale carries it on to the logits
        scales[token, group] = scale if finite else total
        sums[token, group] = total if finite else 0
