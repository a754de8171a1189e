"""Products of block types with int8 activations.

For a few tokens, the weights are decoded in registers. A larger batch would repeat that work, so a row block is
first expanded to a byte for each weight, with float scales. Both ways do the same arithmetic, and nothing is rounded.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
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
            a += packed(memory, at, x.codes, x.sums, (t,), g)[0] * element(x.scales, (t, g))
            prefetch_group(memory, other, g)
            b += packed(memory, other, x.codes, x.sums, (t,), g)[0] * element(x.scales, (t, g))
        return a, b

    @inline
    def one_block(memory: np.ndarray, at: int, x: Activations, t: int) -> Any:
        a = full(0)
        for g in range(x.groups):
            prefetch_group(memory, at, g)
            a += packed(memory, at, x.codes, x.sums, (t,), g)[0] * element(x.scales, (t, g))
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
                dots = group_dots(memory, at, x.codes, x.sums, two, g)
                a += dots[0] * element(x.scales, (two[0], g))
                b += dots[1] * element(x.scales, (two[1], g))
            return a, b

        return two_rows

    def four_rows_by(group_dots: Any, from_memory: bool) -> Any:
        @inline
        def four_rows(memory: np.ndarray, at: int, x: Activations, four: Any, ahead: int, pace: int) -> Any:
            a = b = c = d = full(0)
            for g in range(x.groups):
                if from_memory:
                    prefetch(memory, ahead + g * pace)
                dots = group_dots(memory, at, x.codes, x.sums, four, g)
                a += dots[0] * element(x.scales, (four[0], g))
                b += dots[1] * element(x.scales, (four[1], g))
                c += dots[2] * element(x.scales, (four[2], g))
                d += dots[3] * element(x.scales, (four[3], g))
            return a, b, c, d

        return four_rows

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
    )


def _dots(kind: BlockType, reader: type[PackedGroup | ExpandedGroup]) -> Any:
    """dots(memory, at, codes, sums, tokens, group): for each token, a group's weights times its activations' codes."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        weights = reader(builder, kind, address(context, builder, signature, args, isa.I8), args[5])
        x, totals = GroupInputs(context, builder, signature, args), list[Value]()
        for sub_block, first in enumerate(range(0, GROUP, kind.sub_block)):
            columns = range(first, first + kind.sub_block)
            x_sums, scale = x.sums(columns), weights.scale(sub_block)
            dots = isa.dot(builder, isa.stored_as(kind.values), [weights.four_columns], x.four_codes, x_sums, columns)
            parts = [builder.fmul(builder.sitofp(dot, isa.FLOATS), scale) for dot in dots]
            if kind.has_minimums:
                minimum = weights.minimum(sub_block)
                sums = (builder.sitofp(isa.splat(builder, each), isa.FLOATS) for each in x_sums)
                parts = [builder.fsub(part, builder.fmul(minimum, n)) for part, n in zip(parts, sums, strict=True)]
            totals = list(map(builder.fadd, totals, parts)) if totals else parts
        return context.make_tuple(builder, signature.return_type, totals)

    def typer(_: Any, memory: Any, at: Any, codes: Any, sums: Any, tokens: Any, group: Any) -> Any:
        return types.UniTuple(vector, len(tokens))(memory, types.intp, codes, sums, tokens, types.intp), codegen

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
