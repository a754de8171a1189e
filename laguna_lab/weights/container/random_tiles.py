"""Tiles of random weights in any format, for synth.py. They are drawn as bytes, so nothing has to be rounded."""

import functools
import math

import numpy as np

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes, BlockType, to_tiles
from laguna_lab.kernels.formats.integer import INT4_OFFSET
from laguna_lab.kernels.formats.quantize import quantize
from laguna_lab.kernels.formats.tiles import Layout, round_up, unpack_rows
from laguna_lab.kernels.formats.weight_format import SCALE_BYTES
from laguna_lab.kernels.isa import LANES

CODE_SPREAD = {"int4": 4.6, "int4+offset": 4.6, "int8": 74}  # the standard deviation of random codes


def noise(layout: Layout, random: np.random.Generator, gain: float) -> np.ndarray:
    """A matrix that makes its input larger by about `gain`."""
    spread = gain / math.sqrt(layout.columns)
    if not layout.format.quantized:
        return (random.standard_normal(layout.nbytes // 4, np.float32) * spread).view(np.uint8).reshape(layout.shape)
    return _under_one_scale(layout, random, spread / _spread(layout.precision))


def flips(layout: Layout, random: np.random.Generator) -> np.ndarray:
    """Bits to flip in each row block of `noise`, which make it another matrix of the same kind."""
    bits = random.integers(256, size=layout.shape[1:], dtype=np.uint8)
    if not layout.format.quantized:
        bits.view(np.uint32)[:] &= 1 << 31  # only signs
    else:
        bits[:, : kind.fields["codes"].start if (kind := BLOCK_TYPES.get(layout.precision)) else SCALE_BYTES] = 0
        if layout.format is INT4_OFFSET:
            bits[:, -SCALE_BYTES:] = 0
    return bits


def plant(tiles: np.ndarray, layout: Layout, row: int, column: int, block: np.ndarray) -> None:
    """Write `block` into the matrix, at a row that is a multiple of 16 and a column that is one of 32."""
    width, kind = layout.format.tile_columns, BLOCK_TYPES.get(layout.precision)
    first, end = column // width, round_up(column + block.shape[1], width) // width
    covered = tiles[row // LANES :][: -(-len(block) // LANES), first:end]
    if kind:  # its tiles are wider than the block, and what else they hold stays
        own = Layout(len(block), (end - first) * width, layout.precision)
        around = unpack_rows(covered.copy(), own, np.arange(len(block)))
        around[:, column - first * width :][:, : block.shape[1]] = block
        block = around
    covered[:] = _with_minimums(kind, block) if kind and kind.minimum_bits else quantize(block, layout.precision)


def _under_one_scale(layout: Layout, random: np.random.Generator, scale: float) -> np.ndarray:
    tiles = random.bit_generator.random_raw(layout.nbytes // 8).view(np.uint8).reshape(layout.shape)
    signs = np.resize([1, -1], (layout.shape[1], 1))  # codes do not average 0, and that must not add up along a row
    scales = signs * np.full(LANES, scale)
    if not (kind := BLOCK_TYPES.get(layout.precision)):
        tiles[:, :, :SCALE_BYTES] = scales.astype(np.float16).view(np.uint8)
        if layout.format is INT4_OFFSET:
            tiles[:, :, -SCALE_BYTES:] = (-8 * scales).astype(np.float16).view(np.uint8)
        return tiles
    for name, factor in (("units", 1), ("minimum_units", 2 ** (kind.code_bits - 1))):
        if field := kind.fields.get(name):
            tiles[:, :, field.start : field.stop] = (scales * factor).astype(f"f{field.bits // 8}").view(np.uint8)
    if kind.scale_form == "e4m3":
        tiles[:, :, kind.fields["scales"].start : kind.fields["scales"].stop] &= 127
    return tiles


@functools.cache
def _spread(precision: str) -> float:
    """The RMS of random weights under a scale of 1."""
    if precision in CODE_SPREAD:
        return CODE_SPREAD[precision]
    layout = Layout(64, 1024, precision)
    weights = unpack_rows(_under_one_scale(layout, np.random.default_rng(0), 1), layout, np.arange(layout.rows))
    return math.sqrt(np.square(weights, dtype=np.float64).mean())


def _with_minimums(kind: BlockType, matrix: np.ndarray) -> np.ndarray:
    """The plainest rounding to q4_k or q5_k, with the minimum fixed at half the range."""
    half, most, rows = 2 ** (kind.code_bits - 1), 2**kind.scale_bits - 1, len(matrix)
    groups = matrix.reshape(rows, -1, kind.columns // kind.sub_block, kind.sub_block)
    steps = np.abs(groups).max(axis=3) / (half - 1)  # [rows, blocks, sub-blocks]
    units = np.maximum(steps.max(axis=2, keepdims=True) / most, 2.0**-24).astype(np.float16)
    scales = np.ceil(steps / units).clip(1, most)
    codes = (np.rint(groups / (scales * units)[..., None]) + half).clip(0, 2 * half - 1)
    fields = {"scales": scales, "minimums": scales, "codes": codes}
    fields = {name: each.reshape(rows, -1).astype(np.uint8) for name, each in fields.items()}
    fields |= {"units": units[:, :, 0], "minimum_units": units[:, :, 0] * half}
    return to_tiles([BlockCodes(kind, matrix.shape[1], fields)]).tiles
