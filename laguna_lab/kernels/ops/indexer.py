"""Sparse attention's indexer: it scores every earlier token with small heads, and keeps the best K.

    score[t, p] = sum over heads h of head_weights[t, h] * relu(q[t, h] . key[p])

    keys  [slots / 16, head_dim, 16]: transposed, as in attention.py. They are float32, or float16 stored as uint16

Only the order of the scores matters, so the constant factors of the published form are left out.
"""

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.graph import empty
from laguna_lab.kernels.runtime.steps import share, step, tasks_for
from laguna_lab.kernels.simd.blocks import add_columns
from laguna_lab.kernels.simd.vectors import full, load, load_upto, maximum, multiply_add, store, store_strided

KEY_TYPES = {"f16": "u2", "f32": "f4"}


def key_precision(kv: str) -> str:
    """An int8 cache keeps these keys in float16: they are few, and rounding them would change what is attended."""
    return kv if kv in KEY_TYPES else "f16"


def choose(
    q: np.ndarray, key: np.ndarray, head_weights: np.ndarray, keys: np.ndarray, start: np.ndarray, top_k: int
) -> np.ndarray:
    """Store key [T, d] from position start[0] on, and choose each token's positions: int32 [T, K], rising.

    q is [T, H, d], and head_weights [T, H]. Of equal scores, the earlier position wins.
    """
    slots = len(keys) * LANES
    if q.shape != (*head_weights.shape, keys.shape[1]) or key.shape != (len(q), keys.shape[1]):
        raise ValueError("The indexer's heads do not fit its cache.")
    _store_index_keys(1, keys, key, start)
    scores, chosen = empty((len(q), slots)), empty((len(q), min(top_k, slots)), np.int32)
    _index(tasks_for(len(keys), q.size * slots // 16 * (slots > top_k)), keys, q, head_weights, start, top_k, scores)
    _select(tasks_for(len(q), 8 * scores.size), scores, start, chosen)
    return chosen


@step(*(f"{t}[:, :, ::1], f4[:, ::1], i8[::1]" for t in KEY_TYPES.values()))
def _store_index_keys(task: int, tasks: int, keys: np.ndarray, key: np.ndarray, start: np.ndarray) -> None:
    if not 0 <= start[0] <= len(keys) * LANES - len(key):
        raise ValueError("These tokens do not fit the cache.")
    for t in range(len(key)):
        block, lane = divmod(start[0] + t, LANES)
        for c in range(0, key.shape[1], LANES):
            store_strided(keys, (block, c, lane), load_upto(key, (t, c), key.shape[1] - c), LANES, key.shape[1] - c)


@step(*(f"{t}[:, :, ::1], f4[:, :, ::1], f4[:, ::1], i8[::1], i8, f4[:, ::1]" for t in KEY_TYPES.values()))
def _index(
    task: int,
    tasks: int,
    keys: np.ndarray,
    q: np.ndarray,
    head_weights: np.ndarray,
    start: np.ndarray,
    top_k: int,
    scores: np.ndarray,
) -> None:
    products = np.empty((q.shape[1], LANES), np.float32)
    for block in share(-(-(start[0] + len(q)) // LANES), task, tasks):
        # A token that has no more than top_k to choose from needs no scores.
        for t in range(max(max(block * LANES, top_k) - start[0], 0), len(q)):
            for head in range(len(products)):
                store(products, (head, 0), full(0))
            add_columns(products, 0, q[t], 0, keys[block])
            score = full(0)
            for head in range(len(products)):
                score = multiply_add(maximum(load(products, (head, 0)), 0), head_weights[t, head], score)
            store(scores, (t, block * LANES), score)


@step("f4[:, ::1], i8[::1], i4[:, ::1]")
def _select(task: int, tasks: int, scores: np.ndarray, start: np.ndarray, chosen: np.ndarray) -> None:
    top_k = chosen.shape[1]
    for t in share(len(scores), task, tasks):
        count = start[0] + t + 1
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
