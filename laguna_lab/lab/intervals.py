"""95% confidence intervals: of repeated runs, and of figures from one long run."""

import math

import numpy as np

BLOCKS = 10  # per run. Neighbouring tokens are correlated, so blocks of tokens serve as the samples


def confidence_interval(samples: np.ndarray) -> tuple[float, float, float]:
    """The mean, and its 95% interval by Student's t."""
    freedom, mean = len(samples) - 1, float(samples.mean())
    # With t = sqrt(freedom) * tan(angle), the density of t becomes cos(angle) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    t = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges))
    margin = t * float(samples.std(ddof=1)) / math.sqrt(len(samples))
    return mean, mean - margin, mean + margin


def block_sums(values: np.ndarray) -> np.ndarray:
    """The sums of up to BLOCKS stretches of equal length."""
    return np.array([part.sum() for part in np.array_split(values, min(BLOCKS, len(values)))], np.float64)


def ratio_interval(
    above: np.ndarray, below: np.ndarray, least: float = -math.inf, most: float = math.inf
) -> list[float] | None:
    """The jackknife interval of sum(above) / sum(below). Both are [blocks]; one block is left out at a time.

    The interval is clipped to the ratio's possible range, `least` to `most`, but always contains the ratio.
    """
    if len(above) < 2 or (below.sum() - below <= 0).any():
        return None
    mean, low, _ = confidence_interval((above.sum() - above) / (below.sum() - below))
    ratio, margin = float(above.sum() / below.sum()), (len(above) - 1) * (mean - low)
    return [max(ratio - margin, min(least, ratio)), min(ratio + margin, max(most, ratio))]


def mean_interval(values: np.ndarray, least: float = -math.inf) -> list[float] | None:
    return ratio_interval(block_sums(values), block_sums(np.ones(len(values))), least)
