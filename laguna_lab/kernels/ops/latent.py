"""Attention of many heads to one cached latent, over the positions that an indexer has chosen.

    latents  [slots, kv_rank + rope dims, rounded up to 16]: each position's latent, then its rope key
    scales   float32 [slots, 2]: of an int8 latent, and of its rope key. Empty for other types
    chosen   int32 [T, K]: each token's positions, rising. The token at position p has only the first p + 1
    weights  float32 [T * H, K and padding]: scores, and then their softmax

A latent is both key and value, and all heads share it. So each is fetched once for all of them, and the work is that of
two matrix products. Every sum is one chain, in the order of the chosen positions.
"""

import math

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.spans import SpanRows, Spans, span_step
from laguna_lab.kernels.runtime.steps import share, tasks_for
from laguna_lab.kernels.simd.blocks import add_columns
from laguna_lab.kernels.simd.vectors import (
    Vector,
    exp,
    full,
    lane_numbers,
    load,
    load_upto,
    max_lane,
    maximum,
    store,
    store_strided,
    sum_lanes,
    where_negative,
)
from .attention import KV_TYPES, TILE

COLUMNS = 4 * LANES  # of the latents, that one task mixes


def cache_shapes(width: int, slots: int, precision: str) -> list[tuple[tuple[int, ...], str]]:
    """The shape and type of latents and scales."""
    scales = slots if precision == "int8" else 0, 2
    return [((slots, round_up(width, LANES)), KV_TYPES[precision]), (scales, "f4")]


def store_latents(new: np.ndarray, spans: Spans, rank: int) -> None:
    """Put new [T, kv_rank + rope dims] into each span's cache."""
    _store_latents(tasks_for(len(new), new.size), spans, new, rank)


@span_step
def _store_latents(task: int, tasks: int, span: SpanRows, cache: tuple, new: np.ndarray, rank: int) -> None:
    latents, scales, new = cache[0], cache[1], new[span.first : span.end]
    if new.shape[1] > latents.shape[1] or rank % LANES or span.start + len(new) > len(latents):
        raise ValueError("The latents do not fit the cache.")
    for t in share(len(new), task, tasks):
        for part, (first, end) in enumerate(((0, rank), (rank, new.shape[1]))):
            scale = np.float32(1)
            if latents.itemsize == 1:
                peak, nan = full(1e-30), full(0)  # as for attention's keys, the scale carries any NaN
                for c in range(first, end, LANES):
                    x = load_upto(new, (t, c), end - c)
                    peak, nan = maximum(peak, abs(x)), nan + x * 0
                scale = scales[span.start + t, part] = max_lane(peak) / np.float32(127) + sum_lanes(nan)
            for c in range(first, end, LANES):
                store(latents, (span.start + t, c), load_upto(new, (t, c), end - c) / scale)


@inline
def _fetch(latents: np.ndarray, scales: np.ndarray, position: int, column: int, rank: int) -> Vector:
    if not 0 <= position < len(latents):
        raise IndexError("A chosen position lies outside the cache.")
    values = load(latents, (position, column))
    return values * scales[position, int(column >= rank)] if latents.itemsize == 1 else values


