"""Products of block types with int8 activations.

For a few tokens, the weights are decoded in registers. A larger batch would repeat that work, so a row block is
first expanded to a byte for each weight, with float scales. Both ways do the same arithmetic, and nothing is rounded.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import Value
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.simd.vectors import address, element, full, prefetcher, vector
from .activations import Activations, GroupInputs
from .block_decoding import ExpandedGroup, PackedGroup
from .block_types import BlockType
from .weight_format import AHEAD, GROUP, Product


def block_product(kind: BlockType) -> Product:
    packed, expanded, expand_group = _dots(kind, PackedGroup), _dots(kind, ExpandedGroup), _expander(kind)
    group_bytes = kind.tile_bytes * GROUP // kind.columns
    prefetch = prefetcher(group_bytes)

    @inline
    def prefetch_group(memory: np.ndarray, at: int, g: int) -> None:
        prefetch(memory, at + g * group_bytes + AHEAD)

    @inline
    def one_row(memory: np.ndarray, at: int, other: int, x: Activations, t: int) -> Any:
        a = b = full(0)
        for g in range(x.groups):
            prefetch_group(memory, at, g)
            a += packed(memory, (at,), x.codes, x.sums, (t,), g)[0] * element(x.scales, (t, g))
            prefetch_group(memory, other, g)
            b += packed(memory, (other,), x.codes, x.sums, (t,), g)[0] * element(x.scales, (t, g))
        return a, b

    @inline
    def one_block(memory: np.ndarray, at: int, x: Activations, t: int) -> Any:
        a = full(0)
        for g in range(x.groups):
            prefetch_group(memory, at, g)
            a += packed(memory, (at,), x.codes, x.sums, (t,), g)[0] * element(x.scales, (t, g))
        return a

    @inline
    def one_row_by_turns(memory: np.ndarray, at: int, other: int, x: Activations, t: int) -> Any:
        """Codebook lookups are bound by compute, and two row blocks at once would spill registers."""
        return one_block(memory, at, x, t), one_block(memory, other, x, t)

    def two_rows_by(group_dots: Any, from_memory: bool) -> Any:
        @inline
        def two_rows(memory: np.ndarray, at: int, x: Activations, two: Any) -> Any:
            a = b = full(0)
            for g in range(x.groups):
                if from_memory:
                    prefetch_group(memory, at, g)
                dots = group_dots(memory, (at,), x.codes, x.sums, two, g)
                a += dots[0] * element(x.scales, (two[0], g))
                b += dots[1] * element(x.scales, (two[1], g))
            return a, b

        return two_rows

    def four_rows_by(group_dots: Any, from_memory: bool) -> Any:
        @inline
        def four_rows(memory: np.ndarray, at: int, x: Activations, four: Any, ahead: int, pace: int) -> Any:
            sums = full(0), full(0), full(0), full(0)
            for g in range(x.groups):
                if from_memory:
                    prefetch(memory, ahead + g * pace)
                sums = _add_four(sums, group_dots(memory, (at,), x.codes, x.sums, four, g), x, four, g)
            return sums

        return four_rows

    @inline
    def two_blocks(scratch: np.ndarray, at: int, other: int, x: Activations, four: Any, ahead: int, pace: int) -> Any:
        first = second = full(0), full(0), full(0), full(0)
        for g in range(x.groups):
            dots = expanded(scratch, (at, other), x.codes, x.sums, four, g)
            first, second = _add_four(first, dots[:4], x, four, g), _add_four(second, dots[4:], x, four, g)
        return first, second

    @inline
    def expand(memory: np.ndarray, at: int, groups: int, scratch: np.ndarray) -> None:
        for g in range(groups):
            prefetch_group(memory, at, g)
            expand_group(memory, at, scratch, 0, g)

    return Product(
        one_row_by_turns if kind.grid else one_row,
        two_rows_by(packed, True),
        four_rows_by(packed, True),
        _unpacker(kind),
        expand=expand,
        two_expanded=two_rows_by(expanded, False),
        four_expanded=four_rows_by(expanded, False),
        expanded_bytes=ExpandedGroup.nbytes(kind),
        expand_from=3 if kind.grid else 15,
        two_blocks=two_blocks if isa.WIDE_REGISTERS else None,
    )


@inline
def _add_four(sums: Any, dots: Any, x: Activations, four: Any, g: int) -> Any:
    return (
        sums[0] + dots[0] * element(x.scales, (four[0], g)),
        sums[1] + dots[1] * element(x.scales, (four[1], g)),
        sums[2] + dots[2] * element(x.scales, (four[2], g)),
        sums[3] + dots[3] * element(x.scales, (four[3], g)),
    )


def _dots(kind: BlockType, reader: type[PackedGroup | ExpandedGroup]) -> Any:
    """dots(memory, starts, codes, sums, tokens, group): one group of each row block, times that of each token."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        memory = context.make_array(signature.args[0])(context, builder, args[0]).data
        starts = cgutils.unpack_tuple(builder, args[1])
        blocks = [reader(builder, kind, builder.gep(memory, [start]), args[5]) for start in starts]
        x, totals = GroupInputs(context, builder, signature, args), list[Value]()
        for sub_block, first in enumerate(range(0, GROUP, kind.sub_block)):
            columns = range(first, first + kind.sub_block)
            x_sums, weights, parts = x.sums(columns), [block.four_columns for block in blocks], []
            dots = iter(isa.dot(builder, isa.stored_as(kind.values), weights, x.four_codes, x_sums, columns))
            for block in blocks:
                scale, minimum = block.scale(sub_block), block.minimum(sub_block) if kind.has_minimums else None
                for x_sum in x_sums:
                    part = builder.fmul(builder.sitofp(next(dots), isa.FLOATS), scale)
                    if minimum is not None:
                        less = builder.fmul(minimum, builder.sitofp(isa.splat(builder, x_sum), isa.FLOATS))
                        part = builder.fsub(part, less)
                    parts.append(part)
            totals = list(map(builder.fadd, totals, parts)) if totals else parts
        return context.make_tuple(builder, signature.return_type, totals)

    def typer(_: Any, memory: Any, starts: Any, codes: Any, sums: Any, tokens: Any, group: Any) -> Any:
        result = types.UniTuple(vector, len(starts) * len(tokens))
        return result(memory, starts, codes, sums, tokens, types.intp), codegen

    return intrinsic(typer)


