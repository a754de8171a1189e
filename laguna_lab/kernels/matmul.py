"""Matrix products: int4 or int8 weights against int8 activations, and exact float32.

One kernel serves a dense matrix and a whole layer of experts. It takes several matrices of one layout, each with the
rows of x that it is to multiply, and shares all of that work among the threads in a single launch.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from . import isa
from .isa import LANES, Value
from .jit import FEW_ROWS, inline, kernel, workers
from .tiles import GROUP, OFFSET_INT4, SCALE_BYTES, TILE_BYTES, Layout
from .vectors import (
    address,
    full,
    load_floats,
    load_halves,
    load_upto,
    max_lane,
    maximum,
    multiply_add,
    prefetch,
    rint,
    store,
    store_upto,
    sum_lanes,
    take_ticket,
    vector,
)

BATCH = 64  # rows of x that stay in the CPU's cache while the weights pass by
AHEAD = 4096  # how many bytes ahead of the product the weights are requested from memory
SHARE_BYTES = 256 << 10  # the least weights that are worth a share of their own
# A kernel knows a precision by the size of its tiles.
INT4, OFFSET, INT8, F32 = (TILE_BYTES[name] for name in ("int4", OFFSET_INT4, "int8", "f32"))


def matmul(memory: np.ndarray, layout: Layout, x: np.ndarray) -> np.ndarray:
    """x [T, columns] @ W.T -> [T, rows], where `memory` holds W's tiles as flat bytes."""
    if x.shape[1] != layout.columns:
        raise ValueError(f"Shape {x.shape} does not fit {layout}.")
    out = np.empty((len(x), layout.rows), np.float32)
    _matmul(memory, layout.shape[2], x, out, workers())
    return out


