"""Quantize weights to int4 or int8. A vector holds one column of a tile, so sixteen rows are done at once."""

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline, kernel
from laguna_lab.kernels.simd.vectors import (
    Vector,
    full,
    load,
    maximum,
    minimum,
    rint,
    round_to_half,
    store,
    store_strided,
    sum_lanes,
    where_negative,
)
from .weight_format import GROUP, SCALE_BYTES, Rounded, split_into_tiles


def round_to_codes(matrix: np.ndarray, bits: int, tile_bytes: int) -> Rounded:
    """float32 [rows, columns] -> the tiles that integer.py describes."""
    weights = split_into_tiles(matrix)
    blocks, groups = weights.shape[:2]
    tiles = np.empty((blocks * groups, tile_bytes), np.uint8)
    sums = _quantize(weights.reshape(-1, GROUP, LANES), bits, tiles, tiles.view(np.uint16))
    return Rounded(tiles.reshape(blocks, groups, tile_bytes), matrix.size, *sums)


@kernel("f4[:, :, ::1], i8, u1[:, ::1], u2[:, ::1]")
def _quantize(weights: np.ndarray, bits: int, tiles: np.ndarray, scales: np.ndarray) -> tuple[float, float]:
    error = size = 0.0
    for tile in range(len(tiles)):
        scale = _quantize_tile(weights, tile, bits, tiles, scales)
        low, high = (-8, 7) if bits == 4 else (-127, 127)
        errors, squares, inverse = full(0), full(0), inverse_of(scale)
        for column in range(GROUP):
            w = load(weights, (tile, column, 0))
            change = nearest_code(w * inverse, low, high) * scale - w
            errors, squares = errors + change * change, squares + w * w
        error, size = error + sum_lanes(errors), size + sum_lanes(squares)
    return error, size


@inline
def _quantize_tile(weights: np.ndarray, tile: int, bits: int, tiles: np.ndarray, scales: np.ndarray) -> Vector:
    peak = full(0)  # each row's weight of largest magnitude, with its sign
    for column in range(GROUP):
        w = load(weights, (tile, column, 0))
        peak = where_negative(abs(peak) - abs(w), w, peak)

    if bits == 4:
        scale = round_to_half(_search_scale(weights, tile, peak))
    else:  # tiny float16 scales are coarse: one that is rounded too far down would clip the peak
        scale = round_to_half(abs(peak) / 127)
        scale = where_negative(scale * 127.5 - abs(peak), scale + 2.0**-24, scale)
    store(scales, (tile, 0), scale)

    inverse = inverse_of(scale)
    for i in range(bits):
        for j in range(4):
            if bits == 4:
                low = nearest_code(load(weights, (tile, 8 * i + j, 0)) * inverse, -8, 7) + 8
                high = nearest_code(load(weights, (tile, 8 * i + 4 + j, 0)) * inverse, -8, 7) + 8
                byte = low + high * 16
            else:
                byte = nearest_code(load(weights, (tile, 4 * i + j, 0)) * inverse, -127, 127)
            store_strided(tiles, (tile, SCALE_BYTES + 4 * LANES * i + j), byte, 4, LANES)
    return scale


@inline
def _search_scale(weights: np.ndarray, tile: int, peak: Vector) -> Vector:
    """Try mapping the peak to -7, -7.25, ... -9. Fit a scale to each set of codes by least squares; keep the best."""
    best_scale, best_gain = full(0), full(0)
    for attempt in range(9):
        inverse = inverse_of(peak) * (-7 - attempt / 4)
        cross, squares = full(0), full(0)
        for column in range(GROUP):
            w = load(weights, (tile, column, 0))
            code = nearest_code(w * inverse, -8, 7)
            cross += w * code
            squares += code * code
        scale = cross / maximum(squares, 1)
        gain = scale * cross  # squared error = sum(w**2) - gain
        best_scale = where_negative(best_gain - gain, scale, best_scale)
        best_gain = maximum(best_gain, gain)
    return best_scale


@inline
def inverse_of(scale: Vector) -> Vector:
    return where_negative(abs(scale) - 1e-30, 0, 1 / scale)


@inline
def nearest_code(value: Vector, low: int, high: int) -> Vector:
    return rint(minimum(maximum(value, low), high))
