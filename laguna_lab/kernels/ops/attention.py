"""Causal attention over a KV cache, one tile of 64 keys at a time, with a running softmax.

    qkv     float32 [T, heads + 2 * kv_heads, head_dim]: each token's queries, then its keys, then its values
    keys    [kv_heads, slots / 16, head_dim, 16]: transposed, so that a vector holds one dimension of sixteen keys
    values  [kv_heads, slots, head_dim rounded up to 16]
    scales  float32 [kv_heads, slots / 16, 2, 16]: of each int8 key, and of each value. Empty for other types

The cache is float32, float16 stored as uint16, or int8. Position p lives in slot p % slots, and `slots` is a multiple
of the tile.

Each segment of 256 positions has a softmax of its own, and those are merged in order. So several threads can share one
query, as in flash decoding. Tiles and segments are cut by position, and a key that a query cannot see adds an exact
zero. So a query's result does not depend on which others are computed with it, on who computes it, or on where the ring
has put its keys.

A query's *sums* are one row of float32: its mix of values, its largest score repeated in 16 lanes, and 16 partial
sums of its weights.
"""

import math

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.spans import SpanRows, Spans, span_step
from laguna_lab.kernels.runtime.steps import share, tasks_for
from laguna_lab.kernels.simd.blocks import WIDE, block_product
from laguna_lab.kernels.simd.vectors import (
    element,
    exp,
    full,
    lane_numbers,
    load,
    load_upto,
    max_lane,
    maximum,
    soft_cap,
    store,
    store_strided,
    store_upto,
    sum_lanes,
    where_negative,
)
from laguna_lab.system.memory import mapped_zeros

TILE, SEGMENT = 64, 256  # keys
QUERIES = 32  # queries of one KV head that visit a tile together, while it is in the CPU's cache
MOST_SUMS = 8 << 20  # floats, for segments that wait to be merged. Enough for a token of Laguna S at 262,144
KV_TYPES = {"f16": "u2", "f32": "f4", "int8": "i1"}
_FOUR, _TWO = WIDE[4], WIDE[2]  # the vectors in a block of registers, for four queries and for two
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


