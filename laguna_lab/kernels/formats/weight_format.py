"""What a weight format has to say about itself. The table of formats is in formats.py.

Every format pads a matrix with zeros, and cuts it into tiles of 16 rows: uint8[row block, tile, bytes of a tile].
So a product reads its weights once, front to back, and each 32-bit lane of a register belongs to one row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.kernels.isa import LANES

GROUP = 32  # weights, or activations, that share a scale
SCALE_BYTES = 2 * LANES  # a float16 for each row of a tile
AHEAD = 1024  # how many bytes ahead of a product the weights are requested from memory


class Rounded(NamedTuple):
    """A matrix as tiles, and what putting it there cost in precision."""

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
    # One row waits for memory, which is faster when it is read in two places at once.
    one_row: Callable[..., Any]
    two_rows: Callable[..., Any]  # (memory, at, x, two rows) -> two vectors, which share each load of the weights
    four_rows: Callable[..., Any]  # the same for four, and (ahead, pace): group g prefetches from ahead + g * pace
    unpack_group: Callable[..., Any]  # (memory, at, lane, group) -> 32 of one row's weights, as two vectors
    # Where decoding is dear, a batch of `expand_from` rows or more does it only once for each row block:
    expand: Callable[..., Any] | None = None  # (memory, at, groups, scratch)
    four_expanded: Callable[..., Any] | None = None  # as four_rows, from that scratch
    expanded_bytes: int = 0  # of scratch, for each group of 32 columns
    expand_from: int = 1 << 30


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
    # Rounds finite float32 [rows, columns].
    pack: Callable[[np.ndarray], Rounded] | None = None
    # Moves a checkpoint's own codes into tiles, from pieces whose rows follow one another.
    repack: Callable[[list[Any]], Rounded] | None = None
    holds: tuple[str, ...] = ()  # the formats whose codes `repack` takes
    quantized: bool = True  # if not, nothing is rounded: neither the weights, nor the activations that meet them


def to_tiles(matrix: np.ndarray) -> np.ndarray:
    """[rows, columns] -> [blocks, groups, 32 columns, 16 rows], padded with zeros."""
    rows, columns = matrix.shape
    if rows % LANES or columns % GROUP:
        matrix = np.pad(matrix, ((0, -rows % LANES), (0, -columns % GROUP)))
    return np.ascontiguousarray(matrix.reshape(len(matrix) // LANES, LANES, -1, GROUP).transpose(0, 2, 3, 1))
