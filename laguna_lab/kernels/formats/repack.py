"""Move the codes of a matrix that is already quantized into tiles. Only scales and offsets are rounded, to float16."""

from dataclasses import dataclass

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import kernel
from laguna_lab.kernels.simd.vectors import full, load, round_to_half, store, sum_lanes
from .weight_format import GROUP, SCALE_BYTES, Rounded, pad_to


@dataclass(frozen=True)
class Codes:
    """Rows of a quantized matrix: weight = value * scale + offset, with a scale and any offset for 32 columns."""

    values: np.ndarray  # int8 [rows, columns]. Four-bit ones are -8..7, or with offsets 0..15
    scales: np.ndarray  # float32 [rows, groups]
    offsets: np.ndarray | None = None

    def in_groups(self) -> "Codes":
        return self

    def floats(self) -> np.ndarray:
        group = np.arange(self.values.shape[1]) // GROUP
        weights = self.values * self.scales[:, group]
        return weights if self.offsets is None else weights + self.offsets[:, group]


def repack_codes(pieces: list[Codes], bits: int, offsets: bool, tile_bytes: int) -> Rounded:
    """Concatenate the pieces' rows into the tiles that integer.py describes. Runs on the calling thread."""
    arrays = [_arrays(piece.in_groups(), offsets) for piece in pieces]
    values, *numbers = arrays[0] if len(arrays) == 1 else map(np.concatenate, zip(*arrays, strict=True))
    blocks, groups = -(-values.shape[0] // LANES), -(-values.shape[1] // GROUP)
    if any(each.shape != (len(values), groups) for each in numbers):
        raise ValueError(f"Scales of shape {numbers[0].shape} do not fit codes of shape {values.shape}.")
    values = pad_to(values, blocks * LANES, groups * GROUP)
    tiles = np.empty((blocks, groups, tile_bytes), np.uint8)
    _move_codes(values.view(np.uint32), bits, 0 if offsets else 0x08080808, tiles.view(np.uint32))
    exact = pad_to(np.stack(numbers), blocks * LANES, groups)
    return Rounded(tiles, *_move_scales(values, exact, tiles.view(np.uint16)))


def _arrays(codes: Codes, with_offsets: bool) -> tuple[np.ndarray, ...]:
    if codes.offsets is not None:
        return codes.values, codes.scales, codes.offsets
    if with_offsets:
        return codes.values + np.int8(8), codes.scales, codes.scales * -8
    return codes.values, codes.scales


@kernel()  # no signatures here: few runs need these, so they are compiled on first use
def _move_codes(words: np.ndarray, bits: int, flip: int, tiles: np.ndarray) -> None:
    """Four neighbouring codes always stay together, so they move as one word. `flip` adds 8 to signed nibbles."""
    for block in range(len(tiles)):
        for group in range(tiles.shape[1]):
            for lane in range(LANES):
                row, at = block * LANES + lane, SCALE_BYTES // 4 + lane
                if bits == 8:
                    for i in range(8):
                        tiles[block, group, at + LANES * i] = words[row, 8 * group + i]
                else:
                    for i in range(4):
                        low, high = words[row, 8 * group + 2 * i] ^ flip, words[row, 8 * group + 2 * i + 1] ^ flip
                        tiles[block, group, at + LANES * i] = low & 0x0F0F0F0F | (high & 0x0F0F0F0F) << 4


@kernel()
def _move_scales(values: np.ndarray, exact: np.ndarray, tiles: np.ndarray) -> tuple[int, float, float]:
    """Store scales and any offsets, exact [1 or 2, rows, groups], as float16. Returns the error, as in `Rounded`."""
    numbers, changes = np.zeros((2, LANES), np.float32), np.zeros((2, LANES), np.float32)
    weights, error, size = 0, 0.0, 0.0
    for block in range(len(tiles)):
        errors, squares = full(0), full(0)
        for group in range(tiles.shape[1]):
            for which in range(len(exact)):
                for lane in range(LANES):
                    numbers[which, lane] = exact[which, block * LANES + lane, group]
                sixteen = load(numbers, (which, 0))
                store(tiles, (block, group, which * (tiles.shape[2] - LANES)), sixteen)
                store(changes, (which, 0), round_to_half(sixteen) - sixteen)
            for lane in range(LANES):
                if changes[0, lane] != 0 or changes[1, lane] != 0:  # NaN and infinity count
                    weights += GROUP
                    for half in range(2):
                        value = load(values, (block * LANES + lane, group * GROUP + half * LANES))
                        w = value * numbers[0, lane] + numbers[1, lane]
                        change = value * changes[0, lane] + changes[1, lane]
                        errors, squares = errors + change * change, squares + w * w
        error, size = error + sum_lanes(errors), size + sum_lanes(squares)
    return weights, error, size
