"""The small kernels between the matrix products: norms, rope, and activation functions."""

import math

import numpy as np
from numba import prange

from .isa import LANES
from .jit import FEW_ROWS, inline, kernel
from .vectors import exp, full, load_upto, store_upto, sum_lanes


@inline
def _inverse_rms(x: np.ndarray, t: int, first: int, width: int, eps: float) -> float:
    squares = full(0)
    for c in range(0, width, LANES):
        v = load_upto(x, (t, first + c), width - c)
        squares += v * v
    mean = sum_lanes(squares) / width
    return 1 / math.sqrt(mean + eps) if mean < math.inf else math.nan  # an overflow must not pass for zeros


@inline
def _norm(x: np.ndarray, t: int, first: int, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    width = len(weight)
    scale = _inverse_rms(x, t, first, width, eps)
    for c in range(0, width, LANES):
        left = width - c
        store_upto(out, (t, first + c), load_upto(x, (t, first + c), left) * scale * load_upto(weight, c, left), left)


@kernel("f4[:, ::1], f4[::1], f8")
def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    """x / sqrt(mean(x**2) + eps) * weight, for x [T, D]."""
    if len(weight) != x.shape[1]:
        raise ValueError("The weights do not fit the rows.")
    out = np.empty(x.shape, np.float32)
    for t in range(len(x)):
        _norm(x, t, 0, weight, eps, out)
    return out


@kernel("f4[:, :, ::1], i8, f4[::1], f4[::1], f8", parallel=True)
def norm_heads(qkv: np.ndarray, kv_heads: int, q_weight: np.ndarray, k_weight: np.ndarray, eps: float) -> None:
    """rms_norm, in place, of the queries and the keys in qkv [T, heads + 2 * kv_heads, head_dim].

    A weight is as wide as one head, to norm each alone, or as all of them, to norm them together.
    """
    tokens, all_heads, head_dim = qkv.shape
    x = qkv.reshape((tokens, all_heads * head_dim))
    keys, values = (all_heads - 2 * kv_heads) * head_dim, (all_heads - kv_heads) * head_dim  # where they begin
    if tokens < FEW_ROWS:
        for t in range(tokens):
            _norm_span(x, t, 0, keys, q_weight, eps)
            _norm_span(x, t, keys, values, k_weight, eps)
    else:
        for t in prange(tokens):
            _norm_span(x, np.int64(t), 0, keys, q_weight, eps)
            _norm_span(x, np.int64(t), keys, values, k_weight, eps)


@inline
def _norm_span(x: np.ndarray, t: int, begin: int, end: int, weight: np.ndarray, eps: float) -> None:
    for first in range(begin, end - len(weight) + 1, max(len(weight), 1)):
        _norm(x, t, first, weight, eps, x)


@kernel("f4[:, :, ::1], i8, f4[:, ::1], f4[:, ::1]", parallel=True)
def rotate_heads(heads: np.ndarray, count: int, cos: np.ndarray, sin: np.ndarray) -> None:
    """Rope, in place, on the first `count` heads. cos, sin: [T, P]. Dimension i pairs with P + i; the rest stay."""
    if len(heads) < FEW_ROWS:
        for t in range(len(heads)):
            _rotate_token(heads, t, count, cos, sin)
    else:
        for t in prange(len(heads)):
            _rotate_token(heads, np.int64(t), count, cos, sin)


@inline
def _rotate_token(heads: np.ndarray, t: int, count: int, cos: np.ndarray, sin: np.ndarray) -> None:
    pairs = cos.shape[1]
    for h in range(count):
        for i in range(0, pairs, LANES):
            left = pairs - i
            c, s = load_upto(cos, (t, i), left), load_upto(sin, (t, i), left)
            a, b = load_upto(heads, (t, h, i), left), load_upto(heads, (t, h, pairs + i), left)
            store_upto(heads, (t, h, i), a * c - b * s, left)
            store_upto(heads, (t, h, pairs + i), b * c + a * s, left)


@kernel("f4[:, ::1]", parallel=True)
def swiglu(gate_up: np.ndarray) -> np.ndarray:
    """silu(gate) * up, where gate_up [T, 2F] holds the two side by side."""
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
    if len(out) < FEW_ROWS:
        for t in range(len(out)):
            swiglu_row(gate_up, t, out)
    else:
        for t in prange(len(out)):
            swiglu_row(gate_up, np.int64(t), out)
    return out


@inline
def swiglu_row(gate_up: np.ndarray, t: int, out: np.ndarray) -> None:
    width = out.shape[1]
    for c in range(0, width, LANES):
        left = width - c
        gate, up = load_upto(gate_up, (t, c), left), load_upto(gate_up, (t, width + c), left)
        store_upto(out, (t, c), gate / (exp(gate * -1) + 1) * up, left)


@kernel("f4[:, ::1]")
def softplus(x: np.ndarray) -> np.ndarray:
    """log(1 + e**x), in a form where e**x cannot overflow."""
    out = np.empty(x.shape, np.float32)
    for t in range(x.shape[0]):
        for c in range(x.shape[1]):
            out[t, c] = max(x[t, c], np.float32(0)) + math.log1p(math.exp(-abs(x[t, c])))
    return out
