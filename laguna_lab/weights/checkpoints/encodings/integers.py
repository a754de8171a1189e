"""Weights that are integer codes with a scale for each group of columns, however a maker packs them.

symmetric     (code - 2 ** (bits - 1)) * scale
zero points   (code - zero point) * scale
affine        code * scale + offset
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.kernels.formats.weight_format import GROUP
from ..checkpoint import SourceWeight, TensorReader, TensorRows
from ..tensors import TensorInfo, unpack_bits
from .declared import WHOLE_ROW, Scheme
from .stored import RowReader, StoredMatrix

Centring = Literal["symmetric", "zero points", "affine"]


def integer_scheme(bits: int, group: int, centring: Centring, act_order: bool = False) -> Scheme:
    """Our formats have a scale for each 32 neighbouring columns, and only those of 4 or 5 bits may have offsets."""
    holds = None
    if group == WHOLE_ROW or (group % GROUP == 0 and not act_order):
        signed_bits = bits + (centring == "zero points")  # code - zero point takes one bit more
        if centring != "affine" and signed_bits <= 4:
            holds = "int4"
        elif bits <= 4:
            holds = "int4+offset"
        elif bits == 5 and centring == "affine":
            holds = "q5_1"
        elif centring == "symmetric":
            holds = "int8"
    return Scheme(f"INT{bits}", holds)


@dataclass(frozen=True)
class Integers:
    """How to read the parts of one matrix, a range of rows at a time."""

    bits: int
    group: int  # columns that share a scale
    codes: RowReader  # uint8 [rows, columns or more]
    scales: RowReader  # float32 [rows, groups]
    zero_points: RowReader | None = None  # uint8 [rows, groups]
    offsets: RowReader | None = None  # float32 [rows, groups]
    g_idx: TensorInfo | None = None  # int32 [columns]: each column's group


def integer_weight(
    matrix: StoredMatrix, parts: Integers, *tensors: TensorInfo | None, symmetric: bool = False, act_order: bool = False
) -> SourceWeight:
    """The precision is chosen before any value is read, so `symmetric` and `act_order` are the config's word.

    The zero points and g_idx are checked against it as they are read.
    """
    columns, middle = matrix.columns, 1 << parts.bits - 1
    centring: Centring = "affine" if parts.offsets else "zero points" if parts.zero_points else "symmetric"
    group = WHOLE_ROW if parts.group >= columns else parts.group
    scheme = integer_scheme(parts.bits, group, "symmetric" if symmetric else centring, act_order)

    def group_of_each_column(fetch: TensorReader) -> np.ndarray:
        in_runs = np.arange(columns) // parts.group
        if not parts.g_idx:
            return in_runs
        stored = fetch(parts.g_idx).view(np.int32).ravel()
        if not 0 <= stored.min() <= stored.max() <= in_runs[-1]:
            raise LagunaError(f"The g_idx of {matrix.module} in {parts.g_idx.path} names a group that has no scale.")
        if scheme.holds and (stored != in_runs).any():
            raise LagunaError(f"The groups of {matrix.module} are reordered, but the config does not say desc_act.")
        return stored

    def read(fetch: TensorReader, start: int, stop: int) -> TensorRows:
        codes, scales = parts.codes(fetch, start, stop)[:, :columns], parts.scales(fetch, start, stop)
        zeros = parts.zero_points(fetch, start, stop) if parts.zero_points else None
        offsets = parts.offsets(fetch, start, stop) if parts.offsets else None
        groups = group_of_each_column(fetch)
        if symmetric and zeros is not None:
            if (zeros != middle).any():
                raise LagunaError(
                    f"The zero points of {matrix.module} are not all {middle}, though the config says that they are "
                    "symmetric. It may name the wrong format."
                )
            zeros = None
        if scheme.holds == "int4+offset":
            offsets = offsets if zeros is None else -scales * zeros
            assert offsets is not None
            return Codes(codes.view(np.int8), scales[:, groups[::GROUP]], offsets[:, groups[::GROUP]])
        if scheme.holds == "q5_1" and offsets is not None:
            units = {"units": scales[:, groups[::GROUP]], "minimum_units": -offsets[:, groups[::GROUP]]}
            return BlockCodes.of(BLOCK_TYPES["q5_1"], columns, units | {"codes": codes})
        zero = zeros[:, groups] if zeros is not None else np.uint8(middle if offsets is None else 0)
        if scheme.holds:  # the difference wraps around in uint8, which gives the right int8
            return Codes(np.ascontiguousarray(codes - zero).view(np.int8), scales[:, groups[::GROUP]])
        weights = (codes.astype(np.float32) - zero) * scales[:, groups]
        return np.ascontiguousarray(weights if offsets is None else weights + offsets[:, groups])

    return matrix.weight(scheme, read, *tensors, parts.g_idx)


def words(count: int, bits: int) -> int:
    """How many 32-bit words hold `count` codes."""
    return -(-count * bits // 32)


def unpack_codes(data: np.ndarray, bits: int) -> np.ndarray:
    """[rows, words or bytes] -> uint8 [rows, codes]. A row is one stream of bits, lowest first, with no gaps."""
    data = np.ascontiguousarray(data).view(np.uint8)
    if 8 % bits == 0:
        return data if bits == 8 else unpack_bits(data, bits)
    # Eight codes fill `bits` bytes, so each such run is widened to one uint64.
    rows, count = len(data), 8 * data.shape[1] // bits
    runs = np.pad(data, [(0, 0), (0, -data.shape[1] % bits)]).reshape(rows, -1, bits)
    eights = np.pad(runs, [(0, 0), (0, 0), (0, 8 - bits)]).view("<u8")[:, :, 0]
    codes = np.stack([(eights >> bits * i).astype(np.uint8) for i in range(8)], axis=2) & (1 << bits) - 1
    return codes.reshape(rows, -1)[:, :count]


def packed_rows(tensor: TensorInfo, bits: int) -> RowReader:
    """Codes that are packed along each row of the matrix."""
    return lambda fetch, start, stop: unpack_codes(fetch(tensor, start, stop), bits)


def signed_bytes(tensor: TensorInfo) -> RowReader:
    """An int8 tensor, as the codes that are 128 higher."""
    return lambda fetch, start, stop: fetch(tensor, start, stop) ^ np.uint8(128)
