"""Matrix products in any weight format. This file shares out the work; the arithmetic belongs to the format.

One kernel serves a dense matrix and a whole layer of experts. It takes several matrices of one layout, each with the
rows of x that it is to multiply, and shares all of that work among the threads in a single launch.
"""

import numpy as np
from numba import prange

from .activations import Activations, quantize_token, room_for_codes
from .isa import LANES
from .jit import FEW_ROWS, Launch, inline, kernel
from .products import ADDRESS, QUANTIZED, TILE_COLUMNS, call_product, row_block_bytes
from .tiles import Layout, Stack
from .vectors import take_ticket

BATCH = 64  # rows of x that stay in the CPU's cache while the weights pass by
SHARE_BYTES = 256 << 10  # the least weights that are worth a share of their own


def matmul(memory: np.ndarray, layout: Layout | Stack, x: np.ndarray) -> np.ndarray:
    """x [T, columns] @ W.T -> [T, rows], where `memory` holds W's tiles as flat bytes."""
    if x.shape[1] != layout.columns:
        raise ValueError(f"Shape {x.shape} does not fit {layout}.")
    if isinstance(layout, Stack):
        return np.concatenate([matmul(memory[start:], each, x) for each, start, _ in layout.sections], axis=1)
    out = np.empty((len(x), layout.rows), np.float32)
    multiply(memory, layout.handle, x, out, Launch.workers)
    return out


@kernel("u1[::1], i8[::1], i8[::1], i8[::1], f4[:, ::1], i8[::1], f4[:, ::1], i8[::1], i8", parallel=True)
def multiply_groups(
    memory: np.ndarray,
    starts: np.ndarray,
    handle: np.ndarray,
    bounds: np.ndarray,
    x: np.ndarray,
    sources: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray,
    workers: int,
) -> None:
    """out[targets[i]] = x[sources[i]] @ W[m].T for bounds[m] <= i < bounds[m + 1]; W[m] is at memory[starts[m]:]."""
    tokens, blocks, block_bytes = len(x), -(-out.shape[1] // LANES), row_block_bytes(handle, x.shape[1])
    if not (within(starts, len(memory) - blocks * block_bytes + 1) and within(bounds, len(sources) + 1)):
        raise ValueError("A matrix lies outside its memory.")
    if not (within(sources, tokens) and within(targets, len(out)) and len(sources) == len(targets)):
        raise ValueError("A row lies outside its array.")

    codes, scales, sums = room_for_codes(tokens, x.shape[1], handle[TILE_COLUMNS])
    if handle[QUANTIZED]:
        used = np.zeros(tokens, np.int64)  # a few experts of a long chunk use only a few of its tokens
        count = _distinct(sources, used)
        if count < FEW_ROWS:
            for i in range(count):
                quantize_token(x, used[i], codes, scales, sums)
        else:
            for i in prange(count):
                quantize_token(x, used[i], codes, scales, sums)

    # Threads take shares as they become free, since one of them may lose its core to a disk read for a while.
    shares = max(min(len(starts) * blocks * block_bytes // SHARE_BYTES, 16 * workers) // workers, 1) * workers
    tickets = np.zeros(1, np.int64)
    for _ in prange(workers):
        inputs = Activations(x, codes, scales, sums)
        share = take_ticket(tickets, 0)
        while share < shares:
            _work(share, shares, memory, starts, handle, bounds, inputs, sources, out, targets)
            share = take_ticket(tickets, 0)


@kernel("u1[::1], i8[::1], f4[:, ::1], f4[:, ::1], i8")
def multiply(memory: np.ndarray, handle: np.ndarray, x: np.ndarray, out: np.ndarray, workers: int) -> None:
    """out = x @ W.T, for one matrix."""
    rows, bounds = np.arange(len(x)), np.arange(2) * len(x)
    multiply_groups(memory, bounds[:1], handle, bounds, x, rows, out, rows, workers)


@inline
def multiply_alone(
    memory: np.ndarray,
    at: int,
    handle: np.ndarray,
    x: Activations,
    sources: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray,
) -> None:
    """out[targets[i]] = x[sources[i]] @ W.T, on this thread alone. W is at memory[at:]."""
    call_product(handle[ADDRESS], (memory, at, 0, -(-out.shape[1] // LANES), x, sources, out, targets))


@inline
def within(indices: np.ndarray, limit: int) -> bool:
    good = True
    for i in range(len(indices)):
        good &= 0 <= indices[i] < limit
    return good


@inline
def _distinct(indices: np.ndarray, zeros: np.ndarray) -> int:
    """Move the distinct indices, in order, to the front of `zeros`, and count them."""
    for i in range(len(indices)):
        zeros[indices[i]] = 1
    count = 0
    for index in range(len(zeros)):
        if zeros[index]:
            zeros[count] = index
            count += 1
    return count


@inline
def _cost(tokens: int) -> int:
    """The time that a block takes, in tokens. Fetching its weights is worth about four."""
    return tokens + 4 if tokens > 0 else 0


@inline
def _work(
    share: int,
    shares: int,
    memory: np.ndarray,
    starts: np.ndarray,
    handle: np.ndarray,
    bounds: np.ndarray,
    x: Activations,
    sources: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Lay all the matrices' row blocks end to end, and do one of `shares` equal parts of their cost."""
    blocks, matrices = -(-out.shape[1] // LANES), min(len(starts), len(bounds) - 1)
    total = 0
    for m in range(matrices):
        total += blocks * _cost(bounds[m + 1] - bounds[m])
    begin, end = total * share // shares, total * (share + 1) // shares

    for m in range(matrices):
        cost = _cost(bounds[m + 1] - bounds[m])
        for batch in range(bounds[m], bounds[m + 1], BATCH):
            first, last = max(-(-begin // cost), 0), min(-(-end // cost), blocks)
            if first < last:
                rows = slice(batch, min(batch + BATCH, bounds[m + 1]))
                call_product(handle[ADDRESS], (memory, starts[m], first, last, x, sources[rows], out, targets[rows]))
        begin, end = begin - blocks * cost, end - blocks * cost