def _unpacker(kind: BlockType) -> Any:
    """unpack_group(memory, at, lane, group), as a Product has it."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        group, halves = PackedGroup(builder, kind, address(context, builder, signature, args, isa.I8), args[3]), []

        def own(of_all_rows: Value) -> Value:
            return isa.splat(builder, builder.extract_element(of_all_rows, args[2]))

        row = isa.one_row_of(builder, group.four_columns, isa.stored_as(kind.values).zero, args[2])
        for half, values in enumerate(row):
            sub_block = half * isa.LANES // kind.sub_block
            weights = builder.fmul(values, own(group.scale(sub_block)))
            halves.append(builder.fsub(weights, own(group.minimum(sub_block))) if kind.has_minimums else weights)
        return context.make_tuple(builder, signature.return_type, halves)

    def typer(_: Any, memory: Any, at: Any, lane: Any, group: Any) -> Any:
        return types.UniTuple(vector, 2)(memory, *[types.intp] * 3), codegen

    return intrinsic(typer)


def _expander(kind: BlockType) -> Any:
    """expand_group(memory, at, scratch, scratch_at, group)."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        source, target = (address(context, builder, signature, args, isa.I8, first) for first in (0, 2))
        ExpandedGroup(builder, kind, target, args[4]).fill(PackedGroup(builder, kind, source, args[4]))

    def typer(_: Any, memory: Any, at: Any, scratch: Any, scratch_at: Any, group: Any) -> Any:
        return types.void(memory, types.intp, scratch, types.intp, types.intp), codegen

    return intrinsic(typer)
