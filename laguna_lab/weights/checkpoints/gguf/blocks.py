"""Unpacks GGUF's quantized types into codes and scales, with no loss. The gguf package dequantizes the other types.

Each type's function takes uint8 [rows, blocks, bytes of a block]. For a block type, it gives the fields of
kernels/formats/block_types.py, each as an array [rows, entries].
"""

from collections.abc import Callable

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.weights.checkpoints.checkpoint import UNROUNDED, SourceWeight, TensorReader, TensorRows, floats
from laguna_lab.weights.checkpoints.tensors import TensorInfo, unpack_bits

BlockFields = dict[str, np.ndarray]


def _cut(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Split blocks into their struct members, each as [rows, that member's bytes in all blocks]."""
    members = np.split(blocks, np.cumsum(sizes)[:-1], axis=2)
    items = (each.view(f"V{each.shape[2]}").copy() for each in members)  # faster than copying byte by byte
    return [each.view(np.uint8).reshape(len(blocks), -1) for each in items]


def _q4_0(blocks: np.ndarray) -> Codes:
    scale, codes = _cut(blocks, 2, 16)
    return Codes(unpack_bits(codes, 4, 16).view(np.int8) - 8, floats(scale, "F16"))


def _q4_1(blocks: np.ndarray) -> Codes:
    scale, offset, codes = _cut(blocks, 2, 2, 16)
    return Codes(unpack_bits(codes, 4, 16).view(np.int8), floats(scale, "F16"), floats(offset, "F16"))


def _q8_0(blocks: np.ndarray) -> Codes:
    scale, codes = _cut(blocks, 2, 32)
    return Codes(codes.view(np.int8), floats(scale, "F16"))


def _signs(sevens: np.ndarray) -> np.ndarray:
    """Seven sign bits stand for eight: the last makes the number of minus signs even."""
    sevens = (sevens & 127).astype(np.uint8).reshape(len(sevens), -1)
    return unpack_bits(sevens | np.bitwise_count(sevens) << 7, 1)


def _signs_and_scales(words: np.ndarray) -> BlockFields:
    """A uint32 for 32 weights: four times seven sign bits, and then a scale."""
    sevens = words[:, :, None] >> np.arange(0, 28, 7, dtype=np.uint32)
    return {"codes": _signs(sevens), "scales": (words >> 28).astype(np.uint8)}


def _scales_and_minimums(units: np.ndarray, twelve: np.ndarray) -> BlockFields:
    """Unpack the header of Q4_K and Q5_K: two float16 units, and eight 6-bit (scale, minimum) pairs in 12 bytes."""
    from gguf.quants import Q4_K

    scales, minimums = (each.reshape(len(twelve), -1) for each in Q4_K.get_scale_min(twelve.reshape(-1, 12)))
    halves = units.view("<f2")
    return {"units": halves[:, ::2], "minimum_units": halves[:, 1::2], "scales": scales, "minimums": minimums}


def _q2_k(blocks: np.ndarray) -> BlockFields:
    pairs, codes, unit, minimum_unit = _cut(blocks, 16, 64, 2, 2)
    units = {"units": unit.view("<f2"), "minimum_units": minimum_unit.view("<f2")}
    return {**units, "scales": pairs & 15, "minimums": pairs >> 4, "codes": unpack_bits(codes, 2, 32)}


def _q3_k(blocks: np.ndarray) -> BlockFields:
    high, low, low_scales, high_scales, unit = _cut(blocks, 32, 64, 8, 4, 2)
    scales = unpack_bits(low_scales, 4, 8) | unpack_bits(high_scales, 2, 4) << 4
    codes = unpack_bits(low, 2, 32) | unpack_bits(high, 1, 32) << 2
    return {"units": unit.view("<f2"), "scales": scales, "codes": codes}


def _q4_k(blocks: np.ndarray) -> BlockFields:
    units, twelve, codes = _cut(blocks, 4, 12, 128)
    return {**_scales_and_minimums(units, twelve), "codes": unpack_bits(codes, 4, 32)}


def _q5_k(blocks: np.ndarray) -> BlockFields:
    units, twelve, high, low = _cut(blocks, 4, 12, 32, 128)
    return {**_scales_and_minimums(units, twelve), "codes": unpack_bits(low, 4, 32) | unpack_bits(high, 1, 32) << 4}


def _q6_k(blocks: np.ndarray) -> BlockFields:
    low, high, signed, unit = _cut(blocks, 128, 64, 16, 2)
    codes = unpack_bits(low, 4, 64) | unpack_bits(high, 2, 32) << 4
    return {"units": unit.view("<f2"), "scales": signed ^ 128, "codes": codes}


def _q5_0(blocks: np.ndarray) -> BlockFields:
    unit, high, low = _cut(blocks, 2, 4, 16)
    return {"units": unit.view("<f2"), "codes": unpack_bits(low, 4, 16) | unpack_bits(high, 1) << 4}


def _q5_1(blocks: np.ndarray) -> BlockFields:
    unit, offset, high, low = _cut(blocks, 2, 2, 4, 16)
    codes = unpack_bits(low, 4, 16) | unpack_bits(high, 1) << 4
    return {"units": unit.view("<f2"), "minimum_units": -offset.view("<f2"), "codes": codes}


def _iq4_nl(blocks: np.ndarray) -> BlockFields:
    unit, codes = _cut(blocks, 2, 16)
    return {"units": unit.view("<f2"), "codes": unpack_bits(codes, 4, 16)}


def _iq4_xs(blocks: np.ndarray) -> BlockFields:
    unit, high, low, codes = _cut(blocks, 2, 2, 4, 128)
    scales = unpack_bits(low, 4) | unpack_bits(high, 2) << 4
    return {"units": unit.view("<f2"), "scales": scales, "codes": unpack_bits(codes, 4, 16)}


def _nvfp4(blocks: np.ndarray) -> BlockFields:
    """NVFP4's unit is a separate tensor. GGUF ignores a scale's sign bit, and reads E4M3's NaN as 0."""
    scales, codes = _cut(blocks, 4, 32)
    return {"scales": np.where(scales == 127, 0, scales & 127), "codes": unpack_bits(codes, 4, 8)}


def _mxfp4(blocks: np.ndarray) -> BlockFields:
    """MXFP4 has no unit, so ours is 1. It is NaN if a scale is, since the kernels do not know E8M0's NaN."""
    scales, codes = _cut(blocks, 1, 16)
    tiles = -(-32 * scales.shape[1] // BLOCK_TYPES["mxfp4"].columns)
    units = np.full((len(scales), tiles), np.nan if scales.max() == 255 else 1, np.float16)
    return {"units": units, "scales": scales, "codes": unpack_bits(codes, 4, 16)}


def _iq3_s(blocks: np.ndarray) -> BlockFields:
    unit, low, high, signs, scales = _cut(blocks, 2, 64, 8, 32, 4)
    indices = low | unpack_bits(high, 1).astype(np.uint16) << 8
    codes = unpack_bits(signs, 1)
    return {"units": unit.view("<f2"), "scales": unpack_bits(scales, 4), "indices": indices, "codes": codes}


def _iq3_xxs(blocks: np.ndarray) -> BlockFields:
    unit, indices, words = _cut(blocks, 2, 64, 32)
    return {"units": unit.view("<f2"), "indices": indices, **_signs_and_scales(words.view("<u4"))}


def _iq2_s(blocks: np.ndarray) -> BlockFields:
    unit, low, signs, high, scales = _cut(blocks, 2, 32, 32, 8, 8)
    indices = low | unpack_bits(high, 2).astype(np.uint16) << 8
    codes = unpack_bits(signs, 1)
    return {"units": unit.view("<f2"), "scales": unpack_bits(scales, 4), "indices": indices, "codes": codes}


def _iq2_xs(blocks: np.ndarray) -> BlockFields:
    unit, pairs, scales = _cut(blocks, 2, 64, 8)
    both = pairs.view("<u2")
    codes = _signs(both >> 9)
    return {"units": unit.view("<f2"), "scales": unpack_bits(scales, 4), "indices": both & 511, "codes": codes}


def _iq2_xxs(blocks: np.ndarray) -> BlockFields:
    unit, pairs = _cut(blocks, 2, 64)
    indices, words = _cut(pairs.reshape(len(pairs), -1, 8), 4, 4)
    return {"units": unit.view("<f2"), "indices": indices, **_signs_and_scales(words.view("<u4"))}


def _iq1_s(blocks: np.ndarray) -> BlockFields:
    """A uint16 for 32 weights: four times an index's top three bits, and a scale with the delta's sign."""
    unit, low, words = _cut(blocks, 2, 32, 16)
    words = words.view("<u2")
    high = (words[:, :, None] >> np.arange(0, 12, 3, dtype=np.uint16) & 7).reshape(low.shape)
    return {"units": unit.view("<f2"), "scales": words >> 12, "indices": low | high << 8}


def _iq1_m(blocks: np.ndarray) -> BlockFields:
    """A uint16 for 64 weights: four scales of three bits, and a quarter of the unit's bits."""
    low, high, words = _cut(blocks, 32, 16, 8)
    words = words.view("<u2").reshape(len(blocks), -1, 4)
    unit = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=2)
    scales = (words[..., None] >> np.arange(0, 12, 3, dtype=np.uint16) & 7).reshape(len(blocks), -1)
    return {"units": unit.view("<f2"), "scales": scales, "indices": low | unpack_bits(high, 4).astype(np.uint16) << 8}


# By GGUF type: our format for it, and the function that unpacks its fields.
BLOCK_READERS: dict[str, tuple[str, Callable[[np.ndarray], Codes | BlockFields]]] = {
    "Q4_0": ("int4", _q4_0),
    "Q4_1": ("int4+offset", _q4_1),
    "Q5_0": ("q5_0", _q5_0),
    "Q5_1": ("q5_1", _q5_1),
    "Q8_0": ("int8", _q8_0),
    "Q2_K": ("q2_k", _q2_k),
    "Q3_K": ("int3", _q3_k),
    "Q4_K": ("q4_k", _q4_k),
    "Q5_K": ("q5_k", _q5_k),
    "Q6_K": ("int6", _q6_k),
    "IQ4_NL": ("iq4_nl", _iq4_nl),
    "IQ4_XS": ("iq4_xs", _iq4_xs),
    "NVFP4": ("nvfp4", _nvfp4),
    "MXFP4": ("mxfp4", _mxfp4),
    "IQ3_S": ("iq3_s", _iq3_s),
    "IQ3_XXS": ("iq3_xxs", _iq3_xxs),
    "IQ2_S": ("iq2_s", _iq2_s),
    "IQ2_XS": ("iq2_xs", _iq2_xs),
    "IQ2_XXS": ("iq2_xxs", _iq2_xxs),
    "IQ1_M": ("iq1_m", _iq1_m),
    "IQ1_S": ("iq1_s", _iq1_s),
}


def gguf_part(name: str, tensor: TensorInfo, head_dim: int = 0, factor: TensorInfo | None = None) -> SourceWeight:
    """With `head_dim`, undo llama.cpp's permutation of the rows of q or k. `factor` is NVFP4's global scale."""
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.dtype]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    holds, unpack = BLOCK_READERS.get(tensor.dtype, (None, None))
    if tensor.dtype not in UNROUNDED:
        if len(tensor.shape) == 1:
            raise LagunaError(f"Tensor {name} in {tensor.path} is {tensor.dtype}, but a vector must be floats.")
        if not unpack and not hasattr(gguf.quants, tensor.dtype):
            raise LagunaError(f"Tensor {name} in {tensor.path} is {tensor.dtype}: that quantization is not supported.")

    def read(fetch: TensorReader, start: int, stop: int) -> TensorRows:
        if head_dim:
            first, (head, row) = start - start % head_dim, np.divmod(np.arange(start, stop), head_dim)
            half, pair = np.divmod(row, head_dim // 2)
            data = fetch(tensor, first, stop + -stop % head_dim)[head * head_dim + 2 * pair + half - first]
        else:
            data = fetch(tensor, start, stop)
        if not unpack:
            return floats(data, tensor.dtype) if tensor.dtype in UNROUNDED else gguf.dequantize(data, kind)
        found = unpack(data.reshape(len(data), -1, block_bytes))
        if isinstance(found, Codes):
            return found
        if "units" not in found:
            unit = floats(fetch(factor), factor.dtype) if factor else np.float32(1)
            found["units"] = np.broadcast_to(unit, (len(data), -(-tensor.shape[1] // 256)))
        return BlockCodes.of(BLOCK_TYPES[str(holds)], tensor.shape[1], found)

    narrow = 8 * block_bytes < 5 * block  # as int8, it would be twice the size or more
    tensors = (tensor, factor) if factor else (tensor,)
    return SourceWeight(name, tensor.dtype, tensor.shape[0], tensors, read, holds, to_int4=narrow)
