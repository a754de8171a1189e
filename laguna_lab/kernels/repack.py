"""Move the codes of a matrix that is already quantized into tiles. Only scales and offsets are rounded, to float16."""

from dataclasses import dataclass

import numpy as np

from .isa import LANES
from .jit import kernel
from .quantize import Rounded
from .tiles import BITS, GROUP, OFFSET_INT4, SCALE_BYTES, Layout
from .vectors import element, full, load, sum_lanes


@dataclass(frozen=True)
class Codes:
    """weight = value * scale + offset, with a scale and any offset for each 32 columns."""

    values: np.ndarray  # int8 [rows, columns]. Four-bit ones are -8..7, or with offsets 0..15
    scales: np.ndarray  # float32 [rows, groups]
    offsets: np.ndarray | None = None

    def floats(self) -> np.ndarray:
        group = np.arange(self.values.shape[1]) // GROUP
        weights = self.values * self.scales[:, group]
        return weights if self.offsets is None else weights + self.offsets[:, group]


def repack(pieces: list[Codes], precision: str) -> Rounded:
    """The pieces' rows follow one another, and `precision` must hold their codes. This runs on the calling thread."""
    arrays = [_arrays(piece, precision == OFFSET_INT4) for piece in pieces]
    values, *numbers = arrays[0] if len(arrays) == 1 else map(np.concatenate, zip(*arrays, strict=True))
    blocks, groups, tile_bytes = Layout(values.shape[0], values.shape[1], precision).shape
    if any(each.shape != (len(values), groups) for each in numbers):
        raise ValueError(f"Scales of shape {numbers[0].shape} do not fit codes of shape {values.shape}.")
    values = _padded(values, blocks * LANES, groups * GROUP)
    exact = _padded(np.stack(numbers), blocks * LANES, groups)

    tiles = np.empty((blocks, groups, tile_bytes), np.uint8)
    _move_codes(values.view(np.uint32), BITS[precision], 0x08080808 * (len(numbers) == 1), tiles.view(np.uint32))
    halves = exact.astype(np.float16)
    for place, each in zip((slice(LANES), slice(-LANES, None)), halves, strict=False):
        tiles.view(np.float16)[:, :, place] = each.reshape(blocks, LANES, groups).transpose(0, 2, 1)
    return Rounded(tiles, *_measure(values, exact, halves.astype(np.float32)))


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
def _move_codes(words: np.ndarray, bits: int, flip: int, tiles: np.ndarray) -> None:
    """Four neighbouring codes always stay together, so they move as one word. `flip` adds 8 to signed nibbles."""
    for row in range(len(words)):
        for group in range(tiles.shape[1]):
            eight, lane = words[row, 8 * group :], tiles[row // LANES, group, SCALE_BYTES // 4 + row % LANES :]
            if bits == 8:
                for i in range(8):
                    lane[LANES * i] = eight[i]
            else:
                for i in range(4):
                    low, high = (eight[2 * i] ^ flip) & 0x0F0F0F0F, (eight[2 * i + 1] ^ flip) & 0x0F0F0F0F
                    lane[LANES * i] = low | high << 4


@kernel()
def _measure(values: np.ndarray, exact: np.ndarray, rounded: np.ndarray) -> tuple[float, float]:
    """The sums that `Rounded` holds. exact, rounded: [1 or 2, rows, groups], scales and then any offsets."""
    error = size = 0.0
    for row in range(len(values)):
        errors, squares = full(0), full(0)
        for group in range(exact.shape[2]):
            scale, offset, offset_change = element(exact, (0, row, group)), np.float32(0), np.float32(0)
            scale_change = element(rounded, (0, row, group)) - scale
            if len(exact) == 2:
                offset = element(exact, (1, row, group))
                offset_change = element(rounded, (1, row, group)) - offset
            for half in range(2):
                value = load(values, (row, group * GROUP + half * LANES))
                w, change = value * scale + offset, value * scale_change + offset_change
                errors, squares = errors + change * change, squares + w * w
        error, size = error + sum_lanes(errors), size + sum_lanes(squares)
    return error, size
