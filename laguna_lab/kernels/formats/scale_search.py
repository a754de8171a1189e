"""Quantization by search: round a group of weights under several scales, and keep the scale with the least error.

It quantizes int3 and int6, and serves calibration. Weights come as [columns, rows], so a vector is one column of
sixteen rows.
"""

from typing import NamedTuple

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline, kernel
from laguna_lab.kernels.simd.vectors import Vector, element, full, load, round_to_half, store, where_negative
from .block_types import BlockCodes, BlockType, to_tiles
from .rounding import inverse_of, nearest_code
from .weight_format import Rounded


class Search(NamedTuple):
    """The codes and scales that a format allows, and which scales to try."""

    half: int  # values run from -half to half - 1
    most: int  # the largest scale, as an integer multiple of the unit; or 0 if any float16 is allowed
    peaks: np.ndarray  # float32 [tries]: each try maps the group's largest magnitude to one of these values


def _search(half: int, most: int, low: float, high: float, tries: int) -> Search:
    return Search(half, most, np.linspace(-low, -high, tries, dtype=np.float32))


# By the bits of a code.
SEARCHES = {3: _search(4, 31, 3.1, 4.9, 12), 4: _search(8, 0, 6.6, 9.4, 15), 6: _search(32, 127, 28, 32.4, 12)}


def units_for(weights: np.ndarray, search: Search) -> np.ndarray:
    """Each block's unit: float16 [..., rows] for [..., columns, rows]. It is rounded up, so no weight is clipped."""
    exact = np.abs(weights).max(axis=-2) / np.float32((search.half - 0.5) * search.most)
    units = exact.astype(np.float16)
    return np.where(units < exact, np.nextafter(units, np.float16(np.inf)), units)


@kernel()  # compiled on first use
def round_groups(
    weights: np.ndarray,  # float32 [groups, n, rows], with rows a multiple of 16
    units: np.ndarray,  # float32 [groups, rows]
    search: Search,
    importance: np.ndarray,  # float32 [n]: the weight of each column's squared error
    compensation: np.ndarray,  # like `weights`: added to cancel other groups' errors. Empty without calibration
    feedback: np.ndarray,  # float32 [n, n]: column k also adds feedback[j, k] times the error of each column j > k
    values: np.ndarray,  # out: int8, like `weights`
    scales: np.ndarray,  # out: float32 [groups, rows], in units
) -> None:
    """Columns are rounded from the last to the first. The tries are independent, so they are the inner loop."""
    (groups, n, rows), tries, feeds = weights.shape, len(search.peaks), len(compensation) > 0
    each_try, each_weight = np.empty((4, tries, LANES), np.float32), np.empty((2, tries, n, LANES), np.float32)
    multiples, steps, inverses, losses = each_try[0], each_try[1], each_try[2], each_try[3]
    errors, chosen = each_weight[0], each_weight[1]
    for group in range(groups):
        for row in range(0, rows, LANES):
            peak, unit = full(0), load(units, (group, row))
            for k in range(n):
                w = load(weights, (group, k, row)) + (load(compensation, (group, k, row)) if feeds else full(0))
                peak = where_negative(abs(peak) - abs(w), w, peak)
            for t in range(tries):
                wanted = peak / search.peaks[t] * inverse_of(unit)
                multiple = nearest_code(wanted, -search.most, search.most) if search.most else round_to_half(wanted)
                store(multiples, (t, 0), multiple)
                store(steps, (t, 0), multiple * unit)
                store(inverses, (t, 0), inverse_of(multiple * unit))
                store(losses, (t, 0), full(0))

            for k in range(n - 1, -1, -1):
                w = load(weights, (group, k, row))
                for t in range(tries):
                    target = w + load(compensation, (group, k, row)) if feeds else w
                    for j in range(k + 1, n if feeds else 0):
                        target += load(errors, (t, j, 0)) * element(feedback, (j, k))
                    value = nearest_code(target * load(inverses, (t, 0)), -search.half, search.half - 1)
                    rounded = value * load(steps, (t, 0))
                    store(chosen, (t, k, 0), value)
                    store(errors, (t, k, 0), w - rounded)
                    miss = target - rounded
                    store(losses, (t, 0), load(losses, (t, 0)) + miss * miss * importance[k])
            for t in range(1, tries):  # the best so far moves to the first place
                gain = load(losses, (t, 0)) - load(losses, (0, 0))
                _keep_better(gain, losses, (t, 0), (0, 0))
                _keep_better(gain, multiples, (t, 0), (0, 0))
                for k in range(n):
                    _keep_better(gain, chosen, (t, k, 0), (0, k, 0))
            store(scales, (group, row), load(multiples, (0, 0)))
            for k in range(n):
                store(values, (group, k, row), load(chosen, (0, k, 0)))


@inline
def _keep_better(gain: Vector, array: np.ndarray, new: tuple, best: tuple) -> None:
    store(array, best, where_negative(gain, load(array, new), load(array, best)))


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
    """Tiles from the search's results: values [columns, rows], scales [sub-blocks, rows] and units [blocks, rows]."""
    fields = {"units": units, "scales": (scales + kind.scale_zero).astype(np.uint8)}
    fields["codes"] = (values + np.int8(kind.zero)).view(np.uint8)
    by_row = {name: np.ascontiguousarray(each.T) for name, each in fields.items()}
    return to_tiles([BlockCodes(kind, len(values), by_row)]).tiles
