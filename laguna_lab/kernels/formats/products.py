"""Each format's product as machine code of its own, compiled when a model first needs it.

Kernels call a product through its address. So they are compiled once for all formats, and unused formats never are.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from laguna_lab.kernels.isa import LANES, Value
from laguna_lab.kernels.jit import inline, kernel
from laguna_lab.kernels.simd.vectors import store, store_upto
from .activations import ACTIVATIONS, Activations
from .table import FORMATS
from .weight_format import AHEAD, GROUP

ADDRESS, TILE_COLUMNS, TILE_BYTES = range(3)  # indices into a handle
TWO_BLOCKS_FROM = 10  # more rows of x than this are bound by arithmetic, and no longer by memory

_INT, _INDICES, _FLOATS = types.int64, types.int64[::1], types.float32[:, ::1]
ARGUMENTS = types.uint8[::1], _INT, _INT, _INT, ACTIVATIONS, _INDICES, _FLOATS, _INDICES, _INT, _INT


@functools.cache
def handle_of(name: str) -> np.ndarray:
    """int64 [3]: all that a kernel has to know of a format."""
    form, compiled = FORMATS[name], product_of(name)
    compiled.compile(ARGUMENTS)
    code = compiled.overloads[ARGUMENTS]
    address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
    return np.array([address, form.tile_columns, form.tile_bytes], np.int64)


@intrinsic
def call_product(_: Any, address: Any, arguments: Any) -> Any:
    """call_product(handle[ADDRESS], the arguments of `product` below, as a tuple)."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        convention = context.call_conv
        function = builder.inttoptr(args[0], convention.get_function_type(types.none, ARGUMENTS).as_pointer())
        values = [builder.extract_value(args[1], i) for i in range(len(ARGUMENTS))]
        status, result = convention.call_function(builder, function, types.none, ARGUMENTS, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return result

    return types.none(types.int64, types.Tuple(ARGUMENTS)), codegen


@functools.cache
def product_of(name: str) -> Any:
    """The product kernel of a format. The format's sizes and functions are compile-time constants."""
    form = FORMATS[name]
    tile_columns, tile_bytes, expanded_bytes = form.tile_columns, form.tile_bytes, form.product.expanded_bytes
    one_row, two_rows, four_rows = form.product.one_row, form.product.two_rows, form.product.four_rows
    expand, four_expanded, expand_from = form.product.expand, form.product.four_expanded, form.product.expand_from
    two_expanded, two_blocks = form.product.two_expanded, form.product.two_blocks

    def product(
        memory: np.ndarray,
        start: int,
        first_block: int,
        end_block: int,
        x: Activations,
        sources: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray,
        first_row: int,
        rows: int,
    ) -> None:
        """out[targets[i], first_row:] = x[sources[i]] @ W.T, for some row blocks of the W that is at memory[start:]."""
        groups, tiles, last = x.groups, x.groups * GROUP // tile_columns, len(sources) - 1
        expands = len(sources) >= expand_from
        if last == 0:
            half = (end_block - first_block) // 2
            for block in range(first_block, first_block + half):
                at, other = start + block * tiles * tile_bytes, start + (block + half) * tiles * tile_bytes
                a, b = one_row(memory, at, other, x, sources[0])
                store(out, (targets[0], first_row + block * LANES), a)
                store_upto(out, (targets[0], first_row + (block + half) * LANES), b, rows - (block + half) * LANES)
            first_block += 2 * half
        scratch, pace = memory, -(-tile_bytes * GROUP // tile_columns // max((last + 2) // 4, 1))
        expanded_size = groups * expanded_bytes  # of a row block
        if expand is not None and expands:
            scratch = np.empty(2 * expanded_size + 64, np.uint8)
            scratch = scratch[-np.int64(scratch.ctypes.data) % 64 :]  # from the start of a cache line
        in_pairs = last >= TWO_BLOCKS_FROM and (expand is None or expands)
        while two_blocks is not None and in_pairs and first_block + 1 < end_block:
            at, size, row = start + first_block * tiles * tile_bytes, tiles * tile_bytes, first_block * LANES
            if expand is not None:
                expand(memory, at, groups, scratch)
                expand(memory, at + size, groups, scratch[expanded_size:])
                at, size = 0, expanded_size
            for i in range(0, last + 1, 4):
                ahead = at + 2 * (size + i // 4 * groups * pace)
                a, b = two_blocks(scratch, at, at + size, x, _four_from(sources, i), ahead, 2 * pace)
                _store_four(out, _four_from(targets, i), first_row + row, a, LANES)
                _store_four(out, _four_from(targets, i), first_row + row + LANES, b, rows - row - LANES)
            first_block += 2
        for block in range(first_block, end_block):
            at, row = start + block * tiles * tile_bytes, block * LANES
            if expand is not None and expands:
                expand(memory, at, groups, scratch)
            for i in range(0, last + 1, 4):
                # Each pass over this row block prefetches a part of the next, to keep the memory bus busy.
                ahead = at + tiles * tile_bytes + i // 4 * groups * pace if last > 3 else at + AHEAD
                four = _four_from(sources, i)
                if two_expanded is not None and expands and last - i < 2:
                    a, b = two_expanded(scratch, 0, x, four[:2])
                    sums = a, b, b, b
                elif four_expanded is not None and expands:
                    sums = four_expanded(scratch, 0, x, four, 0, 0)
                elif last - i < 2:
                    a, b = two_rows(memory, at, x, four[:2])
                    sums = a, b, b, b
                else:
                    sums = four_rows(memory, at, x, four, ahead, pace)
                _store_four(out, _four_from(targets, i), first_row + row, sums, rows - row)

    product.__qualname__ = f"product_{name.replace('+', '_')}"  # the name of its file on disk
    return kernel()(product)


@inline
def _four_from(indices: np.ndarray, i: int) -> tuple[int, int, int, int]:
    """Four indices from the ith on, padded with repeats of the last."""
    last = len(indices) - 1
    return indices[i], indices[min(i + 1, last)], indices[min(i + 2, last)], indices[min(i + 3, last)]


@inline
def _store_four(out: np.ndarray, four: tuple[int, int, int, int], column: int, sums: Any, count: int) -> None:
    store_upto(out, (four[0], column), sums[0], count)
    store_upto(out, (four[1], column), sums[1], count)
    store_upto(out, (four[2], column), sums[2], count)
    store_upto(out, (four[3], column), sums[3], count)