@kernel("u1[::1], i8[::1], i8, i8[::1], f4[:, ::1], i8[::1], f4[:, ::1], i8[::1], i8", parallel=True)
def multiply_groups(
    memory: np.ndarray,
    starts: np.ndarray,
    tile: int,
    bounds: np.ndarray,
    x: np.ndarray,
    sources: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray,
    workers: int,
) -> None:
    """out[targets[i]] = x[sources[i]] @ W[m].T for bounds[m] <= i < bounds[m + 1]; W[m] is at memory[starts[m]:]."""
    tokens, groups = len(x), -(-x.shape[1] // GROUP)
    blocks, block_bytes = -(-out.shape[1] // LANES), groups * tile
    if not (within(starts, len(memory) - blocks * block_bytes + 1) and within(bounds, len(sources) + 1)):
        raise ValueError("A matrix lies outside its memory.")
    if not (within(sources, tokens) and within(targets, len(out)) and len(sources) == len(targets)):
        raise ValueError("A row lies outside its array.")

    codes, scales, sums = room_for_codes(tokens, x.shape[1])
    if tile != F32:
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
        share = take_ticket(tickets, 0)
        while share < shares:
            _work(share, shares, memory, starts, tile, bounds, x, codes, scales, sums, sources, out, targets)
            share = take_ticket(tickets, 0)


@kernel("u1[::1], i8, f4[:, ::1], f4[:, ::1], i8")
def _matmul(memory: np.ndarray, tile: int, x: np.ndarray, out: np.ndarray, workers: int) -> None:
    rows, bounds = np.arange(len(x)), np.arange(2) * len(x)
    multiply_groups(memory, bounds[:1], tile, bounds, x, rows, out, rows, workers)


@kernel()
def room_for_codes(tokens: int, columns: int) -> tuple:
    """Rounded activations: int8 codes [T, groups, 32], and each group's scale and sum of codes [T, groups]."""
    groups = -(-columns // GROUP)
    codes = np.empty((tokens, groups, GROUP), np.int8)
    return codes, np.empty((tokens, groups), np.float32), np.empty((tokens, groups), np.int32)


@inline
def multiply_row(memory: np.ndarray, at: int, tile: int, rounded: tuple, t: int, out: np.ndarray, target: int) -> None:
    """out[target] = (row t of the rounded activations) @ W.T, on this thread alone. W is at memory[at:]."""
    codes, scales, sums = rounded
    for row in range(0, out.shape[1], LANES):
        store_upto(out, (target, row), _one(memory, at, tile, codes, scales, sums, t), out.shape[1] - row)
        at += codes.shape[1] * tile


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
def quantize_token(x: np.ndarray, token: int, codes: np.ndarray, scales: np.ndarray, sums: np.ndarray) -> None:
    """Each group of 32 activations becomes int8 codes within +-127 and a float32 scale."""
    for group in range(codes.shape[1]):
        column = group * GROUP
        a = load_upto(x, (token, column), x.shape[1] - column)
        b = load_upto(x, (token, column + LANES), x.shape[1] - column - LANES)
        scale = max(max_lane(maximum(abs(a), abs(b))), np.float32(1e-30)) / np.float32(127)  # zeros need a scale too
        inverse = np.float32(1) / scale
        a, b = rint(a * inverse), rint(b * inverse)
        store(codes, (token, group, 0), a)
        store(codes, (token, group, LANES), b)
        total = sum_lanes(a + b)
        finite = total == total  # codes cannot hold a NaN, so the scale carries it on to the logits
        scales[token, group] = scale if finite else total
        sums[token, group] = total if finite else 0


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
    tile: int,
    bounds: np.ndarray,
    x: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    sums: np.ndarray,
    sources: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Lay all the matrices' row blocks end to end, and do one of `shares` equal parts of their cost."""
    rows = out.shape[1]
    blocks, block_bytes = -(-rows // LANES), codes.shape[1] * tile
    matrices = min(len(starts), len(bounds) - 1)
    total = 0
    for m in range(matrices):
        total += blocks * _cost(bounds[m + 1] - bounds[m])
    begin, end = total * share // shares, total * (share + 1) // shares

    for m in range(matrices):
        cost = _cost(bounds[m + 1] - bounds[m])
        for batch in range(bounds[m], bounds[m + 1], BATCH):
            last = min(batch + BATCH, bounds[m + 1]) - 1
            for block in range(max(-(-begin // cost), 0), min(-(-end // cost), blocks)):
                at, row = starts[m] + block * block_bytes, block * LANES
                for i in range(batch, last + 1, 4):
                    if i == last:
                        t = sources[i]
                        a = (
                            _one_f32(memory, at, x, t)
                            if tile == F32
                            else _one(memory, at, tile, codes, scales, sums, t)
                        )
                        store_upto(out, (targets[i], row), a, rows - row)
                        continue
                    j, k, n = i + 1, min(i + 2, last), min(i + 3, last)  # two or three rows: repeat the last
                    four = sources[i], sources[j], sources[k], sources[n]
                    if tile == F32:
                        a, b, c, d = _four_f32(memory, at, x, four)
                    else:
                        a, b, c, d = _four(memory, at, tile, codes, scales, sums, four)
                    store_upto(out, (targets[i], row), a, rows - row)
                    store_upto(out, (targets[j], row), b, rows - row)
                    store_upto(out, (targets[k], row), c, rows - row)
                    store_upto(out, (targets[n], row), d, rows - row)
        begin, end = begin - blocks * cost, end - blocks * cost


# Sixteen outputs for one token, and for four that share each load of the weights. The arithmetic is the same, step
# for step, and has no fused multiply-add: that is why every batch size, and every CPU, gives the same bits.


@inline
def _one(memory: np.ndarray, at: int, tile: int, codes: Any, scales: Any, sums: Any, t: int) -> Any:
    a = full(0)
    for g in range(codes.shape[1]):
        (dot,) = _tile_dot(memory, at, tile, codes, sums, (t,), g)
        a += dot * (load_halves(memory, at) * scales[t, g])
        if tile == OFFSET:
            a += _offsets(memory, at) * _group_sum(scales, sums, t, g)
        at += tile
    return a


@inline
def _four(memory: np.ndarray, at: int, tile: int, codes: Any, scales: Any, sums: Any, four: Any) -> Any:
    a = b = c = d = full(0)
    for g in range(codes.shape[1]):
        dots = _tile_dot(memory, at, tile, codes, sums, four, g)
        weight_scales = load_halves(memory, at)
        a += dots[0] * (weight_scales * scales[four[0], g])
        b += dots[1] * (weight_scales * scales[four[1], g])
        c += dots[2] * (weight_scales * scales[four[2], g])
        d += dots[3] * (weight_scales * scales[four[3], g])
        if tile == OFFSET:
            offsets = _offsets(memory, at)
            a += offsets * _group_sum(scales, sums, four[0], g)
            b += offsets * _group_sum(scales, sums, four[1], g)
            c += offsets * _group_sum(scales, sums, four[2], g)
            d += offsets * _group_sum(scales, sums, four[3], g)
        at += tile
    return a, b, c, d


@inline
def _offsets(memory: np.ndarray, at: int) -> Any:
    """What each weight of a row has beyond the (nibble - 8) * scale that _tile_dot takes it for."""
    return load_halves(memory, at + INT4) + load_halves(memory, at) * 8


@inline
def _group_sum(scales: np.ndarray, sums: np.ndarray, t: int, group: int) -> np.float32:
    return np.float32(sums[t, group]) * scales[t, group]


@inline
def _one_f32(memory: np.ndarray, at: int, x: np.ndarray, t: int) -> Any:
    a = full(0)
    for column in range(x.shape[1]):
        prefetch(memory, at + 4 * LANES * column + AHEAD)
        a = multiply_add(load_floats(memory, at + 4 * LANES * column), x[t, column], a)
    return a


@inline
def _four_f32(memory: np.ndarray, at: int, x: np.ndarray, four: Any) -> Any:
    a = b = c = d = full(0)
    for column in range(x.shape[1]):
        w = load_floats(memory, at + 4 * LANES * column)
        a = multiply_add(w, x[four[0], column], a)
        b = multiply_add(w, x[four[1], column], b)
        c = multiply_add(w, x[four[2], column], c)
        d = multiply_add(w, x[four[3], column], d)
    return a, b, c, d


@inline
def _tile_dot(memory: np.ndarray, at: int, tile: int, codes: Any, sums: Any, tokens: Any, group: int) -> Any:
    """For each of `tokens`, the integer products of the tile at `at` with one group of its activations."""
    if tile != INT8:
        for line in range(5):
            prefetch(memory, at + AHEAD + 64 * line)
        return _dot_int4(memory, at + SCALE_BYTES, codes, sums, tokens, group)
    for line in range(9):
        prefetch(memory, at + AHEAD + 64 * line)
    return _dot_int8(memory, at + SCALE_BYTES, codes, sums, tokens, group)


def _dot(bits: int) -> Any:
    """Bind isa.dot to our arrays: tell it how to load weights, activations and their sums."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        first = address(context, builder, signature, args, isa.BYTES)
        tokens, zero = cgutils.unpack_tuple(builder, args[4]), args[5].type(0)

        def int32_at(argument: int, *index: Value) -> Value:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            place = cgutils.get_item_pointer(context, builder, signature.args[argument], array, index)
            return builder.bitcast(place, isa.I32.as_pointer())

        def weights(i: int) -> Value:
            packed = builder.load(builder.gep(first, [isa.I32(i * bits // 8)]), align=1)
            if bits == 8:
                return packed
            high = i % 2 == 1
            return (builder.lshr if high else builder.and_)(packed, isa.constant(isa.BYTES, 4 if high else 15))

        def x(token: int, i: int) -> Value:
            return builder.load(builder.gep(int32_at(2, tokens[token], args[5], zero), [isa.I32(i)]), align=1)

        dots = isa.dot(builder, bits, weights, x, [builder.load(int32_at(3, token, args[5])) for token in tokens])
        return context.make_tuple(builder, signature.return_type, [builder.sitofp(dot, isa.FLOATS) for dot in dots])

    def typer(_: Any, memory: Any, at: Any, codes: Any, sums: Any, tokens: Any, group: Any) -> Any:
        return types.UniTuple(vector, len(tokens))(memory, types.intp, codes, sums, tokens, types.intp), codegen

    return intrinsic(typer)


_dot_int4, _dot_int8 = _dot(4), _dot(8)
