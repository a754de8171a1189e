"""Round weights to int3 or int6, each by itself. calibration/feedback.py does better, with real activations."""

import numpy as np

from laguna_lab.kernels.isa import LANES
from .block_types import BlockCodes, BlockType, to_tiles
from .scale_search import SEARCHES, round_groups, units_for
from .weight_format import Rounded


def round_to_blocks(kind: BlockType, matrix: np.ndarray) -> Rounded:
    """float32 [rows, columns] -> the tiles that block_types.py describes."""
    weights, search, n = transposed(matrix, kind.columns), SEARCHES[kind.code_bits], kind.sub_block
    rows = weights.shape[1]
    units = units_for(weights.reshape(-1, kind.columns, rows), search)  # [blocks, rows]
    groups, each_unit = weights.reshape(-1, n, rows), units.astype(np.float32).repeat(kind.columns // n, axis=0)
    values, scales = np.empty(groups.shape, np.int8), np.empty(each_unit.shape, np.float32)
    round_groups(groups, each_unit, search, np.ones(n, np.float32), groups[:0], weights[:0], values, scales)
    change = values * (scales * each_unit)[:, None] - groups
    tiles = block_tiles(kind, values.reshape(weights.shape), scales, units)
    return Rounded(tiles, matrix.size, float(np.square(change).sum()), float(np.square(weights).sum()))


def transposed(matrix: np.ndarray, tile_columns: int) -> np.ndarray:
    """[rows, columns] -> [columns, rows], padded with zeros to whole tiles."""
    rows, columns = matrix.shape
    weights = np.zeros((columns + -columns % tile_columns, rows + -rows % LANES), np.float32)
    for first in range(0, rows, LANES):  # a few rows at a time stay in the CPU's cache
        band = matrix[first : first + LANES]
        weights[:columns, first : first + len(band)] = band.T
    return weights


def block_tiles(kind: BlockType, values: np.ndarray, scales: np.ndarray, units: np.ndarray) -> np.ndarray:
    """From what the search gives, all transposed: [columns, rows], [sub-blocks, rows] and [blocks, rows]."""
    fields = {"units": units, "scales": (scales + kind.scale_zero).astype(np.uint8)}
    fields["codes"] = (values + np.int8(kind.zero)).view(np.uint8)
    return to_tiles(
        [BlockCodes(kind, len(values), {name: np.ascontiguousarray(a.T) for name, a in fields.items()})]
    ).tiles
