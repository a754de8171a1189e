"""The layout of a weight matrix, which is the same on disk and in memory, on x86 and on Arm.

A matrix is padded with zeros and cut into tiles of 16 rows: uint8[row block, tile, bytes of a tile]. What a tile holds
is up to the matrix's format: format_int.py describes int4 and int8, and formats.py lists them all.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .formats import FORMATS, TABLE
from .isa import LANES
from .weight_format import Format


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """The size and precision of a matrix, and so the shape of its tiles."""

    rows: int
    columns: int
    precision: str  # the name of a format

    @property
    def format(self) -> Format:
        return FORMATS[self.precision]

    @cached_property
    def format_number(self) -> int:
        return TABLE.index(self.format)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return -(-self.rows // LANES), -(-self.columns // self.format.tile_columns), self.format.tile_bytes

    @cached_property
    def nbytes(self) -> int:
        blocks, tiles, tile_bytes = self.shape
        return blocks * tiles * tile_bytes


def unpack_rows(tiles: np.ndarray, layout: Layout, rows: np.ndarray) -> np.ndarray:
    """The given rows as float32 [len(rows), columns]: an embedding lookup."""
    values = layout.format.unpack(tiles.reshape(layout.shape), *np.divmod(rows, LANES))
    return np.ascontiguousarray(values.reshape(len(rows), -1)[:, : layout.columns])
