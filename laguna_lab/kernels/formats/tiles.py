"""The layout of a weight matrix, which is the same on disk and in memory, on x86 and on Arm.

A matrix is padded with zeros and cut into tiles of 16 rows: uint8[row block, tile, bytes of a tile]. What a tile holds
is up to the matrix's format: integer.py describes int4 and int8, and table.py lists all formats.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laguna_lab.kernels.isa import LANES
from .products import handle_of
from .table import FORMATS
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
    def handle(self) -> np.ndarray:
        """The format, as kernels take it. The first use compiles its product."""
        return handle_of(self.precision)

    def __reduce__(self) -> tuple:
        """Pickle without the handle, whose address means nothing in another process."""
        return Layout, (self.rows, self.columns, self.precision)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return -(-self.rows // LANES), -(-self.columns // self.format.tile_columns), self.format.tile_bytes

    @cached_property
    def nbytes(self) -> int:
        blocks, tiles, tile_bytes = self.shape
        return blocks * tiles * tile_bytes

    @cached_property
    def code_columns(self) -> int:
        """How many columns of activations the product reads as int8: padded to whole tiles, or 0 for f32."""
        return self.shape[1] * self.format.tile_columns if self.format.quantized else 0

    @cached_property
    def sections(self) -> tuple["Section", ...]:
        return (Section(self, 0, 0),)


class Section(NamedTuple):
    """Rows of a matrix that share a format."""

    layout: Layout
    start: int  # bytes from the start of the matrix
    first_row: int

    def tiles(self, matrix: np.ndarray) -> np.ndarray:
        """This section's tiles, out of the whole matrix's bytes."""
        return matrix.reshape(-1)[self.start : self.start + self.layout.nbytes].reshape(self.layout.shape)


@dataclass(frozen=True)
class Stack:
    """A matrix whose parts differ in format, such as q, k and v from a GGUF file. Their tiles follow one another."""

    layouts: tuple[Layout, ...]

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        starts = itertools.accumulate((layout.nbytes for layout in self.layouts), initial=0)
        rows = itertools.accumulate((layout.rows for layout in self.layouts), initial=0)
        return tuple(map(Section, self.layouts, starts, rows))

    @cached_property
    def rows(self) -> int:
        return sum(layout.rows for layout in self.layouts)

    @property
    def columns(self) -> int:
        return self.layouts[0].columns

    @cached_property
    def code_columns(self) -> int:
        return max(layout.code_columns for layout in self.layouts)

    @property
    def precision(self) -> str:
        return ",".join(layout.precision for layout in self.layouts)

    @cached_property
    def nbytes(self) -> int:
        return sum(layout.nbytes for layout in self.layouts)

    @property
    def shape(self) -> tuple[int]:
        return (self.nbytes,)


def unpack_rows(tiles: np.ndarray, layout: Layout | Stack, rows: np.ndarray) -> np.ndarray:
    """The given rows as float32 [len(rows), columns]: an embedding lookup."""
    if isinstance(layout, Stack):
        parts = [unpack_rows(each.tiles(tiles), each.layout, np.arange(each.layout.rows)) for each in layout.sections]
        return np.concatenate(parts)[rows]
    values = layout.format.unpack(tiles.reshape(layout.shape), *np.divmod(rows, LANES))
    return np.ascontiguousarray(values.reshape(len(rows), -1)[:, : layout.columns])
