"""GGUF's types. Those whose codes our tiles can hold are taken apart; the gguf package dequantizes the rest."""

from collections.abc import Callable

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes
from laguna_lab.kernels.formats.repack import Codes, unpack_nibbles
from laguna_lab.weights.checkpoints.checkpoint import UNROUNDED, Fetch, SourceWeight, TensorRows, floats
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from .block_types import BLOCK_READERS

with np.errstate(invalid="ignore"):  # Arm reports the NaNs among them
    _HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # faster than converting each


def _half(blocks: np.ndarray, index: int) -> np.ndarray:
    """Each block begins with its float16 numbers."""
    return _HALVES.take(blocks.view(np.uint16)[:, :, index], mode="wrap")


def _nibbles(blocks: np.ndarray, first: int, run: int, zero: int = 0) -> np.ndarray:
    size = blocks.shape[2] - first
    data = blocks[:, :, first:].view(f"V{size}").copy().view(np.uint8)  # copies a block's bytes as one item
    return unpack_nibbles(data.reshape(len(blocks), -1), run, zero)


def _q4_0(blocks: np.ndarray) -> Codes:
    return Codes(_nibbles(blocks, 2, 16, 8), _half(blocks, 0))


def _q4_1(blocks: np.ndarray) -> Codes:
    return Codes(_nibbles(blocks, 4, 16), _half(blocks, 0), _half(blocks, 1))


def _q5_0(blocks: np.ndarray) -> Codes:
    fifth = np.unpackbits(blocks[:, :, 2:6], axis=2, bitorder="little").reshape(len(blocks), -1).view(np.int8)
    return Codes(_nibbles(blocks, 6, 16) + (fifth - 1) * 16, _half(blocks, 0))


def _q8_0(blocks: np.ndarray) -> Codes:
    return Codes(blocks[:, :, 2:].view(np.int8).reshape(len(blocks), -1), _half(blocks, 0))


# The format that holds each type, and a function that takes uint8 [rows, blocks, bytes of a block].
_KEPT: dict[str, tuple[str, Callable[[np.ndarray], Codes]]] = {
    "Q4_0": ("int4", _q4_0),
    "Q4_1": ("int4+offset", _q4_1),
    "Q5_0": ("int8", _q5_0),
    "Q8_0": ("int8", _q8_0),
}


def gguf_part(name: str, tensor: TensorInfo, head_dim: int = 0, factor: TensorInfo | None = None) -> SourceWeight:
    """With `head_dim`, rows come interleaved within each head, and are put back in two halves. NVFP4 has a `factor`."""
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.dtype]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    holds, take_apart = _KEPT.get(tensor.dtype) or BLOCK_READERS.get(tensor.dtype) or (None, None)
    if tensor.dtype not in UNROUNDED:
        if len(tensor.shape) == 1:
            raise LagunaError(f"Tensor {name} in {tensor.path} is {tensor.dtype}, but a vector must be floats.")
        if not take_apart and not hasattr(gguf.quants, tensor.dtype):
            raise LagunaError(f"Tensor {name} in {tensor.path} is {tensor.dtype}: that quantization is not supported.")

    def read(fetch: Fetch, start: int, stop: int) -> TensorRows:
        if head_dim:
            first, (head, row) = start - start % head_dim, np.divmod(np.arange(start, stop), head_dim)
            half, pair = np.divmod(row, head_dim // 2)
            data = fetch(tensor, first, stop + -stop % head_dim)[head * head_dim + 2 * pair + half - first]
        else:
            data = fetch(tensor, start, stop)
        if not take_apart:
            return floats(data, tensor.dtype) if tensor.dtype in UNROUNDED else gguf.dequantize(data, kind)
        found = take_apart(data.reshape(len(data), -1, block_bytes))
        if isinstance(found, Codes):
            return found
        if "units" not in found:
            unit = floats(fetch(factor), factor.dtype) if factor else np.float32(1)
            found["units"] = np.broadcast_to(unit, (len(data), -(-tensor.shape[1] // 256)))
        return BlockCodes.of(BLOCK_TYPES[str(holds)], tensor.shape[1], found)

    narrow = 8 * block_bytes < 5 * block  # as int8, it would be twice the size or more
    tensors = (tensor, factor) if factor else (tensor,)
    return SourceWeight(name, tensor.dtype, tensor.shape[0], tensors, read, holds, to_int4=narrow)
