"""Integer weights with a float16 scale for each 32 columns, multiplied with int8 activations.

A tile is 16 rows by 32 columns:

    int4  16 float16 scales, then [4, 16 rows, 4] bytes. Byte [i, r, j] holds column 8i + j in its low nibble and
          column 8i + 4 + j in its high nibble. weight = (nibble - 8) * scale[r]
    int4+offset
          the same, then 16 float16 offsets. weight = nibble * scale[r] + offset[r]
    int8  16 float16 scales, then [8, 16 rows, 4] signed bytes. Byte [i, r, j] is column 4i + j.
          weight = byte * scale[r]
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import LANES, Value
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.simd.vectors import Vector, address, element, full, lane_of, load_halves, prefetcher, vector
from .activations import WHOLE, Activations, GroupInputs
from .repack import repack_codes
from .rounding import round_to_codes
from .weight_format import AHEAD, GROUP, SCALE_BYTES, Format, Product, Rounded


def _format(name: str, bits: int, offsets: bool, holds: tuple[str, ...]) -> Format:
    tile_bytes = SCALE_BYTES + LANES * GROUP * bits // 8 + SCALE_BYTES * offsets
    return Format(
        name=name,
        bits=bits,
        tile_columns=GROUP,
        tile_bytes=tile_bytes,
        product=_product(bits, offsets, tile_bytes),
        unpack=partial(_unpack, bits=bits, offsets=offsets),
        pack=partial(_round_with_offsets if offsets else round_to_codes, bits=bits, tile_bytes=tile_bytes),
        repack=partial(repack_codes, bits=bits, offsets=offsets, tile_bytes=tile_bytes),
        holds=holds,
    )


def _round_with_offsets(matrix: np.ndarray, bits: int, tile_bytes: int) -> Rounded:
    """Quantize as int4, with offsets of -8 scales: for float rows in a matrix whose other rows have offsets."""
    rounded = round_to_codes(matrix, bits, tile_bytes)
    halves = rounded.tiles.view(np.float16)
    halves[:, :, -LANES:] = halves[:, :, :LANES] * -8
    return rounded


def _unpack(tiles: np.ndarray, blocks: np.ndarray, lanes: np.ndarray, bits: int, offsets: bool) -> np.ndarray:
    scales = tiles.view(np.float16)[blocks, :, lanes]  # [n, groups]
    codes = tiles[:, :, SCALE_BYTES:][:, :, : 4 * LANES * bits].reshape(*tiles.shape[:2], bits, LANES, 4)
    codes = codes[blocks, :, :, lanes]  # [n, groups, bits, 4]
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=3) - np.uint8(0 if offsets else 8)
    values = codes.view(np.int8).reshape(*scales.shape, GROUP) * scales.astype(np.float32)[:, :, None]
    if offsets:
        values += tiles.view(np.float16)[blocks, :, lanes - LANES][:, :, None]
    return values


def _product(bits: int, offsets: bool, tile_bytes: int) -> Product:
    """The arguments are constants to the compiler. There is no fused multiply-add, so every CPU gives the same bits."""
    tile_dot, tile_row, prefetch_tile = _tile_dot(bits), _tile_row(bits, offsets), prefetcher(tile_bytes)

    @inline
    def add_tile(a: Vector, memory: np.ndarray, at: int, x: Activations, t: int, g: int) -> Vector:
        prefetch_tile(memory, at + AHEAD)
        (dot,) = tile_dot(memory, (at + SCALE_BYTES,), x.codes, x.sums, (t,), g)
        a += dot * (load_halves(memory, at) * element(x.scales, (t, g)))
        return a + _offsets(memory, at, tile_bytes) * _group_sum(x, t, g) if offsets else a

    @inline
    def one_row(memory: np.ndarray, at: int, other: int, x: Activations, t: int) -> Any:
        a = b = full(0)
        for g in range(x.groups):
            a = add_tile(a, memory, at + g * tile_bytes, x, t, g)
            b = add_tile(b, memory, other + g * tile_bytes, x, t, g)
        return a, b

    @inline
    def two_rows(memory: np.ndarray, at: int, x: Activations, two: Any) -> Any:
        a = b = full(0)
        for g in range(x.groups):
            prefetch_tile(memory, at + AHEAD)
            dots = tile_dot(memory, (at + SCALE_BYTES,), x.codes, x.sums, two, g)
            weight_scales = load_halves(memory, at)
            a += dots[0] * (weight_scales * element(x.scales, (two[0], g)))
            b += dots[1] * (weight_scales * element(x.scales, (two[1], g)))
            if offsets:
                weight_offsets = _offsets(memory, at, tile_bytes)
                a += weight_offsets * _group_sum(x, two[0], g)
                b += weight_offsets * _group_sum(x, two[1], g)
            at += tile_bytes
        return a, b

    @inline
    def add_four(sums: Any, dots: Any, memory: np.ndarray, at: int, x: Activations, four: Any, g: int) -> Any:
        (a, b, c, d), weight_scales = sums, load_halves(memory, at)
        a += dots[0] * (weight_scales * element(x.scales, (four[0], g)))
        b += dots[1] * (weight_scales * element(x.scales, (four[1], g)))
        c += dots[2] * (weight_scales * element(x.scales, (four[2], g)))
        d += dots[3] * (weight_scales * element(x.scales, (four[3], g)))
        if offsets:
            weight_offsets = _offsets(memory, at, tile_bytes)
            a += weight_offsets * _group_sum(x, four[0], g)
            b += weight_offsets * _group_sum(x, four[1], g)
            c += weight_offsets * _group_sum(x, four[2], g)
            d += weight_offsets * _group_sum(x, four[3], g)
        return a, b, c, d

    @inline
    def four_rows(memory: np.ndarray, at: int, x: Activations, four: Any, ahead: int, pace: int) -> Any:
        sums = full(0), full(0), full(0), full(0)
        for g in range(x.groups):
            prefetch_tile(memory, ahead + g * pace)
            dots = tile_dot(memory, (at + SCALE_BYTES,), x.codes, x.sums, four, g)
            sums = add_four(sums, dots, memory, at, x, four, g)
            at += tile_bytes
        return sums

    @inline
    def two_blocks(memory: np.ndarray, at: int, other: int, x: Activations, four: Any, ahead: int, pace: int) -> Any:
        first = second = full(0), full(0), full(0), full(0)
        for g in range(x.groups):
            prefetch_tile(memory, ahead + g * pace)
            here, there = at + g * tile_bytes, other + g * tile_bytes
            dots = tile_dot(memory, (here + SCALE_BYTES, there + SCALE_BYTES), x.codes, x.sums, four, g)
            first = add_four(first, dots[:4], memory, here, x, four, g)
            second = add_four(second, dots[4:], memory, there, x, four, g)
        return first, second

    @inline
    def unpack_group(memory: np.ndarray, at: int, lane: int, g: int) -> Any:
        at += g * tile_bytes
        (a, b), scale = tile_row(memory, at + SCALE_BYTES, lane), lane_of(load_halves(memory, at), lane)
        if offsets:
            offset = lane_of(load_halves(memory, at + tile_bytes - SCALE_BYTES), lane)
            return a * scale + offset, b * scale + offset
        return a * scale, b * scale

    return Product(one_row, two_rows, four_rows, unpack_group, two_blocks=two_blocks if isa.WIDE_REGISTERS else None)


@inline
def _offsets(memory: np.ndarray, at: int, tile_bytes: int) -> Vector:
    """Each row's correction to tile_dot, which takes a weight to be (nibble - 8) * scale: offset + 8 * scale."""
    return load_halves(memory, at + tile_bytes - SCALE_BYTES) + load_halves(memory, at) * 8


