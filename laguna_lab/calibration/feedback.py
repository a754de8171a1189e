"""Quantization with error feedback, as in GPTQ: the columns not yet rounded compensate for each column's error.

The loss is the squared error of the matrix's outputs over the calibration tokens, trace(E H E.T), where E is the error
of the weights and H the second moment of the inputs. With H = L L.T, that is the sum of the squares of E L. Column k
of E L holds only the errors of columns k and later. So columns are rounded from the last to the first, each towards the
value that would make its term zero. H is never inverted.

The columns that are rounded last have no others left to compensate for them. So the columns are first sorted, to give
those places to the smallest inputs. Columns that share a scale stay together, and the stored order is unchanged.
"""

from typing import NamedTuple

import numpy as np

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.integer import INT4
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.kernels.formats.scale_search import SEARCHES, block_tiles, round_groups, transposed, units_for
from laguna_lab.kernels.formats.table import FORMATS
from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.formats.weight_format import GROUP, Rounded

BLOCK = 256  # columns that receive the later columns' errors in one large product
DAMPING = 0.05  # this fraction of H's mean diagonal is added to it, for directions the text never excites


class Feedback(NamedTuple):
    """What rounding to one format needs of H. It serves any rows of any matrix that has those inputs."""

    precision: str
    order: np.ndarray  # [columns], padded to whole tiles: the stored column at each sorted place
    lower: np.ndarray  # [columns, columns]: L of the sorted H, with each column divided by its diagonal entry
    importance: np.ndarray  # [columns]: the squares of those entries


def factor(moment: np.ndarray, precision: str, damping: float = DAMPING, sort: bool = True) -> Feedback:
    """`moment` is the second moment H [columns, columns] of a matrix's inputs. Padding columns get no feedback."""
    size, mean = len(moment), float(np.diagonal(moment).mean(dtype=np.float64))
    columns = round_up(size, FORMATS[precision].tile_columns)
    order, lower = np.arange(columns), np.eye(columns, dtype=np.float32)
    if 0 < mean < np.inf:  # otherwise H is useless, and this is round-to-nearest
        if sort:
            order = _smallest_first(np.pad(np.diagonal(moment), (0, columns - size)), precision)
        real = np.flatnonzero(order < size)  # the places that hold no padding
        stored = order[real]
        for place, column in zip(real, stored, strict=True):
            lower[place, real] = moment[column, stored] / np.float32(mean)
        lower[real, real] += damping
        _cholesky(lower)
    diagonal = np.diagonal(lower).copy()
    lower /= diagonal
    return Feedback(precision, order, lower, diagonal * diagonal)


def round_with_feedback(matrix: np.ndarray, factored: Feedback) -> Rounded:
    """Quantize a float32 matrix [rows, columns]."""
    precision, order, feedback, importance = factored
    form, kind = FORMATS[precision], BLOCK_TYPES.get(precision)
    search, n = SEARCHES[form.bits], _group_size(precision)
    weights = transposed(matrix, form.tile_columns)[order]  # [columns, rows], as are `errors` and `values`
    columns, rows = weights.shape
    errors, values = np.empty_like(weights), np.empty(weights.shape, np.int8)
    scales, units = np.empty((columns // n, rows), np.float32), np.ones((-(-columns // BLOCK), rows), np.float32)

    for first in reversed(range(0, columns, BLOCK)):
        end = min(first + BLOCK, columns)
        compensation = feedback[end:, first:end].T @ errors[end:]  # [256, rows]
        unit = units[first // BLOCK][None]
        if kind:
            unit[:] = units_for(weights[first:end] + compensation, search)
        for start in reversed(range(first, end, n)):
            stop, scale = start + n, scales[start // n][None]
            group = slice(start, stop)
            own = compensation[start - first : stop - first] + feedback[stop:end, group].T @ errors[stop:end]
            within = importance[group], own[None], feedback[group, group].copy()
            round_groups(weights[None, group], unit, search, *within, values[None, group], scale)
            errors[group] = weights[group] - values[group] * (scale * unit)

    values, scales = values[np.argsort(order)], scales[np.argsort(order[::n])]  # back in the stored order
    units = units[np.argsort(order[::BLOCK])]
    tiles = block_tiles(kind, values, scales, units) if kind else INT4.repack([Codes(values.T, scales.T)]).tiles  # type: ignore[misc]
    return Rounded(tiles, matrix.size, float(np.vdot(errors, errors)), float(np.vdot(weights, weights)))


def _group_size(precision: str) -> int:
    """How many columns share a scale."""
    return BLOCK_TYPES[precision].sub_block if precision in BLOCK_TYPES else GROUP


def _smallest_first(squares: np.ndarray, precision: str) -> np.ndarray:
    """Sort columns by their inputs' squares [columns]: within each group, then a tile's groups, and then the tiles."""
    shape = -1, FORMATS[precision].tile_columns // (n := _group_size(precision)), n
    by_column = squares.reshape(shape)  # [tiles, groups, n]
    by_group = np.broadcast_to(by_column.sum(axis=2, keepdims=True), by_column.shape)
    by_tile = np.broadcast_to(by_column.sum(axis=(1, 2), keepdims=True), by_column.shape)
    tile, group, _ = np.indices(by_column.shape)  # these keep each one's columns together, if sums are equal
    return np.lexsort([key.ravel() for key in (by_column, group, by_group, tile, by_tile)])


def _cholesky(a: np.ndarray) -> None:
    """In place, for the lower triangle. numpy's works in float64 on two copies, and takes twice as long or more."""
    for first in range(0, len(a), BLOCK):
        band, below = slice(first, first + BLOCK), slice(first + BLOCK, None)
        a[first:, band] -= a[first:, :first] @ a[band, :first].T
        a[band, band] = corner = np.linalg.cholesky(a[band, band])
        a[below, band] = a[below, band] @ np.linalg.inv(corner).T
