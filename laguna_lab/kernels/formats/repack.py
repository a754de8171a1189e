"""Move the codes of a matrix that is already quantized into tiles. Only scales and offsets are rounded, to float16."""

from dataclasses import dataclass

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import kernel
from laguna_lab.kernels.simd.vectors import full, load, round_to_half, store, sum_lanes
from .weight_format import GROUP, SCALE_BYTES, Rounded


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
    """The pieces' rows, in order, as tiles of format_int.py that can hold their codes. Runs on the calling thread."""
    arrays = [_arrays(piece.in_groups(), offsets) for piece in pieces]
    values, *numbers = arrays[0] if len(arrays) == 1 else map(np.concatenate, zip(*arrays, strict=True))
    blocks, groups = -(-values.shape[0] // LANES), -(-values.shape[1] // GROUP)
    if any(each.shape != (len(values), groups) for each in numbers):
        raise ValueError(f"Scales of shape {numbers[0].shape} do not fit codes of shape {values.shape}.")
    values = _padded(values, blocks * LANES, groups * GROUP)
    tiles = np.empty((blocks, groups, tile_bytes), np.uint8)
    _move_codes(values.view(np.uint32), bits, 0 if offsets else 0x08080808, tiles.view(np.uint32))
    exact = _padded(np.stack(numbers), blocks * LANES, groups)
    return Rounded(tiles, *_move_scales(values, exact, tiles.view(np.uint16)))


def unpack_nibbles(data: np.ndarray, run: int, zero: int = 0) -> np.ndarray:
    """uint8 [rows, n] -> int8 [rows, 2n], less `zero`. Each `run` bytes hold so many values low, and the next high."""
    out = np.empty((len(data), 2 * data.shape[1]), np.int8)
    data = np.ascontiguousarray(data).reshape(-1)
    if run == 1:
        _unpack_bytes(data, zero, out.reshape(-1))
    else:
        _unpack_words(data.view(np.int64), run // 8, zero, out.reshape(-1).view(np.int64))
    return out


def _arrays(codes: Codes, with_offsets: bool) -> tuple[np.ndarray, ...]:
    if codes.offsets is not None:
        return codes.values, codes.scales, codes.offsets
    return (
        (codes.values + np.int8(8), codes.scales, codes.scales * -8) if with_offsets else (codes.values, codes.scales)
    )


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if array.shape[-2:] != (rows, columns):
        array = np.pad(
            array, [(0, 0)] * (array.ndim - 2) + [(0, rows - array.shape[-2]), (0, columns - array.shape[-1])]
        )
    return np.ascontiguousarray(array)


@kernel()  # no signatures here: few runs need these, so they are compiled on first use
def _unpack_bytes(data: np.ndarray, zero: int, out: np.ndarray) -> None:
    for i in range(len(data)):
        out[2 * i], out[2 * i + 1] = (data[i] & 15) - zero, (data[i] >> 4) - zero


@kernel()
def _unpack_words(words: np.ndarray, run: int, zero: int, out: np.ndarray) -> None:
    """Eight bytes at a time. Adding 128 - zero and flipping that top bit subtracts, with no borrow between bytes."""
    ones = 0x0101010101010101
    low, add, top = 15 * ones, (128 - zero) * ones, ones << 7
    for i in range(len(words)):
        at = i + (i & -run)  # a run is a power of two long. Unsigned indices need no test for a negative one
        out[np.uint64(at)] = ((words[i] & low) + add) ^ top
        out[np.uint64(at + run)] = ((words[i] >> 4 & low) + add) ^ top


@kernel()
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
    """exact: [1 or 2, rows, groups], scales and then any offsets. Only the groups that this changes are measured."""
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
                        w, change = (
                            value * numbers[0, lane] + numbers[1, lane],
                            value * changes[0, lane] + changes[1, lane],
                        )
                        errors, squares = errors + change * change, squares + w * w
        error, size = error + sum_lanes(errors), size + sum_lanes(squares)
    return weights, error, size
