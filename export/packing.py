"""From the container's tiles to onnxruntime's layouts. Codes are only moved, never requantized."""

from typing import NamedTuple

import numpy as np

from laguna_lab.backends.onnx.exportable import GraphForm
from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import from_tiles
from laguna_lab.kernels.formats.integer import INT4_OFFSET
from laguna_lab.kernels.formats.tiles import Layout
from laguna_lab.kernels.formats.weight_format import GROUP, SCALE_BYTES
from laguna_lab.kernels.isa import LANES

SM80_COLUMNS = 64  # the tensor cores' tile


class Widened(NamedTuple):
    """Rows of a matrix in a GraphForm."""

    codes: np.ndarray  # uint8 [rows, padded columns]. Zero is 8, or 128
    scales: np.ndarray  # float32 [rows, groups]
    minimums: np.ndarray


def widen(tiles: np.ndarray, layout: Layout, form: GraphForm) -> Widened:
    """Unpack all rows of these tiles into `form`, which has at least as many bits as their own format."""
    if kind := BLOCK_TYPES.get(layout.precision):
        parts = from_tiles(kind, tiles, *np.divmod(np.arange(len(tiles) * LANES), LANES))
        codes, zero, scales, minimums = parts.values().view(np.uint8), 0, parts.scales(), parts.minimums()
        if minimums is not None:  # these codes are unsigned, so centre them
            zero = 1 << kind.code_bits - 1
            minimums = minimums - zero * scales
    else:
        codes, zero = tile_codes(tiles, layout), 1 << layout.format.bits - 1
        scales, minimums = tile_scales(tiles), None
        if layout.format is INT4_OFFSET:  # the offsets end a tile
            minimums = -tile_scales(tiles[:, :, -SCALE_BYTES:]) - zero * scales
    groups = -(-layout.columns // form.group)
    own = np.arange(groups) * form.group // (codes.shape[1] // scales.shape[1])  # each group's scale
    codes = codes[:, : groups * form.group] + np.uint8(((1 << form.bits - 1) - zero) % 256)
    minimums = np.zeros((len(codes), groups), np.float32) if minimums is None else minimums[:, own]
    return Widened(codes, scales[:, own], minimums)


def tile_codes(tiles: np.ndarray, layout: Layout) -> np.ndarray:
    """One unsigned code for each weight of an int4 or int8 matrix: [rows, padded columns]."""
    blocks, groups, _ = tiles.shape
    # Four bytes always stay together, so they are moved as one word.
    words: np.ndarray = tiles.view(np.uint32)[:, :, SCALE_BYTES // 4 :][:, :, : layout.format.bits * LANES]
    words = words.reshape(blocks, groups, -1, LANES).transpose(0, 3, 1, 2)  # [row blocks, 16, groups, words]
    if layout.format.bits == 4:
        words = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=-1)
    else:
        words = words ^ 0x80808080
    return np.ascontiguousarray(words).view(np.uint8).reshape(blocks * LANES, groups * GROUP)


def tile_scales(tiles: np.ndarray) -> np.ndarray:
    """float32 [rows, groups]."""
    return tiles.view(np.float16)[:, :, :LANES].transpose(0, 2, 1).astype(np.float32).reshape(-1, tiles.shape[1])


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """The raw layout: row after row, with an even column in the low nibble."""
    return codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4


def pack_sm80(codes: np.ndarray, bits: int) -> np.ndarray:
    """The layout that QMoE reads on CUDA, in the shape of the raw one. Raw bytes there would be silently wrong."""
    rows, columns = codes.shape
    together = 16 // bits  # rows that are interleaved, 64 columns at a time
    # Within each 16 bytes, column 8a + 2b + c goes to place (b, c, a): the order in which a warp's threads want them.
    runs = codes.reshape(-1, together, 4, 2).transpose(0, 2, 3, 1)
    tiles = runs.reshape(rows // together, together, columns // SM80_COLUMNS, SM80_COLUMNS).transpose(0, 2, 1, 3)
    return pack(tiles.reshape(rows, columns), bits)
