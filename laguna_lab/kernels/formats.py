"""The table of weight formats. A new format is a file `format_*.py` that makes a `Format`, and a line here.

A kernel knows a format by its number, which is its place in the table. No file stores that number.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .format_f32 import F32
from .format_int import INT4, INT4_OFFSET, INT8
from .isa import Value
from .jit import inline

TABLE = (  # narrowest first: where a layer's experts need different formats, all get the last of those
    INT4,
    INT4_OFFSET,
    INT8,
    F32,
)
FORMATS = {each.name: each for each in TABLE}

# The table's columns as kernels see them, by a format's number.
TILE_COLUMNS = np.array([each.tile_columns for each in TABLE])
TILE_BYTES = np.array([each.tile_bytes for each in TABLE])
QUANTIZED = np.array([each.quantized for each in TABLE])


@inline
def is_format(number: int) -> bool:
    return 0 <= number < len(TILE_BYTES)


@inline
def row_block_bytes(number: int, columns: int) -> int:
    """The size of sixteen rows of a matrix."""
    return -(-columns // TILE_COLUMNS[number]) * TILE_BYTES[number]


def _by_number(functions: list[Callable[..., Any]]) -> Any:
    """call(number, memory, at, x, rows) is functions[number](memory, at, x, rows), for use in a kernel.

    numba cannot keep a kernel on disk if it calls through a list. So this writes a switch, with a case for each.
    """

    def typer(typing: Any, number: Any, memory: Any, at: Any, x: Any, rows: Any) -> Any:
        kinds = [typing.resolve_value_type(function) for function in functions]
        cases = [typing.resolve_function_type(kind, (memory, types.intp, x, rows), {}) for kind in kinds]

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
            result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type), zfill=True)
            end = builder.append_basic_block()
            switch = builder.switch(args[0], end)
            for place, (kind, case) in enumerate(zip(kinds, cases, strict=True)):
                switch.add_case(place, block := builder.append_basic_block())
                builder.position_at_end(block)
                builder.store(context.get_function(kind, case)(builder, args[1:]), result)
                builder.branch(end)
            builder.position_at_end(end)
            return builder.load(result)

        return cases[0].return_type(types.intp, *cases[0].args), codegen

    return intrinsic(typer)


# Each runs along a whole row block, so the format is decided outside the inner loop.
one_row = _by_number([each.product.one_row for each in TABLE])
two_rows = _by_number([each.product.two_rows for each in TABLE])
four_rows = _by_number([each.product.four_rows for each in TABLE])
