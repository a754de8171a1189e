"""Round a group of weights under each of several scales, and keep the scale that loses least.

Weights come transposed, as [columns, rows], so that a vector is one column of sixteen rows.
"""

from typing import NamedTuple

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline, kernel
from laguna_lab.kernels.simd.vectors import Vector, element, full, load, round_to_half, store, where_negative
from .rounding import inverse_of, nearest_code


class Search(NamedTuple):
    """The codes and scales that a format allows, and which scales to try."""

    half: int  # values run from -half to half - 1
    most: int  # a scale is a whole number of units, up to so many; or with 0, any float16
    peaks: np.ndarray  # float32: each try sends the group's weight of largest magnitude to one of these values


def _search(half: int, most: int, low: float, high: float, tries: int) -> Search:
    return Search(half, most, np.linspace(-low, -high, tries, dtype=np.float32))


SEARCHES = {
    3: _search(4, 31, 3.1, 4.9, 12),
    4: _search(8, 0, 6.6, 9.4, 15),
    6: _search(32, 127, 28, 32.4, 12),
}  # by bits


def units_for(weights: np.ndarray, search: Search) -> np.ndarray:
    """float16 [..., rows] for blocks [..., columns, rows]. It is rounded up, so that the peak stays in reach."""
    exact = np.abs(weights).max(axis=-2) / np.float32((search.half - 0.5) * search.most)
    units = exact.astype(np.float16)
    return np.where(units < exact, np.nextafter(units, np.float16(np.inf)), units)


@kernel()  # compiled on first use
def round_groups(
    weights: np.ndarray,  # float32 [groups, n, rows], with rows a multiple of 16
    units: np.ndarray,  # float32 [groups, rows]
    search: Search,
    importance: np.ndarray,  # float32 [n]: what a column's squared error counts for
    owed: np.ndarray,  # like `weights`: what to add to each, for errors elsewhere. Empty for plain rounding
    feedback: np.ndarray,  # float32 [n, n]: column k also adds feedback[j, k] times the error of each column j > k
    values: np.ndarray,  # out: int8, like `weights`
    scales: np.ndarray,  # out: float32 [groups, rows], in units
) -> None:
    """Columns are rounded from the last to the first. The tries are the inner loop, as they do not wait for another."""
    (groups, n, rows), tries, feeds = weights.shape, len(search.peaks), len(owed) > 0
    each_try, each_weight = np.empty((4, tries, LANES), np.float32), np.empty((2, tries, n, LANES), np.float32)
    multiples, steps, inverses, losses = each_try[0], each_try[1], each_try[2], each_try[3]
    errors, chosen = each_weight[0], each_weight[1]
    for group in range(groups):
        for row in range(0, rows, LANES):
            peak, unit = full(0), load(units, (group, row))
            for k in range(n):
                w = load(weights, (group, k, row)) + (load(owed, (group, k, row)) if feeds else full(0))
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
                    target = w + load(owed, (group, k, row)) if feeds else w
                    for j in range(k + 1, n if feeds else 0):
                        target += load(errors, (t, j, 0)) * element(feedback, (j, k))
                    value = nearest_code(target * load(inverses, (t, 0)), -search.half, search.half - 1)
                    rounded = value * load(steps, (t, 0))
                    store(chosen, (t, k, 0), value)
                    store(errors, (t, k, 0), w - rounded)
                    store(
                        losses, (t, 0), load(losses, (t, 0)) + (target - rounded) * (target - rounded) * importance[k]
                    )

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
