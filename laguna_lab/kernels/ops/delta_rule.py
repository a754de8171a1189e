"""The gated delta rule: each head's memory is a matrix S that maps keys to values, and each token corrects it.

    S *= decay;  S += outer(k, strength * (v - k @ S));  output = q @ S

Tokens pass one after another, in a prefill too, so no bit depends on where a prompt is cut. Each block of sixteen of a
matrix's columns is a task's own, and stays in the CPU's first cache while all the tokens pass.

A step cannot be undone, so S is kept some tokens behind. Their inputs wait in a ring, and pass again in the next call.

    marks   int64 [3]: the position at which S stands, that of the first new token, and that at which S is to be left
    ring    [slots, columns]: the inputs of position p lie in slot p % slots
    memory  [value heads, value_dim / 16, key_dim rounded up to 16, 16]

The arrays between the steps have MARGIN rows for the tokens that wait, and then those of the new ones.
"""

import math

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.graph import empty
from laguna_lab.kernels.runtime.steps import share, step, tasks_for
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


def convolve(
    x: np.ndarray, ring: np.ndarray, taps: np.ndarray, marks: np.ndarray, first: int, heads: int, dim: int, unit: bool
) -> np.ndarray:
    """silu of a causal convolution, for the heads whose channels begin at `first`: -> [heads, MARGIN + T, padded dim].

    x is [T, channels], and taps [taps, channels]. With `unit`, each head is scaled to a length of one.
    """
    if not x.shape[1] == ring.shape[1] == taps.shape[1] >= first + heads * dim or len(ring) < MARGIN + len(taps) - 1:
        raise ValueError("The inputs, the ring and the taps do not fit one another.")
    out = empty((heads, MARGIN + len(x), round_up(dim, LANES)))
    _convolve(tasks_for(heads, 4 * len(x) * heads * dim), x, ring, taps, marks, first, dim, int(unit), out)
    return out


@step("f4[:, ::1], f4[:, ::1], f4[:, ::1], i8[::1], i8, i8, i8, f4[:, :, ::1]")
def _convolve(
    task: int,
    tasks: int,
    x: np.ndarray,
    ring: np.ndarray,
    taps: np.ndarray,
    marks: np.ndarray,
    first: int,
    dim: int,
    unit: int,
    out: np.ndarray,
) -> None:
    start = marks[1]
    for position in range(_oldest(marks), start + len(x)):
        row, earliest = MARGIN + position - start, position + 1 - len(taps)
        for head in share(len(out), task, tasks):
            for c in range(0, dim, LANES):
                store(out, (head, row, c), full(0))
            for p in range(max(earliest, 0), position + 1):
                inputs = x[p - start] if p >= start else ring[p % len(ring)]
                for c in range(0, dim, LANES):
                    at, left = first + head * dim + c, dim - c
                    term = load_upto(inputs, at, left) * load_upto(taps, (p - earliest, at), left)
                    store(out, (head, row, c), load(out, (head, row, c)) + term)
            _silu(out[head, row], unit)


@inline
def _oldest(marks: np.ndarray) -> int:
    if not 0 <= marks[1] - marks[0] <= MARGIN or marks[0] < 0:
        raise ValueError("These tokens do not continue the delta net's memory.")
    return marks[0]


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


