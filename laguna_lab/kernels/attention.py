"""Causal attention over a KV cache, one tile of 64 keys at a time, with a running softmax.

    qkv     float32 [T, heads + 2 * kv_heads, head_dim]: each token's queries, then its keys, then its values
    keys    [kv_heads, slots / 16, head_dim, 16]: transposed, so that a vector holds one dimension of sixteen keys
    values  [kv_heads, slots, head_dim rounded up to 16]
    scales  float32 [kv_heads, slots / 16, 2, 16]: of each int8 key, and of each value. Empty for other types

The cache is float32, float16 stored as uint16, or int8. Position p lives in slot p % slots, and `slots` is a multiple
of the tile. Tiles are cut by position, and a key that a query cannot see adds an exact zero. So a query's result does
not depend on which others are computed with it, or on where the ring has put its keys.
"""

import math

import numpy as np
from numba import prange

from ..system.memory import mapped_zeros
from .blocks import WIDE, block_product
from .isa import LANES
from .jit import inline, kernel
from .tiles import round_up
from .vectors import (
    element,
    exp,
    full,
    lane_numbers,
    load,
    load_upto,
    max_lane,
    maximum,
    store,
    store_strided,
    store_upto,
    sum_lanes,
    take_ticket,
    where_negative,
)

TILE = 64  # keys
QUERIES = 32  # queries of one KV head that visit a tile together, while it is in the CPU's cache
KV_TYPES = {"f16": "u2", "f32": "f4", "int8": "i1"}
_CACHES = [f"f4[:, :, ::1], {t}[:, :, :, ::1], {t}[:, :, ::1], f4[:, :, :, ::1]" for t in KV_TYPES.values()]
_FOUR, _TWO = WIDE[4], WIDE[2]
_add_four, _add_two, _add_narrow = block_product(4, _FOUR), block_product(2, _TWO), block_product(2, 1)