def attend(
    qkv: np.ndarray, spans: Spans, kv_heads: int, window: int | None, scale: float, cap: float = 0.0
) -> np.ndarray:
    """Store each span's keys and values in its own cache, then attend: -> [T, heads, head_dim].

    A query sees `window` keys, its own included, or all keys. All that a span's first query sees must still be in
    the cache. A `cap` other than 0 bounds the scores softly.
    """
    (tokens, all_heads, head_dim), window = qkv.shape, window or spans.capacity
    heads, sums_width = all_heads - 2 * kv_heads, round_up(head_dim, LANES) + 2 * LANES
    if heads <= 0 or heads % kv_heads or tokens != spans.end - spans.first:
        raise ValueError("qkv does not fit the heads and the spans.")
    # tasks_for(parts, cost) gives a number of tasks. The costs are rough, in units of one pointwise operation.
    _store_keys(tasks_for(kv_heads, 16 * tokens * kv_heads * head_dim), spans, qkv, kv_heads, window)

    # A task is a block of one KV head's queries. If those are too few for the threads, it takes a part of the segments.
    most_keys = min(spans.capacity, window + tokens)
    segments = most_keys // SEGMENT + 2  # a window may begin and end inside a segment
    blocks = kv_heads * -(-tokens * heads // kv_heads // QUERIES)
    wanted = tasks_for(blocks * segments, tokens * heads * most_keys * head_dim // LANES)
    can_split = blocks == kv_heads and segments * tokens * heads * sums_width <= MOST_SUMS
    parts = -(-wanted // blocks) if can_split else 1
    sums = empty((segments if parts > 1 else 1, tokens, heads, sums_width))
    _attend(blocks * parts if wanted > 1 else 1, spans, qkv, window, float(scale), float(cap), parts, sums)
    _finish(tasks_for(tokens * heads, sums.size), spans, sums, window, out := empty((tokens, heads, head_dim)))
    return out


# numba compiles all that follows. A `span_step` is called with (tasks, spans, ...). Its body runs for each task and
# each span, with that span's rows and its sequence's `cache`.
@span_step
def _store_keys(
    task: int, tasks: int, span: SpanRows, cache: tuple, qkv: np.ndarray, kv_heads: int, window: int
) -> None:
    keys, values, scales = cache
    if len(keys) != kv_heads or keys.shape[2] != qkv.shape[2]:
        raise ValueError("The heads of qkv do not fit those of the cache.")
    if min(span.start, window - 1) + span.end - span.first > values.shape[1]:
        raise ValueError("These tokens do not fit the cache.")
    for head in share(kv_heads, task, tasks):
        for t in range(span.first, span.end):
            _store(qkv, t, head, span.start + t - span.first, keys, values, scales)


@span_step
def _attend(
    task: int,
    tasks: int,
    span: SpanRows,
    cache: tuple,
    qkv: np.ndarray,
    window: int,
    scale: float,
    cap: float,
    parts: int,
    sums: np.ndarray,
) -> None:
    """Fill sums [segments, T, heads]: a row for each visible segment if parts > 1, and else one merged row.

    Query n of a KV head is the span's token n // group, and head n % group of its group.
    """
    (keys, values, scales), start = cache, span.start
    kv_heads, _, width = values.shape
    group, head_dim = sums.shape[2] // kv_heads, qkv.shape[2]
    queries = (span.end - span.first) * group
    blocks = -(-queries // QUERIES)
    q, weights = np.empty((QUERIES, width), np.float32), np.empty((4, TILE), np.float32)
    segment_sums = np.empty((QUERIES, width + 2 * LANES), np.float32)
    for piece in share(kv_heads * blocks * parts, task, tasks):
        head, part = piece % kv_heads, piece // kv_heads % parts
        first = (blocks - 1 - piece // kv_heads // parts) * QUERIES  # later queries see more keys, so they go first
        last = min(first + QUERIES, queries) - 1
        for row in range((last - first) // 4 * 4 + 4):
            t, h = divmod(min(first + row, last), group)  # queries go in fours: repeat the last to fill up
            for c in range(0, head_dim, LANES):
                store(q, (row, c), load_upto(qkv, (span.first + t, head * group + h, c), head_dim - c) * scale)

        lowest, count = _segments(start + first // group, start + last // group, window)
        for number in share(count, part, parts):
            block, segment = (start, first, last, group), (lowest + number) * SEGMENT
            _attend_segment(q, keys, values, scales, head, segment, window, cap, block, weights, segment_sums)
            for n in range(first, last + 1):
                merged = sums[number if parts > 1 else 0, span.first + n // group, head * group + n % group]
                _merge(merged, segment_sums[n - first], parts > 1 or number == 0)


@span_step
def _finish(
    task: int, tasks: int, span: SpanRows, cache: tuple, sums: np.ndarray, window: int, out: np.ndarray
) -> None:
    """Merge any segments that are still apart, and divide each query's mix by the sum of its weights."""
    tokens, (_, heads, head_dim) = span.end - span.first, out.shape
    count = _segments(span.start, span.start + tokens - 1, window)[1] if len(sums) > 1 else 1
    for n in share(tokens * heads, task, tasks):
        t, h = span.first + n // heads, n % heads
        merged = sums[0, t, h]
        for number in range(1, count):
            _merge(merged, sums[number, t, h], False)
        total = sum_lanes(load(merged, len(merged) - LANES))
        for c in range(0, head_dim, LANES):
            store_upto(out, (t, h, c), load(merged, c) / total, head_dim - c)


@inline
def _segments(first: int, last: int, window: int) -> tuple[int, int]:
    """The segments that the queries at positions first..last see: the number of the lowest, and how many."""
    lowest = max(first - window + 1, 0) // SEGMENT
    return lowest, last // SEGMENT + 1 - lowest


@inline
def _merge(sums: np.ndarray, more: np.ndarray, is_first: bool) -> None:
    """Add a segment's sums to those so far. Both are first rescaled to the larger of their two peak scores."""
    if is_first:
        for c in range(0, len(sums), LANES):
            store(sums, c, load(more, c))
        return
    at = len(sums) - 2 * LANES
    peak = maximum(load(sums, at), load(more, at))
    old, new = exp(load(sums, at) - peak), exp(load(more, at) - peak)
    for c in range(0, len(sums), LANES):
        store(sums, c, load(sums, c) * old + load(more, c) * new)
    store(sums, at, peak)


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
def _attend_segment(
    q: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scales: np.ndarray,
    head: int,
    segment: int,
    window: int,
    cap: float,
    block: tuple[int, int, int, int],
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """The sums of up to 32 queries that share KV head `head`, over the segment that begins at position `segment`."""
    start, first, last, group = block
    slots, width = values.shape[1:]
    for row in range((last - first) // 4 * 4 + 4):
        for c in range(0, sums.shape[1], LANES):
            store(sums, (row, c), full(0))
        store(sums, (row, width), full(-3e38))  # finite, so that a tile with nothing in sight changes nothing

    oldest, newest = max(start + first // group - window + 1, segment), start + last // group
    for tile in range(oldest // TILE * TILE, min(newest + 1, segment + SEGMENT), TILE):
        slot = tile % slots
        for row in range(0, last - first + 1, 4):
            # These four queries see keys low..high of the tile, between them.
            low = max(start + (first + row) // group - window + 1 - tile, 0)
            high = min(start + min(first + row + 3, last) // group - tile, TILE - 1)
            if low > high:
                continue
            count = 4 if first + row + 2 <= last else 2
            _score(q, row, count, keys, head, slot, low, high, weights)
            if keys.itemsize == 1:
                _rescale(weights, scales, head, slot, 0)
            for i in range(count):
                for j in range(0, TILE if cap else 0, LANES):
                    store(weights, (i, j), soft_cap(load(weights, (i, j)), cap))
                own = start + min(first + row + i, last) // group - tile
                _softmax_step(weights, i, max(own - window + 1, -1), min(own, TILE), sums, row + i)
            if values.itemsize == 1:
                _rescale(weights, scales, head, slot, 1)
            _mix_values(weights, values, head, slot, low, high, sums, row, count)


@inline
def _score(
    q: np.ndarray, row: int, count: int, keys: np.ndarray, head: int, slot: int, low: int, high: int, scores: np.ndarray
) -> None:
    """scores[i, j] = q[row + i] . key j of the tile at `slot`, for `count` queries."""
    head_dim, wide = keys.shape[2], (_FOUR if count == 4 else _TWO) * LANES
    walk = head_dim, LANES, head_dim * LANES, head_dim * TILE  # a count and strides, as in simd/blocks.py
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
def _softmax_step(weights: np.ndarray, i: int, low: int, high: int, sums: np.ndarray, row: int) -> None:
    """Turn scores low..high into weights, and the rest into zeros. A new largest score shrinks the sums so far."""
    width = sums.shape[1] - 2 * LANES
    old_peak = peak = load(sums, (row, width))
    for j in range(0, TILE, LANES):
        score = load(weights, (i, j))
        if low > 0 or high < TILE - 1:
            key = lane_numbers() + j
            score = where_negative(key - low, -math.inf, where_negative(high - key, -math.inf, score))
            store(weights, (i, j), score)
        peak = maximum(peak, score)
    largest, total = max_lane(peak), load(sums, (row, width + LANES))
    peak = full(largest)
    if largest != element(sums, (row, width)):
        shrink = exp(old_peak - peak)
        total = total * shrink
        for c in range(0, width, LANES):
            store(sums, (row, c), load(sums, (row, c)) * shrink)
    for j in range(0, TILE, LANES):
        weight = exp(load(weights, (i, j)) - peak)
        store(weights, (i, j), weight)
        total += weight
    store(sums, (row, width), peak)
    store(sums, (row, width + LANES), total)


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
    width, wide = values.shape[2], (_FOUR if count == 4 else _TWO) * LANES
    walk = high + 1 - low, width, LANES, width * TILE
    for dim in range(0, width - wide + 1, wide):
        if count == 4:
            _add_four(mixed, (row, dim), weights, (0, low), values, (head, slot + low, dim), *walk)
        else:
            _add_two(mixed, (row, dim), weights, (0, low), values, (head, slot + low, dim), *walk)
    for dim in range(width // wide * wide, width, LANES):
        for i in range(0, count, 2):
            _add_narrow(mixed, (row + i, dim), weights, (i, low), values, (head, slot + low, dim), *walk)
