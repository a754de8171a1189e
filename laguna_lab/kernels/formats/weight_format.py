"""The interface of a weight format. table.py lists the formats.

Every format pads a matrix with zeros, and cuts it into tiles of 16 rows: uint8[row block, tile, bytes of a tile].
So a product reads its weights once, front to back, and each 32-bit lane of a register belongs to one row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.kernels.isa import LANES

GROUP = 32  # how many weights, or activations, share a scale
SCALE_BYTES = 2 * LANES  # a float16 for each row of a tile
AHEAD = 1024  # bytes: how far ahead a product prefetches the weights


class Rounded(NamedTuple):
    """A quantized matrix as tiles, and its quantization error."""

    tiles: np.ndarray
    weights: int = 0  # how many were rounded
    error: float = 0.0  # the sum of their squared changes
    size: float = 0.0  # the sum of their squares


@dataclass(frozen=True)
class Product:
    """The @inline functions that multiply rows of `Activations` x with the row block whose tiles are at memory[at:].

    They must do the same arithmetic, step for step: that is why every batch size gives the same bits.
    """

    # (memory, at, other, x, t) -> row t's sixteen outputs as a vector, and those of a second row block, at `other`.
    # One row is memory-bound, and two streams of reads are faster than one.
    one_row: Callable[..., Any]
    two_rows: Callable[..., Any]  # (memory, at, x, two rows) -> two vectors, which share each load of the weights
    four_rows: Callable[..., Any]  # the same for four, and (ahead, pace): group g prefetches from ahead + g * pace
    unpack_group: Callable[..., Any]  # (memory, at, lane, group) -> 32 of one row's weights, as two vectors
    # If decoding the weights is costly, a batch of `expand_from` rows or more does it only once for each row block:
    expand: Callable[..., Any] | None = None  # (memory, at, groups, scratch)
    two_expanded: Callable[..., Any] | None = None  # as two_rows, from that scratch
    four_expanded: Callable[..., Any] | None = None
    expanded_bytes: int = 0  # of scratch, for each group of 32 columns
    expand_from: int = 1 << 30
    # As four_rows, with `other` after `at` -> four vectors for each row block. They share each load of the activations.
    # In a format that has `expand`, it reads both row blocks from the scratch.
    two_blocks: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Format:
    """One way to store a weight matrix: the size of its tiles, and how to write, read and multiply them."""

    name: str  # a matrix's precision, in a container's manifest
    bits: int  # of one weight, without its scales
    tile_columns: int  # a multiple of GROUP
    tile_bytes: int
    product: Product
    # (tiles, blocks [n], lanes [n]) -> those n rows as float32 [n, tiles in a row block, tile_columns]
    unpack: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    # Quantizes finite float32 [rows, columns].
    pack: Callable[[np.ndarray], Rounded] | None = None
    # Moves already quantized rows into tiles, with no requantization. It takes consecutive pieces of the matrix.
    repack: Callable[[list[Any]], Rounded] | None = None
    holds: tuple[str, ...] = ()  # the formats that `repack` takes
    quantized: bool = True  # if not, nothing is rounded: neither the weights, nor the activations that meet them


def split_into_tiles(matrix: np.ndarray) -> np.ndarray:
    """[rows, columns] -> [blocks, groups, 32 columns, 16 rows], padded with zeros."""
    rows, columns = matrix.shape
    matrix = pad_to(matrix, rows + -rows % LANES, columns + -columns % GROUP)
    return np.ascontiguousarray(matrix.reshape(len(matrix) // LANES, LANES, -1, GROUP).transpose(0, 2, 3, 1))


def pad_to(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A contiguous array whose last two axes are padded with zeros to [rows, columns]."""
    if array.shape[-2:] != (rows, columns):
        padding = (0, rows - array.shape[-2]), (0, columns - array.shape[-1])
        array = np.pad(array, [(0, 0)] * (array.ndim - 2) + [*padding])
    return np.ascontiguousarray(array)
