"""Each format's product as machine code of its own, compiled when a model first needs it.

Kernels call it by its address. So they are compiled once for all formats, and no one waits for a format they never use.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from .activations import ACTIVATIONS, Activations
from .formats import FORMATS
from .isa import LANES, Value
from .jit import inline, kernel
from .vectors import full, store_upto
from .weight_format import GROUP

ADDRESS, TILE_COLUMNS, TILE_BYTES, QUANTIZED = range(4)  # the places in a handle

_INDICES, _FLOATS = types.int64[::1], types.float32[:, ::1]
_ARGUMENTS = types.uint8[::1], types.int64, types.int64, types.int64, ACTIVATIONS, _INDICES, _FLOATS, _INDICES


@functools.cache
def handle_of(name: str) -> np.ndarray:
    """int64 [4]: all that a kernel has to know of a format."""
    form, compiled = FORMATS[name], _compile(name)
    compiled.compile(_ARGUMENTS)
    code = compiled.overloads[_ARGUMENTS]
    address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
    return np.array([address, form.tile_columns, form.tile_bytes, form.quantized], np.int64)


@inline
def row_block_bytes(handle: np.ndarray, columns: int) -> int:
    """The size of sixteen rows of a matrix."""
    return -(-columns // handle[TILE_COLUMNS]) * handle[TILE_BYTES]


@intrinsic
def call_product(_: Any, address: Any, arguments: Any) -> Any:
    """call_product(handle[ADDRESS], the arguments of `product` below, as a tuple)."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        convention = context.call_conv
        function = builder.inttoptr(args[0], convention.get_function_type(types.none, _ARGUMENTS).as_pointer())
        values = [builder.extract_value(args[1], i) for i in range(len(_ARGUMENTS))]
        status, result = convention.call_function(builder, function, types.none, _ARGUMENTS, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return result

    return types.none(types.int64, types.Tuple(_ARGUMENTS)), codegen


def _compile(name: str) -> Any:
    """What this closure holds is part of its key on the disk, so it holds the format's name and not its functions."""
    form = FORMATS[name]
    tile_columns, tile_bytes, expanded_bytes = form.tile_columns, form.tile_bytes, form.product.expanded_bytes
    expand_from = form.product.expand_from

    def product(
        memory: np.ndarray,
        start: int,
        first_block: int,
        end_block: int,
        x: Activations,
        sources: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray,
    ) -> None:
        """out[targets[i]] = x[sources[i]] @ W.T, for some row blocks of the W that is at memory[start:]."""
        tiles, rows, last = -(-x.floats.shape[1] // tile_columns), out.shape[1], len(sources) - 1
        groups, expands = tiles * tile_columns // GROUP, len(sources) >= expand_from
        scratch = memory
        if expands:
            scratch = np.empty(groups * expanded_bytes + 64, np.uint8)
            scratch = scratch[-np.int64(scratch.ctypes.data) % 64 :]  # from the start of a cache line
        for block in range(first_block, end_block):
            at, row = start + block * tiles * tile_bytes, block * LANES
            if expands:
                _step(name, "expand", (memory, at, groups, scratch))
            for i in range(0, last + 1, 4):
                j, k, n = min(i + 1, last), min(i + 2, last), min(i + 3, last)  # the last row may be taken again
                four = sources[i], sources[j], sources[k], sources[n]
                if expands:
                    a, b, c, d = _step(name, "four_expanded", (scratch, 0, x, four))
                elif i == last:
                    a = b = c = d = _step(name, "one_row", (memory, at, x, four[0]))
                elif j == last:
                    a, b = _step(name, "two_rows", (memory, at, x, four[:2]))
                    c = d = b
                else:
                    a, b, c, d = _step(name, "four_rows", (memory, at, x, four))
                store_upto(out, (targets[i], row), a, rows - row)
                if i < last:
                    store_upto(out, (targets[j], row), b, rows - row)
                    store_upto(out, (targets[k], row), c, rows - row)
                    store_upto(out, (targets[n], row), d, rows - row)

    product.__qualname__ = f"product_{name.replace('+', '_')}"  # a file of its own, as two processes may add to one
    return kernel()(product)


def _step(name: str, step: str, arguments: tuple) -> Any:
    """Call one of the functions of a format's `Product`. In a kernel, the two names must be constants."""
    return getattr(FORMATS[name].product, step)(*arguments)


@overload(_step, prefer_literal=True, jit_options={"forceinline": True, "_nrt": False})
def _step_in_a_kernel(name, step, arguments):  # type: ignore[no-untyped-def]  # numba compares the two signatures
    if function := getattr(FORMATS[name.literal_value].product, step.literal_value):
        return lambda name, step, arguments: function(*arguments)
    return lambda name, step, arguments: (full(0), full(0), full(0), full(0))  # a format that never expands