def gates(
    rates: np.ndarray, ring: np.ndarray, marks: np.ndarray, log_decay: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Logits [T, 2V] -> [V, MARGIN + T, 2]: the share of its memory that a head keeps, and how strongly it writes."""
    if not rates.shape[1] == ring.shape[1] == 2 * len(bias) == 2 * len(log_decay):
        raise ValueError("The rates do not fit the heads.")
    out = empty((len(bias), MARGIN + len(rates), 2))
    _gates(tasks_for(len(bias), 32 * rates.size), rates, ring, marks, log_decay, bias, out)
    return out


@step("f4[:, ::1], f4[:, ::1], i8[::1], f4[::1], f4[::1], f4[:, :, ::1]")
def _gates(
    task: int,
    tasks: int,
    rates: np.ndarray,
    ring: np.ndarray,
    marks: np.ndarray,
    log_decay: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    start = marks[1]
    for p in range(_oldest(marks), start + len(rates)):
        logits = rates[p - start] if p >= start else ring[p % len(ring)]
        for head in share(len(out), task, tasks):
            forget = np.float64(logits[head] + bias[head])
            exponent = log_decay[head] * (max(forget, 0) + math.log1p(math.exp(-abs(forget))))
            out[head, MARGIN + p - start, 0] = 0 if exponent < -40 else math.exp(exponent)  # denormals are slow
            out[head, MARGIN + p - start, 1] = 1 / (1 + math.exp(-np.float64(logits[len(out) + head])))


def remember(x: np.ndarray, ring: np.ndarray, marks: np.ndarray) -> None:
    """Put the new tokens' inputs [T, columns] into their ring."""
    if x.shape[1] != ring.shape[1]:
        raise ValueError("The inputs do not fit the ring.")
    _remember(1, x, ring, marks)


@step("f4[:, ::1], f4[:, ::1], i8[::1]")
def _remember(task: int, tasks: int, x: np.ndarray, ring: np.ndarray, marks: np.ndarray) -> None:
    for t in range(max(len(x) - len(ring), 0), len(x)):
        slot = (marks[1] + t) % len(ring)
        for c in range(0, x.shape[1], LANES):
            store_upto(ring, (slot, c), load_upto(x, (t, c), x.shape[1] - c), x.shape[1] - c)


def memory_shape(heads: int, key_dim: int, value_dim: int) -> tuple[int, int, int, int]:
    return heads, -(-value_dim // LANES), round_up(key_dim, LANES), LANES


def delta_rule(
    memory: np.ndarray,
    qk: np.ndarray,  # [2K, MARGIN + T, padded key_dim]: the queries' heads, then the keys'
    v: np.ndarray,  # [V, MARGIN + T, padded value_dim]
    gate: np.ndarray,  # [V, MARGIN + T, 2]
    marks: np.ndarray,
    value_dim: int,
    scale: float,  # multiplies the queries
    tiled: bool,
) -> np.ndarray:
    """Pass the waiting tokens and the new ones through `memory`. Returns the new ones' outputs [T, V, value_dim]."""
    heads, rows, _ = v.shape
    fits = memory.shape == memory_shape(heads, qk.shape[2], v.shape[2]) == memory_shape(heads, qk.shape[2], value_dim)
    if not fits or gate.shape != (heads, rows, 2) or qk.shape[1] != rows or 2 * heads % len(qk):
        raise ValueError("The heads do not fit the delta net's memory.")
    out = empty((rows - MARGIN, heads, value_dim))
    tasks = tasks_for(heads * memory.shape[1], len(out) * memory.size // 4)
    _delta_rule(tasks, memory, qk, v, gate, marks, scale, int(tiled), out)
    return out


@step("f4[:, :, :, ::1], f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], i8[::1], f8, i8, f4[:, :, ::1]")
def _delta_rule(
    task: int,
    tasks: int,
    memory: np.ndarray,
    qk: np.ndarray,
    v: np.ndarray,
    gate: np.ndarray,
    marks: np.ndarray,
    scale: float,
    tiled: int,
    out: np.ndarray,
) -> None:
    heads, blocks, key_dim, _ = memory.shape
    key_heads, start, settled = len(qk) // 2, marks[1], marks[2]
    ahead = np.empty((key_dim, LANES), np.float32)  # a block of S, beyond the position at which it is left
    for piece in share(heads * blocks, task, tasks):
        head, column = piece // blocks, piece % blocks * LANES
        key_head = head % key_heads if tiled else head * key_heads // heads
        kept = source = memory[head, piece % blocks]
        for i in range(key_dim if marks[0] == 0 else 0):  # before the first token, it is empty
            store(kept, (i, 0), full(0))
        for position in range(_oldest(marks), start + len(out)):
            row, target = MARGIN + position - start, kept if position < settled else ahead
            q, k, value = qk[key_head, row], qk[key_heads + key_head, row], load(v, (head, row, column))
            output = _correct(source, target, q, k, value, gate[head, row, 0], gate[head, row, 1])
            source = target
            if position >= start:
                store_upto(out, (position - start, head, column), output * scale, out.shape[2] - column)


@inline
def _correct(
    old: np.ndarray, new: np.ndarray, q: np.ndarray, k: np.ndarray, value: Vector, decay: float, strength: float
) -> Vector:
    """One token's step, on sixteen columns of S [key_dim, 16]. Each sum is four, so that none waits for the last."""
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