def weigh(absorbed: np.ndarray, rotated: np.ndarray, spans: Spans, chosen: np.ndarray, scale: float) -> np.ndarray:
    """The attention weights of queries that come in two parts: [T * H, kv_rank], and [T * H, rope dims]."""
    if len(absorbed) != len(rotated) or len(absorbed) % len(chosen):
        raise ValueError("The queries do not fit the tokens.")
    weights = empty((len(absorbed), round_up(chosen.shape[1], TILE) + LANES))  # padded, or rows would share cache sets
    tasks = tasks_for(chosen.size // LANES + 1, weights.size * (absorbed.shape[1] + rotated.shape[1]) // 16)
    _score(tasks, spans, absorbed, rotated, chosen, weights)
    _softmax(tasks_for(len(weights), 4 * weights.size), spans, weights, chosen, scale)
    return weights


@inline
def _attended(span: SpanRows, chosen: np.ndarray, t: int) -> int:
    """How many positions the token in row t attends."""
    return min(span.start + t - span.first + 1, chosen.shape[1])


@span_step
def _score(
    task: int,
    tasks: int,
    span: SpanRows,
    cache: tuple,
    absorbed: np.ndarray,
    rotated: np.ndarray,
    chosen: np.ndarray,
    scores: np.ndarray,
) -> None:
    latents, scales = cache[0], cache[1]
    heads, rank, width = len(scores) // len(chosen), absorbed.shape[1], latents.shape[1]
    if rank + rotated.shape[1] > width:
        raise ValueError("The queries do not fit the cache.")
    keys = np.zeros((width, LANES), np.float32)  # sixteen of them, transposed
    for t in range(span.first, span.end):
        count, rows = _attended(span, chosen, t), (t * heads, (t + 1) * heads)
        for block in share(-(-count // LANES), task, tasks):
            first = block * LANES
            for lane in range(min(LANES, count - first)):
                for c in range(0, width, LANES):
                    store_strided(
                        keys, (c, lane), _fetch(latents, scales, chosen[t, first + lane], c, rank), LANES, LANES
                    )
            for row in range(rows[0], rows[1]):
                store(scores, (row, first), full(0))
            add_columns(scores[rows[0] : rows[1]], first, absorbed[rows[0] : rows[1]], 0, keys[:rank])
            add_columns(
                scores[rows[0] : rows[1]], first, rotated[rows[0] : rows[1]], 0, keys[rank:][: rotated.shape[1]]
            )


@span_step
def _softmax(
    task: int, tasks: int, span: SpanRows, cache: tuple, scores: np.ndarray, chosen: np.ndarray, scale: float
) -> None:
    heads = len(scores) // len(chosen)
    for n in share((span.end - span.first) * heads, task, tasks):
        row = span.first * heads + n
        count, peak, total = _attended(span, chosen, row // heads), full(-math.inf), full(0)
        for j in range(0, count, LANES):
            score = where_negative(lane_numbers() + (j - count), load(scores, (row, j)) * scale, -math.inf)
            store(scores, (row, j), score)
            peak = maximum(peak, score)
        largest = max_lane(peak)
        for j in range(0, count, LANES):
            weight = exp(load(scores, (row, j)) - largest)
            store(scores, (row, j), weight)
            total += weight
        whole = sum_lanes(total)
        for j in range(0, count, LANES):
            store(scores, (row, j), load(scores, (row, j)) / whole)


def mix_latents(weights: np.ndarray, spans: Spans, chosen: np.ndarray, out: np.ndarray) -> None:
    """Fill out [T * H, kv_rank] with each head's weighted mean of the chosen latents."""
    rank = out.shape[1]
    if rank % LANES or weights.shape[1] < chosen.shape[1] or len(weights) % len(chosen) or len(weights) != len(out):
        raise ValueError("The weights do not fit the chosen positions.")
    _mix_latents(tasks_for(len(chosen) * -(-rank // COLUMNS), weights.size * rank // 16), spans, weights, chosen, out)


@span_step
def _mix_latents(
    task: int, tasks: int, span: SpanRows, cache: tuple, weights: np.ndarray, chosen: np.ndarray, out: np.ndarray
) -> None:
    latents, scales = cache[0], cache[1]
    heads, rank, tokens = len(out) // len(chosen), out.shape[1], span.end - span.first
    if rank > latents.shape[1]:
        raise ValueError("The outputs do not fit the cache.")
    values = np.empty((COLUMNS // LANES, TILE, LANES), np.float32)
    for piece in share(tokens * -(-rank // COLUMNS), task, tasks):
        t, first = span.first + piece % tokens, piece // tokens * COLUMNS
        count, vectors = _attended(span, chosen, t), min(COLUMNS, rank - first) // LANES
        own_weights, sums = weights[t * heads : (t + 1) * heads], out[t * heads : (t + 1) * heads]
        for head in range(heads):
            for n in range(vectors):
                store(sums, (head, first + n * LANES), full(0))
        for tile in range(0, count, TILE):
            keys = min(TILE, count - tile)
            for j in range(keys):
                for n in range(vectors):
                    store(values, (n, j, 0), _fetch(latents, scales, chosen[t, tile + j], first + n * LANES, rank))
            for n in range(vectors):
                add_columns(sums, first + n * LANES, own_weights, tile, values[n, :keys])
