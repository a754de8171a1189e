"""Weights that are not rounded. A tile is float32 [32 columns, 16 rows], and the activations stay float32 too."""

from typing import Any

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.simd.vectors import (
    full,
    lane_numbers,
    lane_of,
    load_floats,
    multiply_add,
    prefetch,
    where_negative,
)
from .activations import Activations
from .weight_format import AHEAD, GROUP, Format, Product, Rounded, split_into_tiles

COLUMN_BYTES = 4 * LANES


def _pack(matrix: np.ndarray) -> Rounded:
    weights = split_into_tiles(matrix)
    return Rounded(weights.view(np.uint8).reshape(*weights.shape[:2], GROUP * COLUMN_BYTES))


def _unpack(tiles: np.ndarray, blocks: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    return tiles.view(np.float32).reshape(*tiles.shape[:2], GROUP, LANES)[blocks, :, :, lanes]


@inline
def _one_row(memory: np.ndarray, at: int, other: int, x: Activations, t: int) -> Any:
    a = b = full(0)
    for column in range(x.floats.shape[1]):
        prefetch(memory, at + COLUMN_BYTES * column + AHEAD)
        prefetch(memory, other + COLUMN_BYTES * column + AHEAD)
        a = multiply_add(load_floats(memory, at + COLUMN_BYTES * column), x.floats[t, column], a)
        b = multiply_add(load_floats(memory, other + COLUMN_BYTES * column), x.floats[t, column], b)
    return a, b


@inline
def _two_rows(memory: np.ndarray, at: int, x: Activations, two: Any) -> Any:
    a = b = full(0)
    for column in range(x.floats.shape[1]):
        w = load_floats(memory, at + COLUMN_BYTES * column)
        a = multiply_add(w, x.floats[two[0], column], a)
        b = multiply_add(w, x.floats[two[1], column], b)
    return a, b


@inline
def _four_rows(memory: np.ndarray, at: int, x: Activations, four: Any, ahead: int, pace: int) -> Any:
    a = b = c = d = full(0)
    for column in range(x.floats.shape[1]):
        w = load_floats(memory, at + COLUMN_BYTES * column)
        a = multiply_add(w, x.floats[four[0], column], a)
        b = multiply_add(w, x.floats[four[1], column], b)
        c = multiply_add(w, x.floats[four[2], column], c)
        d = multiply_add(w, x.floats[four[3], column], d)
    return a, b, c, d


@inline
def _unpack_group(memory: np.ndarray, at: int, lane: int, g: int) -> Any:
    a = b = full(0)
    for i in range(LANES):
        here, elsewhere = at + COLUMN_BYTES * (GROUP * g + i), 0 - abs(lane_numbers() - i)
        a = where_negative(elsewhere, a, lane_of(load_floats(memory, here), lane))
        b = where_negative(elsewhere, b, lane_of(load_floats(memory, here + COLUMN_BYTES * LANES), lane))
    return a, b


F32 = Format(
    name="f32",
    bits=32,
    tile_columns=GROUP,
    tile_bytes=GROUP * COLUMN_BYTES,
    product=Product(_one_row, _two_rows, _four_rows, _unpack_group),
    unpack=_unpack,
    pack=_pack,
    quantized=False,
)
