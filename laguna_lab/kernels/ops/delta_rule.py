"""The gated delta rule: each head's memory is a matrix S that maps keys to values, and each token corrects it.

    S *= decay;  S += outer(k, strength * (v - k @ S));  output = q @ S

Tokens pass one after another, in a prefill too, so no bit depends on where a prompt is cut. Each block of sixteen of a
matrix's columns is a task's own, and stays in the CPU's first cache while all the tokens pass.

A step cannot be undone, so S is kept some tokens behind. Their inputs wait in a ring, and pass again in the next call.

A layer's state for one sequence is four arrays:

    memory      S: [value heads, value_dim / 16, key_dim rounded up to 16, 16]
    qkv_ring    [slots, channels]: the inputs of position p lie in slot p % slots
    rates_ring  [slots, 2 * value heads]
    marks       int64 [2]: the position at which S stands, and the position at which this pass is to leave it

In the arrays between the steps, each span has MARGIN rows for the tokens that wait, and then the rows of its new ones.
"""

import math

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.spans import SpanRows, Spans, span_step
from laguna_lab.kernels.runtime.steps import share, tasks_for
from laguna_lab.kernels.simd.vectors import (
    Vector,
    element,
    full,
    load,
    load_upto,
    multiply_add,
    sigmoid,
    store,
    store_upto,
    sum_lanes,
)

MARGIN = 32  # the most tokens that S is behind
STANDS, TARGET = range(2)  # the marks


def convolve(x: np.ndarray, spans: Spans, taps: np.ndarray, first: int, heads: int, dim: int, unit: bool) -> np.ndarray:
    """silu of a causal convolution, for the heads whose channels begin at `first`: -> [heads, rows, padded dim].

    x is [T, channels], and taps [taps, channels]. With `unit`, each head is scaled to a length of one.
    """
    if not x.shape[1] == taps.shape[1] >= first + heads * dim:
        raise ValueError("The inputs and the taps do not fit the heads.")
    out = empty((heads, _rows(spans), round_up(dim, LANES)))
    _convolve(tasks_for(heads, 4 * len(x) * heads * dim), spans, x, taps, first, dim, int(unit), out)
    return out


def _rows(spans: Spans) -> int:
    return spans.end - spans.first + MARGIN * len(spans.table)


@inline
def _row(span: SpanRows, position: int) -> int:
    return MARGIN * (span.number + 1) + span.first + position - span.start


@inline
def _positions(span: SpanRows, marks: np.ndarray) -> range:
    """The positions that pass S: those that have waited, and the new ones."""
    if not 0 <= span.start - marks[STANDS] <= MARGIN or marks[STANDS] < 0:
        raise ValueError("These tokens do not continue the delta net's memory.")
    return range(marks[STANDS], span.start + span.end - span.first)


@span_step
def _convolve(
    task: int,
    tasks: int,
    span: SpanRows,
    state: tuple,
    x: np.ndarray,
    taps: np.ndarray,
    first: int,
    dim: int,
    unit: int,
    out: np.ndarray,
) -> None:
    _, ring, _, marks = state
    if ring.shape[1] != x.shape[1] or len(ring) < MARGIN + len(taps) - 1:
        raise ValueError("The inputs do not fit their ring.")
    for position in _positions(span, marks):
        row, earliest = _row(span, position), position + 1 - len(taps)
        for head in share(len(out), task, tasks):
            for c in range(0, dim, LANES):
                store(out, (head, row, c), full(0))
            for p in range(max(earliest, 0), position + 1):
                inputs = x[span.first + p - span.start] if p >= span.start else ring[p % len(ring)]
                for c in range(0, dim, LANES):
                    at, left = first + head * dim + c, dim - c
                    term = load_upto(inputs, at, left) * load_upto(taps, (p - earliest, at), left)
                    store(out, (head, row, c), load(out, (head, row, c)) + term)
            _silu(out[head, row], unit)


@inline
def _silu(head: np.ndarray, unit: int) -> None:
    squares = full(0)
    for c in range(0, len(head), LANES):
        value = load(head, c) * sigmoid(load(head, c))
        store(head, c, value)
        squares += value * value
    if unit:
        scale = 1 / math.sqrt(sum_lanes(squares) + 1e-6)
        for c in range(0, len(head), LANES):
            store(head, c, load(head, c) * scale)


