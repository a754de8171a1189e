"""A small float32 matrix product whose sums stay in registers. Attention uses it for Q @ K.T and for weights @ V.

Each sum is one chain of multiply-adds in the order of j, so its bits do not depend on the block's shape.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import FLOATS, LANES
from laguna_lab.kernels.jit import inline
from .vectors import address, decode, request_line

# By rows in a block: its width in vectors. AVX-512 has registers for sixteen sums; the other ISAs for four.
WIDE = {4: 4, 2: 4} if isa.ISA == "vnni" else {4: 1, 2: 2}


def block_product(rows: int, columns: int) -> Any:
    """add(sums, at, factors, at, matrix, at, count, step, stride, ahead), where each `at` is an index.

    sums[r, 16c : 16c + 16] += factors[r, j] * (the vector that lies j * step + c * stride elements into matrix),
    for j up to `count`. It prefetches `ahead` elements further on.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        def start(n: int) -> isa.Value:
            element = context.get_value_type(signature.args[n].dtype)
            return address(context, builder, signature, args, element, first=n)

        def row_starts(n: int) -> list[isa.Value]:
            width = builder.extract_value(context.make_array(signature.args[n])(context, builder, args[n]).shape, 1)
            return [builder.gep(start(n), [builder.mul(width, width.type(r))]) for r in range(rows)]

        (count, step, stride, ahead), factors, matrix = args[6:], row_starts(2), start(4)
        places = [
            [builder.bitcast(builder.gep(row, [isa.I32(c * LANES)]), FLOATS.as_pointer()) for c in range(columns)]
            for row in row_starts(0)
        ]
        sums = [[cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in row] for row in places]
        with cgutils.for_range(builder, count) as loop:
            vectors = []
            for c in range(columns):
                offset = builder.add(builder.mul(loop.index, step), builder.mul(stride, stride.type(c)))
                place = builder.gep(matrix, [offset])
                request_line(builder, builder.gep(place, [ahead]))
                vectors.append(decode(context, builder, place, signature.args[4].dtype))
            for row, row_sums in zip(factors, sums, strict=True):
                factor = isa.splat(builder, builder.load(builder.gep(row, [loop.index])))
                for vector, total in zip(vectors, row_sums, strict=True):
                    builder.store(isa.multiply_add(builder, vector, factor, builder.load(total)), total)
        for row_places, row_sums in zip(places, sums, strict=True):
            for place, total in zip(row_places, row_sums, strict=True):
                builder.store(builder.load(total), place, align=4)

    return intrinsic(
        lambda _, sums, a, factors, b, matrix, c, count, step, stride, ahead: (
            types.void(sums, a, factors, b, matrix, c, *[types.intp] * 4),
            codegen,
        )
    )


_TALL = 8 if isa.ISA == "vnni" else 4
_add_tall, _add_one = block_product(_TALL, 1), block_product(1, 1)


@inline
def add_columns(sums: np.ndarray, column: int, factors: np.ndarray, first: int, matrix: np.ndarray) -> None:
    """sums[:, column : column + 16] += factors[:, first : first + n] @ matrix, which is [n, 16]."""
    whole = len(sums) // _TALL * _TALL
    for row in range(0, whole, _TALL):
        _add_tall(sums, (row, column), factors, (row, first), matrix, (0, 0), len(matrix), LANES, 0, 0)
    for row in range(whole, len(sums)):
        _add_one(sums, (row, column), factors, (row, first), matrix, (0, 0), len(matrix), LANES, 0, 0)
