"""What AWQ and GPTQ share. Both store a matrix transposed, so our rows are their columns.

MODULE.qweight  int32: the codes, which each packs in its own way
MODULE.qzeros   int32 [groups, rows * bits / 32]
MODULE.scales   [groups, rows]
"""

from collections.abc import Callable

import numpy as np

from ..checkpoint import UNROUNDED, SourceWeight, TensorReader, floats
from ..tensors import TensorInfo
from .integers import Integers, integer_weight, words
from .stored import RowReader, StoredMatrix

READ_BYTES = 1 << 20

ZeroReader = Callable[[np.ndarray], np.ndarray]  # uint32 [groups, words] -> uint8 [groups, a zero point for each row]


def read_columns(fetch: TensorReader, tensor: TensorInfo, start: int, stop: int) -> np.ndarray:
    """uint8 [the tensor's rows, the bytes of its columns start..stop]. All of it is read, a little at a time."""
    rows, columns = tensor.shape
    width, step = tensor.nbytes // (rows * columns), max(READ_BYTES * rows // tensor.nbytes, 1)
    pieces = (fetch(tensor, row, min(row + step, rows)) for row in range(0, rows, step))
    return np.concatenate([piece[:, start * width : stop * width].copy() for piece in pieces])


def transposed_weight(
    matrix: StoredMatrix,
    bits: int,
    weights: TensorInfo,
    codes: RowReader,
    unpack_zeros: ZeroReader,
    g_idx: TensorInfo | None = None,
) -> SourceWeight:
    module, rows, declared = matrix.module, matrix.rows, matrix.declared
    shape = matrix.shape_of(f"{module}.scales")
    groups = shape[0] if shape else 1
    scales = matrix.take(f"{module}.scales", UNROUNDED, (groups, rows))
    _, group = matrix.block_of(f"{module}.scales", (rows, groups), declared.blocks)
    zeros = matrix.take(f"{module}.qzeros", ("I32",), (groups, words(rows, bits)))

    def read_scales(fetch: TensorReader, start: int, stop: int) -> np.ndarray:
        return floats(read_columns(fetch, scales, start, stop), scales.dtype).T

    def zero_points(fetch: TensorReader, start: int, stop: int) -> np.ndarray:
        first = start // 32  # at any width, 32 zero points fill `bits` whole words
        packed = read_columns(fetch, zeros, first * bits, -(-stop // 32) * bits).view(np.uint32)
        return unpack_zeros(packed)[:, start - 32 * first : stop - 32 * first].T

    parts = Integers(bits, group, codes, read_scales, zero_points, g_idx=g_idx)
    act_order = declared.act_order and bool(g_idx)
    return integer_weight(matrix, parts, weights, scales, zeros, symmetric=declared.symmetric, act_order=act_order)