def gates(rates: np.ndarray, spans: Spans, log_decay: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Logits [T, 2V] -> [V, rows, 2]: the share of its memory that a head keeps, and how strongly it writes."""
    if not rates.shape[1] == 2 * len(bias) == 2 * len(log_decay):
        raise ValueError("The rates do not fit the heads.")
    out = empty((len(bias), _rows(spans), 2))
    _gates(tasks_for(len(bias), 32 * rates.size), spans, rates, log_decay, bias, out)
    return out


@span_step
def _gates(
    task: int,
    tasks: int,
    span: SpanRows,
    state: tuple,
    rates: np.ndarray,
    log_decay: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    _, _, ring, marks = state
    if ring.shape[1] != rates.shape[1]:
        raise ValueError("The rates do not fit their ring.")
    for p in _positions(span, marks):
        row, logits = _row(span, p), rates[span.first + p - span.start] if p >= span.start else ring[p % len(ring)]
        for head in share(len(out), task, tasks):
            forget = np.float64(logits[head] + bias[head])
            exponent = log_decay[head] * (max(forget, 0) + math.log1p(math.exp(-abs(forget))))
            out[head, row, 0] = 0 if exponent < -40 else math.exp(exponent)  # denormals are slow
            out[head, row, 1] = 1 / (1 + math.exp(-np.float64(logits[len(out) + head])))


def remember(qkv: np.ndarray, rates: np.ndarray, spans: Spans) -> None:
    """The last step: put the new inputs, which `convolve` and `gates` have checked, into their rings, and mark S."""
    _remember(1, spans, qkv, rates)


@span_step
def _remember(task: int, tasks: int, span: SpanRows, state: tuple, qkv: np.ndarray, rates: np.ndarray) -> None:
    _, qkv_ring, rates_ring, marks = state
    for x, ring in (qkv, qkv_ring), (rates, rates_ring):
        for t in range(max(span.end - len(ring), span.first), span.end):
            slot = (span.start + t - span.first) % len(ring)
            for c in range(0, x.shape[1], LANES):
                store_upto(ring, (slot, c), load_upto(x, (t, c), x.shape[1] - c), x.shape[1] - c)
    marks[STANDS] = min(marks[TARGET], span.start + span.end - span.first)


def memory_shape(heads: int, key_dim: int, value_dim: int) -> tuple[int, int, int, int]:
    return heads, -(-value_dim // LANES), round_up(key_dim, LANES), LANES


def delta_rule(
    qk: np.ndarray,  # [2K, rows, padded key_dim]: the queries' heads, then the keys'
    v: np.ndarray,  # [V, rows, padded value_dim]
    gate: np.ndarray,  # [V, rows, 2]
    spans: Spans,
    value_dim: int,
    scale: float,  # multiplies the queries
    tiled: bool,
) -> np.ndarray:
    """Pass the waiting tokens and the new ones through S. Returns the new ones' outputs [T, V, value_dim]."""
    heads, rows, width = v.shape
    fits = rows == qk.shape[1] == _rows(spans) and width == round_up(value_dim, LANES)
    if not fits or gate.shape != (heads, rows, 2) or 2 * heads % len(qk):
        raise ValueError("The heads do not fit one another.")
    out = empty((spans.end - spans.first, heads, value_dim))
    tasks = tasks_for(heads * width // LANES, len(out) * heads * width * qk.shape[2] // 4)
    _delta_rule(tasks, spans, qk, v, gate, scale, int(tiled), out)
    return out


@span_step
def _delta_rule(
    task: int,
    tasks: int,
    span: SpanRows,
    state: tuple,
    qk: np.ndarray,
    v: np.ndarray,
    gate: np.ndarray,
    scale: float,
    tiled: int,
    out: np.ndarray,
) -> None:
    memory, _, _, marks = state
    (heads, blocks, key_dim, _), key_heads = memory.shape, len(qk) // 2
    if heads != len(v) or blocks * LANES != v.shape[2] or key_dim != qk.shape[2]:
        raise ValueError("The heads do not fit the delta net's memory.")
    ahead = np.empty((key_dim, LANES), np.float32)  # a block of S, beyond the position at which it is left
    for piece in share(heads * blocks, task, tasks):
        head, column = piece // blocks, piece % blocks * LANES
        key_head = head % key_heads if tiled else head * key_heads // heads
        kept = source = memory[head, piece % blocks]
        for i in range(key_dim if marks[STANDS] == 0 else 0):  # before the first token, S is zero
            store(kept, (i, 0), full(0))
        for position in _positions(span, marks):
            row, target = _row(span, position), kept if position < marks[TARGET] else ahead
            q, k, value = qk[key_head, row], qk[key_heads + key_head, row], load(v, (head, row, column))
            output = _correct(source, target, q, k, value, gate[head, row, 0], gate[head, row, 1])
            source = target
            if position >= span.start:
                t = span.first + position - span.start
                store_upto(out, (t, head, column), output * scale, out.shape[2] - column)


@inline
def _correct(
    old: np.ndarray, new: np.ndarray, q: np.ndarray, k: np.ndarray, value: Vector, decay: float, strength: float
) -> Vector:
    """One token's step, on sixteen columns of S [key_dim, 16]. Each sum has four accumulators, to hide latency."""
    a = b = c = d = full(0)
    for i in range(0, len(old), 4):
        a = multiply_add(load(old, (i, 0)), element(k, i), a)
        b = multiply_add(load(old, (i + 1, 0)), element(k, i + 1), b)
        c = multiply_add(load(old, (i + 2, 0)), element(k, i + 2), c)
        d = multiply_add(load(old, (i + 3, 0)), element(k, i + 3), d)
    delta = (value - (a + b + (c + d)) * decay) * strength
    a = b = c = d = full(0)
    for i in range(0, len(old), 4):
        a = multiply_add(_write(old, new, i, k, delta, decay), element(q, i), a)
        b = multiply_add(_write(old, new, i + 1, k, delta, decay), element(q, i + 1), b)
        c = multiply_add(_write(old, new, i + 2, k, delta, decay), element(q, i + 2), c)
        d = multiply_add(_write(old, new, i + 3, k, delta, decay), element(q, i + 3), d)
    return a + b + (c + d)


@inline
def _write(old: np.ndarray, new: np.ndarray, i: int, k: np.ndarray, delta: Vector, decay: float) -> Vector:
    row = multiply_add(delta, element(k, i), load(old, (i, 0)) * decay)
    store(new, (i, 0), row)
    return row
