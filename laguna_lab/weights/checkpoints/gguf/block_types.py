"""GGUF's K and IQ types, taken apart into the fields of kernels/formats/block_types.py. No number changes.

Each function takes uint8 [rows, blocks, bytes of a block], and gives arrays [rows, entries].
"""

from collections.abc import Callable

import numpy as np

from laguna_lab.kernels.formats.repack import unpack_nibbles

BlockFields = dict[str, np.ndarray]


def _cut(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """A block's members, each as [rows, its bytes in all blocks]."""
    members = np.split(blocks, np.cumsum(sizes)[:-1], axis=2)
    return [np.ascontiguousarray(each).reshape(len(blocks), -1) for each in members]


def _bits(data: np.ndarray, width: int, run: int = 1) -> np.ndarray:
    """Each `run` bytes hold so many entries in their lowest `width` bits, the next so many above those, and so on."""
    if width == 4 and run in (1, 8, 16, 32, 64):
        return unpack_nibbles(data, run).view(np.uint8)
    if width == run == 1:
        return np.unpackbits(data, axis=1, bitorder="little")
    runs = data.reshape(len(data), -1, run)
    return (np.stack([runs >> shift for shift in range(0, 8, width)], axis=2) & (1 << width) - 1).reshape(len(data), -1)


def _signs(sevens: np.ndarray) -> np.ndarray:
    """Seven sign bits stand for eight: the last makes the number of minus signs even."""
    sevens = (sevens & 127).astype(np.uint8).reshape(len(sevens), -1)
    return _bits(sevens | np.bitwise_count(sevens) << 7, 1)


def _signs_and_scales(words: np.ndarray) -> BlockFields:
    """A uint32 for 32 weights: four times seven sign bits, and then a scale."""
    sevens = words[:, :, None] >> np.arange(0, 28, 7, dtype=np.uint32)
    return {"codes": _signs(sevens), "scales": (words >> 28).astype(np.uint8)}


def _scales_and_minimums(units: np.ndarray, twelve: np.ndarray) -> BlockFields:
    """Of Q4_K and Q5_K: two float16 units, and eight pairs of six bits in twelve bytes."""
    from gguf.quants import Q4_K

    scales, minimums = (each.reshape(len(twelve), -1) for each in Q4_K.get_scale_min(twelve.reshape(-1, 12)))
    halves = units.view("<f2")
    return {"units": halves[:, ::2], "minimum_units": halves[:, 1::2], "scales": scales, "minimums": minimums}


def _q2_k(blocks: np.ndarray) -> BlockFields:
    pairs, codes, unit, minimum_unit = _cut(blocks, 16, 64, 2, 2)
    units = {"units": unit.view("<f2"), "minimum_units": minimum_unit.view("<f2")}
    return {**units, "scales": pairs & 15, "minimums": pairs >> 4, "codes": _bits(codes, 2, 32)}


def _q3_k(blocks: np.ndarray) -> BlockFields:
    high, low, low_scales, high_scales, unit = _cut(blocks, 32, 64, 8, 4, 2)
    scales = _bits(low_scales, 4, 8) | _bits(high_scales, 2, 4) << 4
    return {"units": unit.view("<f2"), "scales": scales, "codes": _bits(low, 2, 32) | _bits(high, 1, 32) << 2}


def _q4_k(blocks: np.ndarray) -> BlockFields:
    units, twelve, codes = _cut(blocks, 4, 12, 128)
    return {**_scales_and_minimums(units, twelve), "codes": _bits(codes, 4, 32)}


def _q5_k(blocks: np.ndarray) -> BlockFields:
    units, twelve, high, low = _cut(blocks, 4, 12, 32, 128)
    return {**_scales_and_minimums(units, twelve), "codes": _bits(low, 4, 32) | _bits(high, 1, 32) << 4}


def _q6_k(blocks: np.ndarray) -> BlockFields:
    low, high, signed, unit = _cut(blocks, 128, 64, 16, 2)
    return {"units": unit.view("<f2"), "scales": signed ^ 128, "codes": _bits(low, 4, 64) | _bits(high, 2, 32) << 4}


def _iq4_nl(blocks: np.ndarray) -> BlockFields:
    unit, codes = _cut(blocks, 2, 16)
    return {"units": unit.view("<f2"), "codes": _bits(codes, 4, 16)}


def _iq4_xs(blocks: np.ndarray) -> BlockFields:
    unit, high, low, codes = _cut(blocks, 2, 2, 4, 128)
    return {"units": unit.view("<f2"), "scales": _bits(low, 4) | _bits(high, 2) << 4, "codes": _bits(codes, 4, 16)}


def _nvfp4(blocks: np.ndarray) -> BlockFields:
    """Its unit is a tensor of its own. GGUF reads a scale without its sign bit, and E4M3's NaN as 0."""
    scales, codes = _cut(blocks, 4, 32)
    return {"scales": np.where(scales == 127, 0, scales & 127), "codes": _bits(codes, 4, 8)}


def _iq3_s(blocks: np.ndarray) -> BlockFields:
    unit, low, high, signs, scales = _cut(blocks, 2, 64, 8, 32, 4)
    indices = low | _bits(high, 1).astype(np.uint16) << 8
    return {"units": unit.view("<f2"), "scales": _bits(scales, 4), "indices": indices, "codes": _bits(signs, 1)}


def _iq3_xxs(blocks: np.ndarray) -> BlockFields:
    unit, indices, words = _cut(blocks, 2, 64, 32)
    return {"units": unit.view("<f2"), "indices": indices, **_signs_and_scales(words.view("<u4"))}


def _iq2_s(blocks: np.ndarray) -> BlockFields:
    unit, low, signs, high, scales = _cut(blocks, 2, 32, 32, 8, 8)
    indices = low | _bits(high, 2).astype(np.uint16) << 8
    return {"units": unit.view("<f2"), "scales": _bits(scales, 4), "indices": indices, "codes": _bits(signs, 1)}


def _iq2_xs(blocks: np.ndarray) -> BlockFields:
    unit, pairs, scales = _cut(blocks, 2, 64, 8)
    both = pairs.view("<u2")
    return {"units": unit.view("<f2"), "scales": _bits(scales, 4), "indices": both & 511, "codes": _signs(both >> 9)}


def _iq2_xxs(blocks: np.ndarray) -> BlockFields:
    unit, pairs = _cut(blocks, 2, 64)
    indices, words = _cut(pairs.reshape(len(pairs), -1, 8), 4, 4)
    return {"units": unit.view("<f2"), "indices": indices, **_signs_and_scales(words.view("<u4"))}


# By GGUF's name: the format that holds it, and the function that takes it apart.
BLOCK_READERS: dict[str, tuple[str, Callable[[np.ndarray], BlockFields]]] = {
    "Q2_K": ("q2_k", _q2_k),
    "Q3_K": ("int3", _q3_k),
    "Q4_K": ("q4_k", _q4_k),
    "Q5_K": ("q5_k", _q5_k),
    "Q6_K": ("int6", _q6_k),
    "IQ4_NL": ("iq4_nl", _iq4_nl),
    "IQ4_XS": ("iq4_xs", _iq4_xs),
    "NVFP4": ("nvfp4", _nvfp4),
    "IQ3_S": ("iq3_s", _iq3_s),
    "IQ3_XXS": ("iq3_xxs", _iq3_xxs),
    "IQ2_S": ("iq2_s", _iq2_s),
    "IQ2_XS": ("iq2_xs", _iq2_xs),
    "IQ2_XXS": ("iq2_xxs", _iq2_xxs),
}
