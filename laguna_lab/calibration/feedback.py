"""Quantization with error feedback, as in GPTQ: the columns not yet rounded compensate for each column's error.

The loss is the squared error of the matrix's outputs over the calibration tokens, trace(E H E.T), where E is the error
of the weights and H the second moment of the inputs. With H = L L.T, that is the sum of the squares of E L. Column k
of E L holds only the errors of columns k and later. So columns are rounded from the last to the first, each towards the
value that would make its term zero. H is never inverted.
"""

import numpy as np

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.integer import INT4
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.kernels.formats.scale_search import SEARCHES, block_tiles, round_groups, transposed, units_for
from laguna_lab.kernels.formats.table import FORMATS
from laguna_lab.kernels.formats.weight_format import GROUP, Rounded

BLOCK = 256  # columns that receive the later columns' errors in one large product
DAMPING = 0.05  # this fraction of H's mean diagonal is added to it, for directions the text never excites


def round_with_feedback(matrix: np.ndarray, moment: np.ndarray, precision: str) -> Rounded:
    """Quantize a float32 matrix [rows, columns], given the second moment H [columns, columns] of its inputs."""
    form, kind = FORMATS[precision], BLOCK_TYPES.get(precision)
    search, n = SEARCHES[form.bits], kind.sub_block if kind else GROUP
    weights = transposed(matrix, form.tile_columns)  # [columns, rows], as are `errors` and `values`
    columns, rows = weights.shape
    feedback, importance = _factor(moment, columns)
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

    tiles = block_tiles(kind, values, scales, units) if kind else INT4.repack([Codes(values.T, scales.T)]).tiles  # type: ignore[misc]
    return Rounded(tiles, matrix.size, float(np.vdot(errors, errors)), float(np.vdot(weights, weights)))


def _factor(moment: np.ndarray, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """L with each column divided by its diagonal entry, and the squared diagonal. Padding columns get no feedback."""
    size, mean = len(moment), float(np.diagonal(moment).mean(dtype=np.float64))
    lower = np.eye(columns, dtype=np.float32)
    if 0 < mean < np.inf:  # otherwise H is useless, and this is round-to-nearest
        damped = np.divide(moment, np.float32(mean), out=lower[:size, :size])
        damped[np.diag_indices(size)] += DAMPING
        _cholesky(lower)
    diagonal = np.diagonal(lower).copy()
    lower /= diagonal
    return lower, diagonal * diagonal


def _cholesky(a: np.ndarray) -> None:
    """In place, for the lower triangle. numpy's works in float64 on two copies, and takes twice as long or more."""
    for first in range(0, len(a), BLOCK):
        band, below = slice(first, first + BLOCK), slice(first + BLOCK, None)
        a[first:, band] -= a[first:, :first] @ a[band, :first].T
        a[band, band] = corner = np.linalg.cholesky(a[band, band])
        a[below, band] = a[below, band] @ np.linalg.inv(corner).T
