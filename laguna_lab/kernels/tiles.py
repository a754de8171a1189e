"""The layout of a weight matrix, which is the same on disk and in memory, on x86 and on Arm.

A matrix is padded with zeros and cut into tiles of 16 rows by 32 columns: uint8[row block, column group, tile bytes].

    int4  16 float16 scales, then [4, 16 rows, 4] bytes. Byte [i, r, j] holds column 8i + j in its low nibble and
          column 8i + 4 + j in its high nibble. weight = (nibble - 8) * scale[r]
    int4+offset
          the same, then 16 float16 offsets. weight = nibble * scale[r] + offset[r]
    int8  16 float16 scales, then [8, 16 rows, 4] signed bytes. Byte [i, r, j] is column 4i + j.
          weight = byte * scale[r]
    f32   [32 columns, 16 rows] floats

So a product reads its weights once, front to back, and each 32-bit lane of a register belongs to one row.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .isa import LANES

GROUP = 32  # weights, or activations, that share a scale
SCALE_BYTES = 2 * LANES
OFFSET_INT4 = "int4+offset"  # nothing is rounded to this: it keeps the codes of formats such as Q4_K
BITS = {"int4": 4, OFFSET_INT4: 4, "int8": 8, "f32": 32}  # narrowest first
TILE_BYTES = {
    name: LANES * GROUP * bits // 8 + SCALE_BYTES * {"f32": 0, OFFSET_INT4: 2}.get(name, 1)
    for name, bits in BITS.items()
}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """The size and precision of a matrix, and so the shape of its tiles."""

    rows: int
    columns: int
    precision: str

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return -(-self.rows // LANES), -(-self.columns // GROUP), TILE_BYTES[self.precision]

    @cached_property
    def nbytes(self) -> int:
        blocks, groups, tile_bytes = self.shape
        return blocks * groups * tile_bytes


def to_tiles(matrix: np.ndarray) -> np.ndarray:
    """[rows, columns] -> [blocks, groups, 32 columns, 16 rows], padded with zeros."""
    rows, columns = matrix.shape
    if rows % LANES or columns % GROUP:
        matrix = np.pad(matrix, ((0, -rows % LANES), (0, -columns % GROUP)))
    return np.ascontiguousarray(matrix.reshape(len(matrix) // LANES, LANES, -1, GROUP).transpose(0, 2, 3, 1))


def unpack_rows(tiles: np.ndarray, layout: Layout, rows: np.ndarray) -> np.ndarray:
    """The given rows as float32 [len(rows), columns]: an embedding lookup."""
    blocks, groups, _ = layout.shape
    block, lane = np.divmod(rows, LANES)
    if layout.precision == "f32":
        values = tiles.view(np.float32).reshape(blocks, groups, GROUP, LANES)[block, :, :, lane]
    else:
        scales = tiles.view(np.float16)[block, :, lane]  # [rows, groups]
        offset, bits = layout.precision == OFFSET_INT4, BITS[layout.precision]
        codes = tiles[:, :, SCALE_BYTES:][:, :, : 4 * LANES * bits].reshape(blocks, groups, bits, LANES, 4)
        codes = codes[block, :, :, lane]
        if bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=3) - np.uint8(0 if offset else 8)
        values = codes.view(np.int8).reshape(len(rows), groups, GROUP) * scales.astype(np.float32)[:, :, None]
        if offset:
            values += tiles.view(np.float16)[block, :, lane - LANES][:, :, None]
    return np.ascontiguousarray(values.reshape(len(rows), -1)[:, : layout.columns])