@inline
def _group_sum(x: Activations, t: int, group: int) -> np.float32:
    return np.float32(x.sums[t, group, WHOLE]) * x.scales[t, group]


def _four_columns(builder: ir.IRBuilder, first: Value, bits: int, i: int) -> Value:
    """Columns 4i to 4i + 3 of a tile's sixteen rows, a byte for each."""
    packed, high = builder.load(builder.gep(first, [isa.I32(i * bits // 8)]), align=1), i % 2 == 1
    if bits == 8:
        return packed
    return (builder.lshr if high else builder.and_)(packed, isa.constant(isa.BYTES, 4 if high else 15))


def _tile_row(bits: int, offsets: bool) -> Any:
    """tile_row(memory, at, lane): the 32 values of one of a tile's rows, as two vectors."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        weights = partial(_four_columns, builder, address(context, builder, signature, args, isa.BYTES), bits)
        values = isa.one_row_of(builder, weights, 8 if bits == 4 and not offsets else 0, args[2])
        return context.make_tuple(builder, signature.return_type, values)

    return intrinsic(lambda _, memory, at, lane: (types.UniTuple(vector, 2)(memory, types.intp, types.intp), codegen))


def _tile_dot(bits: int) -> Any:
    """tile_dot(memory, tiles, codes, sums, tokens, group): each tile's integer products with one group of each token.

    This binds isa.dot to our arrays: it says how to load weights, activations and their sums.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        memory = context.make_array(signature.args[0])(context, builder, args[0]).data
        places = (builder.gep(memory, [at]) for at in cgutils.unpack_tuple(builder, args[1]))
        x, stored = GroupInputs(context, builder, signature, args), isa.SIGNED if bits == 8 else isa.Stored(8, 15)

        tiles = [partial(_four_columns, builder, builder.bitcast(at, isa.BYTES.as_pointer()), bits) for at in places]
        dots = isa.dot(builder, stored, tiles, x.four_codes, x.sums(range(GROUP)), range(GROUP))
        return context.make_tuple(builder, signature.return_type, [builder.sitofp(dot, isa.FLOATS) for dot in dots])

    def typer(_: Any, memory: Any, tiles: Any, codes: Any, sums: Any, tokens: Any, group: Any) -> Any:
        return types.UniTuple(vector, len(tiles) * len(tokens))(memory, tiles, codes, sums, tokens, types.intp), codegen

    return intrinsic(typer)


INT4 = _format("int4", bits=4, offsets=False, holds=("int4",))
INT4_OFFSET = _format("int4+offset", bits=4, offsets=True, holds=("int4", "int4+offset", "q4_k"))
INT8 = _format("int8", bits=8, offsets=False, holds=("int4", "int8", "q5_0"))
