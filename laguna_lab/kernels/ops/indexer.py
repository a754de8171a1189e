"""Sparse attention's indexer: it scores every earlier token with small heads, and keeps the best K.

    score[t, p] = sum over heads h of head_weights[t, h] * relu(q[t, h] . key[p])

    keys  [slots / 16, head_dim, 16]: transposed, as in attention.py. They are float32, or float16 stored as uint16

Only the order of the scores matters, so the constant factors of the published form are left out.
"""

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.spans import SpanRows, Spans, span_step
from laguna_lab.kernels.runtime.steps import share, tasks_for
from laguna_lab.kernels.simd.blocks import add_columns
from laguna_lab.kernels.simd.vectors import full, load, load_upto, maximum, multiply_add, store, store_strided

KEY_TYPES = {"f16": "u2", "f32": "f4"}
QUERIES = 16  # tokens that are scored at once, as each has a score for every position


def key_precision(kv: str) -> str:
    """An int8 cache keeps these keys in float16: they are few, and rounding them would change what is attended."""
    return kv if kv in KEY_TYPES else "f16"


def choose(q: np.ndarray, key: np.ndarray, head_weights: np.ndarray, spans: Spans, top_k: int) -> np.ndarray:
    """Store key [T, d] in each span's cache, and choose each token's positions: int32 [T, K], rising.

    q is [T, H, d], and head_weights [T, H]. Of equal scores, the earlier position wins.
    """
    slots = round_up(spans.capacity, LANES)
    if q.shape != (*head_weights.shape, key.shape[1]) or len(key) != len(q):
        raise ValueError("The indexer's queries do not fit its keys.")
    _store_index_keys(1, spans, key)
    chosen, scores = empty((len(q), min(top_k, slots)), np.int32), empty((min(len(q), QUERIES), slots))
    for t in range(0, len(q), QUERIES):
        part, rows = spans.part(t, t + QUERIES), slice(t, t + QUERIES)
        tasks = tasks_for(slots // LANES, q[rows].size * slots // 16 * (slots > top_k))
        _index(tasks, part, q[rows], head_weights[rows], top_k, scores)
        _select(tasks_for(len(scores), 8 * scores.size), part, scores, chosen[rows])
    return chosen


@span_step
def _store_index_keys(task: int, tasks: int, span: SpanRows, cache: tuple, key: np.ndarray) -> None:
    keys = cache[-1]
    if span.start + span.end - span.first > len(keys) * LANES or keys.shape[1] != key.shape[1]:
        raise ValueError("The indexer's keys do not fit the cache.")
    for t in range(span.first, span.end):
        block, lane = divmod(span.start + t - span.first, LANES)
        for c in range(0, key.shape[1], LANES):
            store_strided(keys, (block, c, lane), load_upto(key, (t, c), key.shape[1] - c), LANES, key.shape[1] - c)


@span_step
def _index(
    task: int,
    tasks: int,
    span: SpanRows,
    cache: tuple,
    q: np.ndarray,
    head_weights: np.ndarray,
    top_k: int,
    scores: np.ndarray,
) -> None:
    keys, products = cache[-1], np.empty((q.shape[1], LANES), np.float32)
    for block in share(-(-(span.start + span.end - span.first) // LANES), task, tasks):
        # A token that has no more than top_k to choose from needs no scores.
        for t in range(span.first + max(max(block * LANES, top_k) - span.start, 0), span.end):
            for head in range(len(products)):
                store(products, (head, 0), full(0))
            add_columns(products, 0, q[t], 0, keys[block])
            score = full(0)
            for head in range(len(products)):
                score = multiply_add(maximum(load(products, (head, 0)), 0), head_weights[t, head], score)
            store(scores, (t, block * LANES), score)


@span_step
def _select(task: int, tasks: int, span: SpanRows, cache: tuple, scores: np.ndarray, chosen: np.ndarray) -> None:
    top_k = chosen.shape[1]
    for n in share(span.end - span.first, task, tasks):
        t, count = span.first + n, span.start + n + 1
        if count <= top_k:
            for position in range(top_k):
                chosen[t, position] = min(position, count - 1)
            continue
        ranks = scores[t, :count].view(np.int32)
        for position in range(count):  # make the floats' bits rise with their values
            ranks[position] ^= (ranks[position] >> 31) & 0x7FFFFFFF
        least = -(1 << 31)  # the top_k-th largest, found bit by bit
        for bit in range(31, -1, -1):
            if _above(ranks, least + (1 << bit) - 1) >= top_k:
                least += 1 << bit
        taken, ties = 0, top_k - _above(ranks, least)
        for position in range(count):
            if ranks[position] > least or (ranks[position] == least and ties > 0):
                chosen[t, taken] = position
                taken, ties = taken + 1, ties - (ranks[position] == least)


@inline
def _above(ranks: np.ndarray, limit: int) -> int:
    count, bound = 0, np.int32(limit)
    for position in range(len(ranks)):
        count += ranks[position] > bound
    return count
