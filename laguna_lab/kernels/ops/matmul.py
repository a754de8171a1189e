"""Matrix products in any weight format. This file shares out the work; the arithmetic belongs to the format.

One step serves a dense matrix and a whole layer of experts. It takes several matrices of one layout, each with the
rows of x that it is to multiply, and shares all of that work among the threads.
"""

import functools
from typing import NamedTuple

import numpy as np

from laguna_lab.kernels.formats.activations import Activations, quantize_rows
from laguna_lab.kernels.formats.products import ADDRESS, TILE_BYTES, TILE_COLUMNS, call_product, handle_of
from laguna_lab.kernels.formats.tiles import Layout, Stack
from laguna_lab.kernels.formats.weight_format import GROUP
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.runtime.placeholders import RECORDING, empty
from laguna_lab.kernels.runtime.steps import step, tasks_for

BATCH = 64  # rows of x that stay in the CPU's cache while the weights stream through


class Groups(NamedTuple):
    """Matrices and their rows: out[targets[i]] = x[sources[i]] @ W[m].T for bounds[m] <= i < bounds[m + 1]."""

    starts: np.ndarray  # [matrices]: where each lies in memory
    bounds: np.ndarray  # [matrices + 1]
    sources: np.ndarray
    targets: np.ndarray


def matmul(memory: np.ndarray, layout: Layout | Stack, x: np.ndarray) -> np.ndarray:
    """x [T, columns] @ W.T -> [T, rows], where `memory` holds W's tiles as flat bytes."""
    out = empty((len(x), layout.rows))
    multiply_groups(memory, 0, layout, _all_rows(len(x)), quantize_rows(x, layout.code_columns), out)
    return out


@functools.lru_cache(maxsize=16)
def _all_rows(count: int) -> Groups:
    return Groups(np.zeros(1, np.int64), np.array([0, count]), np.arange(count), np.arange(count))


def matmul_per_head(memory: np.ndarray, layout: Layout, heads: int, x: np.ndarray) -> np.ndarray:
    """x [T * heads, columns] -> [T * heads, rows], where each head has its own matrix, one after another."""
    out, groups = empty((len(x), layout.rows)), _rows_by_head(len(x) // heads, heads, layout.nbytes)
    multiply_groups(memory, 0, layout, groups, quantize_rows(x, layout.code_columns), out)
    return out


@functools.lru_cache(maxsize=16)
def _rows_by_head(tokens: int, heads: int, nbytes: int) -> Groups:
    rows = np.arange(tokens * heads).reshape(tokens, heads).T.flatten()
    return Groups(np.arange(heads) * nbytes, np.arange(heads + 1) * tokens, rows, rows)


def multiply_groups(
    memory: np.ndarray, offset: int, layout: Layout | Stack, groups: Groups, x: Activations, out: np.ndarray
) -> None:
    """The products of `groups`, where each matrix lies `offset` bytes after its start."""
    if (x.floats.shape[1], out.shape[1]) != (layout.columns, layout.rows) or x.groups * GROUP < layout.code_columns:
        raise ValueError(f"Shape {x.floats.shape} -> {out.shape} does not fit {layout}.")
    for each, start, first_row in layout.sections:  # several, if a stacked matrix mixes formats
        tasks = tasks_for(len(groups.starts) * each.shape[0], len(groups.sources) * each.nbytes // 16)
        _multiply(tasks, memory, offset + start, _handle(each.precision), *groups, *x[:4], out, first_row, each.rows)


def _handle(precision: str) -> np.ndarray:
    """A format's handle. A dry recording notes the format instead, as a handle would compile its product."""
    if (graph := RECORDING.get()) and graph.dry:
        graph.formats.add(precision)
        return np.zeros(3, np.int64)
    return handle_of(precision)


@step
def _multiply(
    task: int,
    tasks: int,
    memory: np.ndarray,
    offset: int,
    handle: np.ndarray,
    starts: np.ndarray,
    bounds: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    floats: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
    first_row: int,
    rows: int,
) -> None:
    """Lay all the matrices' row blocks end to end, and multiply this task's share of them, measured by cost."""
    tiles, blocks = -(-floats.shape[1] // handle[TILE_COLUMNS]), -(-rows // LANES)
    x = Activations(floats, codes, scales, sums, tiles * handle[TILE_COLUMNS] // GROUP)
    matrices, total, cheapest = min(len(starts), len(bounds) - 1), 0, 1 << 62
    for m in range(matrices):
        cost = _cost(bounds[m + 1] - bounds[m])
        total, cheapest = total + blocks * cost, min(cheapest, cost or cheapest)
    begin, end = _cost_before(task, tasks, total, cheapest), _cost_before(task + 1, tasks, total, cheapest)

    for m in range(matrices):
        cost, at = _cost(bounds[m + 1] - bounds[m]), starts[m] + offset
        for batch in range(bounds[m], bounds[m + 1], BATCH):
            first, last = max(-(-begin // cost), 0), min(-(-end // cost), blocks)
            if first >= last:
                break
            if not 0 <= at <= len(memory) - blocks * tiles * handle[TILE_BYTES]:
                raise ValueError("A matrix lies outside its memory.")
            stop = min(batch + BATCH, bounds[m + 1])
            if not (_within(sources, batch, stop, len(floats)) and _within(targets, batch, stop, len(out))):
                raise ValueError("A row lies outside its array.")
            where = sources[batch:stop], out, targets[batch:stop], first_row, rows
            call_product(handle[ADDRESS], (memory, at, first, last, x, *where))
        begin, end = begin - blocks * cost, end - blocks * cost


@inline
def _cost(tokens: int) -> int:
    """The time that a row block takes, in tokens. Loading its weights costs as much as about four tokens."""
    return tokens + 4 if tokens > 0 else 0


@inline
def _cost_before(task: int, tasks: int, total: int, one_block: int) -> int:
    """Tasks get smaller, down to one block: the first stream through memory, and the last even out the threads."""
    least, left = min(one_block, total // tasks), tasks - task
    return total - left * least - (total - tasks * least) * left * left // (tasks * tasks)


@inline
def _within(indices: np.ndarray, first: int, end: int, limit: int) -> bool:
    good = first >= 0 and end <= len(indices)
    for i in range(first, end if good else first):
        good &= 0 <= indices[i] < limit
    return good