def cache_shapes(kv_heads: int, head_dim: int, slots: int, precision: str) -> list[tuple[tuple[int, ...], str]]:
    """The shape and type of keys, values and scales."""
    dtype, slots = KV_TYPES[precision], round_up(slots, TILE)
    return [
        ((kv_heads, slots // LANES, head_dim, LANES), dtype),
        ((kv_heads, slots, round_up(head_dim, LANES)), dtype),
        ((kv_heads, slots // LANES if precision == "int8" else 0, 2, LANES), "f4"),
    ]


def empty_cache(kv_heads: int, head_dim: int, slots: int, precision: str) -> list[np.ndarray]:
    return [mapped_zeros(shape, dtype) for shape, dtype in cache_shapes(kv_heads, head_dim, slots, precision)]


@kernel(*(f"{cache}, i8, i8, f8, f4[:, :, ::1], i8" for cache in _CACHES), parallel=True)
def attend(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scales: np.ndarray,
    start: int,
    window: int,
    scale: float,
    out: np.ndarray,
    workers: int,
) -> None:
    """Store the keys and values of positions start..start + T, then attend, into out [T, heads, head_dim].

    A query sees `window` keys, its own included. Everything that the first query sees must still be in the cache.
    """
    kv_heads, slots, width = values.shape
    tokens, heads, head_dim = out.shape
    if qkv.shape != (tokens, heads + 2 * kv_heads, head_dim) or not heads or heads % kv_heads:
        raise ValueError("The heads of qkv do not fit those of the cache.")
    if head_dim != keys.shape[2] or start < 0 or min(start, window - 1) + tokens > slots:
        raise ValueError("These tokens do not fit the cache.")
    for worker in prange(workers):
        for head in range(np.int64(worker), kv_heads, workers):
            for t in range(tokens):
                _store(qkv, t, head, start + t, keys, values, scales)

    q = np.empty((workers, QUERIES, width), np.float32)
    mixed = np.empty((workers, QUERIES, width), np.float32)  # sum of weight * value, so far
    running = np.empty((workers, QUERIES, 2, LANES), np.float32)  # largest score, and sum of weights, so far
    weights = np.empty((workers, 4, TILE), np.float32)
    queries = tokens * (heads // kv_heads)  # of one KV head
    size = QUERIES  # of a block. With more threads than blocks, they shrink
    while size > 2 and -(-queries // size) * kv_heads < workers:
        size //= 2
    blocks = -(-queries // size)
    tickets = np.zeros(1, np.int64)
    for worker in prange(workers):
        scratch = q[worker], mixed[worker], running[worker], weights[worker]
        task = np.int64(worker)  # in decode, a head whose key this thread has just stored
        while task < blocks * kv_heads:
            head, first = (
                task % kv_heads,
                (blocks - 1 - task // kv_heads) * size,
            )  # later ones see more keys: they go first
            span = first, min(first + size, queries) - 1
            _attend_block(qkv, keys, values, scales, start, window, scale, head, span, scratch, out)
            task = workers + take_ticket(tickets, 0)


@inline
def _store(
    qkv: np.ndarray, t: int, head: int, position: int, keys: np.ndarray, values: np.ndarray, scales: np.ndarray
) -> None:
    kv_heads, slots, _ = values.shape
    slot, head_dim, key = position % slots, qkv.shape[2], qkv.shape[1] - 2 * kv_heads + head
    key_scale = value_scale = np.float32(1)
    if keys.itemsize == 1:
        key_scale = scales[head, slot // LANES, 0, slot % LANES] = _int8_scale(qkv, t, key)
        value_scale = scales[head, slot // LANES, 1, slot % LANES] = _int8_scale(qkv, t, key + kv_heads)
    for c in range(0, head_dim, LANES):
        left = head_dim - c
        k, v = load_upto(qkv, (t, key, c), left), load_upto(qkv, (t, key + kv_heads, c), left)
        store_strided(keys, (head, slot // LANES, c, slot % LANES), k / key_scale, LANES, left)
        store(values, (head, slot, c), v / value_scale)


@inline
def _int8_scale(qkv: np.ndarray, t: int, head: int) -> np.float32:
    peak = full(1e-30)  # zeros need a scale too
    nan = full(0)  # codes cannot hold a NaN, so the scale carries it on to the logits
    for c in range(0, qkv.shape[2], LANES):
        x = load_upto(qkv, (t, head, c), qkv.shape[2] - c)
        peak, nan = maximum(peak, abs(x)), nan + x * 0
    return max_lane(peak) / np.float32(127) + sum_lanes(nan)


@inline
def _attend_block(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scales: np.ndarray,
    start: int,
    window: int,
    scale: float,
    head: int,
    span: tuple[int, int],
    scratch: tuple,
    out: np.ndarray,
) -> None:
    """Up to 32 queries that share KV head `head`. Query n is token n // group, and head n % group of its group."""
    q, mixed, running, weights = scratch
    _, heads, head_dim = out.shape
    group, slots = heads // len(values), values.shape[1]
    first, last = span

    for row in range((last - first) // 4 * 4 + 4):
        n = min(first + row, last)  # queries go in fours: repeat the last to fill up
        for c in range(0, head_dim, LANES):
            store(q, (row, c), load_upto(qkv, (n // group, head * group + n % group, c), head_dim - c) * scale)
            store(mixed, (row, c), full(0))
        store(running, (row, 0, 0), full(-3e38))  # finite, so that a tile with nothing in sight changes nothing
        store(running, (row, 1, 0), full(0))

    oldest, newest = max(start + first // group - window + 1, 0), start + last // group
    for tile in range(oldest // TILE * TILE, newest + 1, TILE):
        for row in range(0, last - first + 1, 4):
            # These four queries see keys low..high of the tile, between them.
            low = max(start + (first + row) // group - window + 1 - tile, 0)
            high = min(start + min(first + row + 3, last) // group - tile, TILE - 1)
            if low > high:
                continue
            count = 4 if first + row + 2 <= last else 2
            _score(q, row, count, keys, head, tile % slots, low, high, weights)
            if keys.itemsize == 1:
                _rescale(weights, scales, head, tile % slots, 0)
            for i in range(count):
                own = start + min(first + row + i, last) // group - tile
                _softmax_step(weights, i, max(own - window + 1, -1), min(own, TILE), running, mixed, row + i)
            if values.itemsize == 1:
                _rescale(weights, scales, head, tile % slots, 1)
            _mix_values(weights, values, head, tile % slots, low, high, mixed, row, count)

    for n in range(first, last + 1):
        total = sum_lanes(load(running, (n - first, 1, 0)))
        for c in range(0, head_dim, LANES):
            result = load(mixed, (n - first, c)) / total
            store_upto(out, (n // group, head * group + n % group, c), result, head_dim - c)


@inline
def _score(
    q: np.ndarray, row: int, count: int, keys: np.ndarray, head: int, slot: int, low: int, high: int, scores: np.ndarray
) -> None:
    """scores[i, j] = q[row + i] . key j of the tile at `slot`, for `count` queries."""
    head_dim, wide = keys.shape[2], (_FOUR if count == 4 else _TWO) * LANES
    walk = head_dim, LANES, head_dim * LANES, head_dim * TILE
    for j in range(0, TILE, LANES):
        for i in range(4):
            store(scores, (i, j), full(0))
    for j in range(low // wide * wide, high + 1, wide):
        at = head, (slot + j) // LANES, 0, 0
        if count == 4:
            _add_four(scores, (0, j), q, (row, 0), keys, at, *walk)
        else:
            _add_two(scores, (0, j), q, (row, 0), keys, at, *walk)


@inline
def _rescale(weights: np.ndarray, scales: np.ndarray, head: int, slot: int, which: int) -> None:
    """int8 codes are multiplied as they are. A key's scale goes into its score, and a value's into its weight."""
    for j in range(0, TILE, LANES):
        scale = load(scales, (head, (slot + j) // LANES, which, 0))
        for i in range(4):
            store(weights, (i, j), load(weights, (i, j)) * scale)


@inline
def _softmax_step(
    weights: np.ndarray, i: int, low: int, high: int, running: np.ndarray, mixed: np.ndarray, row: int
) -> None:
    """Turn scores low..high into weights, and the rest into zeros. A new largest score shrinks the sums so far."""
    old_peak = peak = load(running, (row, 0, 0))
    for j in range(0, TILE, LANES):
        score = load(weights, (i, j))
        if low > 0 or high < TILE - 1:
            key = lane_numbers() + j
            score = where_negative(key - low, -math.inf, where_negative(high - key, -math.inf, score))
            store(weights, (i, j), score)
        peak = maximum(peak, score)
    largest, total = max_lane(peak), load(running, (row, 1, 0))
    peak = full(largest)
    if largest != element(running, (row, 0, 0)):
        shrink = exp(old_peak - peak)
        total = total * shrink
        for c in range(0, mixed.shape[1], LANES):
            store(mixed, (row, c), load(mixed, (row, c)) * shrink)
    for j in range(0, TILE, LANES):
        weight = exp(load(weights, (i, j)) - peak)
        store(weights, (i, j), weight)
        total += weight
    store(running, (row, 0, 0), peak)
    store(running, (row, 1, 0), total)


@inline
def _mix_values(
    weights: np.ndarray,
    values: np.ndarray,
    head: int,
    slot: int,
    low: int,
    high: int,
    mixed: np.ndarray,
    row: int,
    count: int,
) -> None:
    """mixed[row + i] += sum over j of weights[i, j] * value j of the tile at `slot`, for `count` queries."""
    width, wide = mixed.shape[1], (_FOUR if count == 4 else _TWO) * LANES
    walk = high + 1 - low, width, LANES, width * TILE
    for dim in range(0, width - wide + 1, wide):
        if count == 4:
            _add_four(mixed, (row, dim), weights, (0, low), values, (head, slot + low, dim), *walk)
        else:
            _add_two(mixed, (row, dim), weights, (0, low), values, (head, slot + low, dim), *walk)
    for dim in range(width // wide * wide, width, LANES):
        for i in range(0, count, 2):
            _add_narrow(mixed, (row + i, dim), weights, (i, low), values, (head, slot + low, dim), *walk)
