"""How the benchmarks compare two things: in alternating rounds, as a ratio with its interval."""

import numpy as np
from numpy.typing import ArrayLike

from laguna_lab.lab.intervals import confidence_interval


def order(turn: int) -> tuple[int, int]:
    """Which of two sides goes first. It alternates, so that a machine whose speed drifts favours neither."""
    return (1, 0) if turn % 2 else (0, 1)


def ratio(above: ArrayLike, below: ArrayLike) -> str:
    """The geometric mean of each round's `above / below`, with its 95% interval."""
    return "{:.3f} ({:.3f}-{:.3f})".format(*np.exp(confidence_interval(np.log(np.divide(above, below)))))
