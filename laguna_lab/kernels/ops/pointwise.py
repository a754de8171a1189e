"""The small kernels between the matrix products: norms, rope, sums and products."""

import math

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.steps import share, step, tasks_for
from laguna_lab.kernels.simd.vectors import full, load_upto, store_upto, sum_lanes


def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    """x / sqrt(mean(x**2) + eps) * weight, for x [T, D]."""
    if len(weight) != x.shape[1]:
        raise ValueError("The weights do not fit the rows.")
    _rms_norm(tasks_for(len(x), x.size), x, weight, eps, out := empty(x.shape))
    return out


@step
def _rms_norm(task: int, tasks: int, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    for t in share(len(x), task, tasks):
        _norm(x, t, 0, weight, eps, out)


@inline
def _norm(x: np.ndarray, t: int, first: int, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    width = len(weight)
    scale = _inverse_rms(x, t, first, width, eps)
    for c in range(0, width, LANES):
        left = width - c
        store_upto(out, (t, first + c), load_upto(x, (t, first + c), left) * scale * load_upto(weight, c, left), left)


@inline
def _inverse_rms(x: np.ndarray, t: int, first: int, width: int, eps: float) -> float:
    squares = full(0)
    for c in range(0, width, LANES):
        v = load_upto(x, (t, first + c), width - c)
        squares += v * v
    mean = sum_lanes(squares) / width
    return 1 / math.sqrt(mean + eps) if mean < math.inf else math.nan  # an overflow must not pass for zeros


def norm_heads(qkv: np.ndarray, kv_heads: int, q_weight: np.ndarray, k_weight: np.ndarray, eps: float) -> None:
    """rms_norm, in place, of the queries and the keys in qkv [T, heads + 2 * kv_heads, head_dim].

    A weight is as wide as one head, to norm each alone, or as all of them, to norm them together.
    """
    tokens, all_heads, head_dim = qkv.shape
    keys, values = (all_heads - 2 * kv_heads) * head_dim, (all_heads - kv_heads) * head_dim  # where they begin
    _norm_heads(tasks_for(tokens, qkv.size), qkv.reshape(tokens, -1), keys, values, q_weight, k_weight, eps)


def norm_leading(x: np.ndarray, weight: np.ndarray, eps: float) -> None:
    """rms_norm, in place, of the first len(weight) columns of x [T, columns]."""
    if len(weight) > x.shape[1]:
        raise ValueError("The weights do not fit the rows.")
    _norm_heads(tasks_for(len(x), x.size), x, len(weight), len(weight), weight, weight, eps)


@step
def _norm_heads(
    task: int, tasks: int, x: np.ndarray, keys: int, values: int, q_weight: np.ndarray, k_weight: np.ndarray, eps: float
) -> None:
    for t in share(len(x), task, tasks):
        _norm_span(x, t, 0, keys, q_weight, eps)
        _norm_span(x, t, keys, values, k_weight, eps)


@inline
def _norm_span(x: np.ndarray, t: int, begin: int, end: int, weight: np.ndarray, eps: float) -> None:
    for first in range(begin, end - len(weight) + 1, max(len(weight), 1)):
        _norm(x, t, first, weight, eps, x)


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> np.ndarray:
    """rms_norm of x [T, D] less its mean, plus a bias."""
    if not len(weight) == len(bias) == x.shape[1]:
        raise ValueError("The weights do not fit the rows.")
    _layer_norm(tasks_for(len(x), 16 * x.size), x, weight, bias, eps, out := empty(x.shape))
    return out


@step
def _layer_norm(
    task: int, tasks: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray
) -> None:
    for t in share(len(x), task, tasks):
        mean = 0.0
        for c in range(len(bias)):
            mean += x[t, c] / len(bias)
        for c in range(len(bias)):
            out[t, c] = x[t, c] - mean
        _norm(out, t, 0, weight, eps, out)
        for c in range(len(bias)):
            out[t, c] += bias[c]


def rotate_heads(heads: np.ndarray, count: int, cos: np.ndarray, sin: np.ndarray) -> None:
    """Rope, in place, on the first `count` heads. cos, sin: [T, P]. Dimension i pairs with P + i; the rest stay."""
    _rotate_heads(tasks_for(len(heads), heads.size), heads, count, cos, sin)


@step
def _rotate_heads(task: int, tasks: int, heads: np.ndarray, count: int, cos: np.ndarray, sin: np.ndarray) -> None:
    pairs = cos.shape[1]
    for t in share(len(heads), task, tasks):
        for h in range(count):
            for i in range(0, pairs, LANES):
                left = pairs - i
                c, s = load_upto(cos, (t, i), left), load_upto(sin, (t, i), left)
                a, b = load_upto(heads, (t, h, i), left), load_upto(heads, (t, h, pairs + i), left)
                store_upto(heads, (t, h, i), a * c - b * s, left)
                store_upto(heads, (t, h, pairs + i), b * c + a * s, left)


def rotate_pairs(heads: np.ndarray, first: int, cos: np.ndarray, sin: np.ndarray) -> None:
    """Rope, in place, on heads [T, H, d], in the form where dimension first + 2i pairs with its neighbour."""
    if first + 2 * cos.shape[1] > heads.shape[2] or len(cos) != len(heads):
        raise ValueError("The rope does not fit the heads.")
    _rotate_pairs(tasks_for(len(heads), heads.size), heads, first, cos, sin)


@step
def _rotate_pairs(task: int, tasks: int, heads: np.ndarray, first: int, cos: np.ndarray, sin: np.ndarray) -> None:
    for t in share(len(heads), task, tasks):
        for h in range(heads.shape[1]):
            for i in range(cos.shape[1]):
                a, b = heads[t, h, first + 2 * i], heads[t, h, first + 2 * i + 1]
                heads[t, h, first + 2 * i] = a * cos[t, i] - b * sin[t, i]
                heads[t, h, first + 2 * i + 1] = b * cos[t, i] + a * sin[t, i]


def columns(x: np.ndarray, first: int, count: int) -> np.ndarray:
    """A copy of x[:, first : first + count]."""
    if first + count > x.shape[1]:
        raise ValueError("These columns lie outside the rows.")
    _copy_columns(tasks_for(len(x), len(x) * count), x, first, count, out := empty((len(x), count)), 0)
    return out


def side_by_side(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """np.hstack([x, y]), for two arrays [T, D]."""
    if x.shape != y.shape:
        raise ValueError(f"Cannot join {x.shape} and {y.shape}.")
    out, width = empty((len(x), 2 * x.shape[1])), x.shape[1]
    for half, to in (x, 0), (y, width):
        _copy_columns(tasks_for(len(x), x.size), half, 0, width, out, to)
    return out


@step
def _copy_columns(task: int, tasks: int, x: np.ndarray, first: int, count: int, out: np.ndarray, to: int) -> None:
    for t in share(len(x), task, tasks):
        for c in range(0, count, LANES):
            store_upto(out, (t, to + c), load_upto(x, (t, first + c), count - c), count - c)


def add(x: np.ndarray, y: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """x + scale * y, for x [T, D]. y has as many rows, or one for all."""
    if y.shape != x.shape and y.shape != (1, x.shape[1]):
        raise ValueError(f"Cannot add {y.shape} to {x.shape}.")
    _add(tasks_for(len(x), x.size), x, y, float(scale), out := empty(x.shape))
    return out


@step
def _add(task: int, tasks: int, x: np.ndarray, y: np.ndarray, scale: float, out: np.ndarray) -> None:
    for t in share(len(x), task, tasks):
        for c in range(0, x.shape[1], LANES):
            left = x.shape[1] - c
            store_upto(
                out, (t, c), load_upto(x, (t, c), left) + load_upto(y, (min(t, len(y) - 1), c), left) * scale, left
            )


def divide(x: np.ndarray, divisor: float) -> None:
    """x [T, D] /= divisor."""
    _divide(tasks_for(len(x), x.size), x, float(divisor))


@step
def _divide(task: int, tasks: int, x: np.ndarray, divisor: float) -> None:
    for t in share(len(x), task, tasks):
        for c in range(0, x.shape[1], LANES):
            store_upto(x, (t, c), load_upto(x, (t, c), x.shape[1] - c) / divisor, x.shape[1] - c)


def times(x: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """x [T, H, d] * factors [T or 1, H, d or 1]."""
    if len(factors) not in (1, len(x)) or factors.shape[1:] not in (x.shape[1:], (x.shape[1], 1)):
        raise ValueError(f"Cannot multiply {x.shape} by {factors.shape}.")
    _times(tasks_for(len(x), x.size), x, factors, out := empty(x.shape))
    return out


@step
def _times(task: int, tasks: int, x: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    for t in share(len(x), task, tasks):
        row = min(t, len(factors) - 1)
        for h in range(x.shape[1]):
            for c in range(0, x.shape[2], LANES):
                left = x.shape[2] - c
                factor = full(factors[row, h, 0]) if factors.shape[2] == 1 else load_upto(factors, (row, h, c), left)
                store_upto(out, (t, h, c), load_upto(x, (t, h, c), left) * factor, left)
