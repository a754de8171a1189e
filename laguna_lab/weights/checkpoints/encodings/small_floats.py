"""Weights that are floats of eight or four bits, with scales, whatever names a maker gives their tensors.

FP8     E4M3 or E5M2, times a scale for a block, a row or the whole matrix
NVFP4   E2M1, two to a byte and lowest first, times an E4M3 scale for each 16 columns, times a float for the matrix
"""

from collections.abc import Callable

import numpy as np

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes
from ..checkpoint import SourceWeight, TensorReader, TensorRows, floats
from ..tensors import TensorInfo, unpack_bits
from .declared import Scheme
from .stored import Scales, StoredMatrix

FP8 = Scheme("FP8", to_int4=True)
NVFP4 = Scheme("NVFP4", "nvfp4", to_int4=True)
NVFP4_BLOCK = 1, 16

_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def fp8_weight(matrix: StoredMatrix, weights: TensorInfo, scales: Scales) -> SourceWeight:
    def read(fetch: TensorReader, start: int, stop: int) -> np.ndarray:
        factors = scales.spread(scales.read(fetch, start, stop), matrix.columns)
        return floats(fetch(weights, start, stop), weights.dtype) * factors

    return matrix.weight(FP8, read, weights, scales.tensor)


def nvfp4_weight(
    matrix: StoredMatrix,
    weights: TensorInfo,
    scales: Scales,
    global_scale: TensorInfo | None,
    to_factor: Callable[[np.ndarray], np.ndarray] = np.positive,
) -> SourceWeight:
    """`to_factor` turns the stored `global_scale` into the number that multiplies the matrix."""
    columns = matrix.columns
    kept = scales.tensor.dtype == "F8_E4M3" and (scales.rows, scales.columns) == (1, min(16, columns))

    def read(fetch: TensorReader, start: int, stop: int) -> TensorRows:
        codes = unpack_bits(fetch(weights, start, stop), 4)[:, :columns]
        factor = to_factor(floats(fetch(global_scale), global_scale.dtype)) if global_scale else np.ones(1, np.float32)
        if kept:
            return _nvfp4_codes(codes, fetch(scales.tensor, start, stop), factor)
        return _E2M1.take(codes) * scales.spread(scales.read(fetch, start, stop) * factor, columns)

    return matrix.weight(NVFP4 if kept else NVFP4._replace(holds=None), read, weights, scales.tensor, global_scale)


def _nvfp4_codes(codes: np.ndarray, scales: np.ndarray, unit: np.ndarray) -> BlockCodes:
    """Our scales have no sign and no NaN, so a sign moves to the codes, and a NaN to the unit."""
    kind, (rows, columns) = BLOCK_TYPES["nvfp4"], codes.shape
    if scales.max() > 127:
        codes = codes ^ (scales >> 7 << 3).repeat(16, axis=1)[:, :columns]
    units = np.full((rows, -(-columns // kind.columns)), np.nan if (scales & 127).max() == 127 else unit, np.float32)
    return BlockCodes.of(kind, columns, {"units": units, "scales": scales & 127, "codes": codes})
