"""GGUF's types. Those whose codes our tiles can hold are taken apart here; the gguf package dequantizes the rest."""

from collections.abc import Callable

import numpy as np

from ...errors import LagunaError
from ...kernels.repack import Codes, unpack_nibbles
from ..checkpoint import UNROUNDED, Fetch, Part, floats
from ..tensors import TensorInfo

with np.errstate(invalid="ignore"):  # Arm reports the NaNs among them
    _HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # faster than converting each


def _half(blocks: np.ndarray, index: int) -> np.ndarray:
    """Each block begins with its float16 numbers."""
    return _HALVES.take(blocks.view(np.uint16)[:, :, index], mode="wrap")


def _nibbles(blocks: np.ndarray, first: int, run: int, zero: int = 0) -> np.ndarray:
    size = blocks.shape[2] - first
    return unpack_nibbles(
        blocks[:, :, first:].view(f"V{size}").copy().view(np.uint8).reshape(len(blocks), -1), run, zero
    )


def _q4_0(blocks: np.ndarray) -> Codes:
    return Codes(_nibbles(blocks, 2, 16, 8), _half(blocks, 0))


def _q4_1(blocks: np.ndarray) -> Codes:
    return Codes(_nibbles(blocks, 4, 16), _half(blocks, 0), _half(blocks, 1))


def _q5_0(blocks: np.ndarray) -> Codes:
    fifth = np.unpackbits(blocks[:, :, 2:6], axis=2, bitorder="little").reshape(len(blocks), -1).view(np.int8)
    return Codes(_nibbles(blocks, 6, 16) + (fifth - 1) * 16, _half(blocks, 0))


def _q8_0(blocks: np.ndarray) -> Codes:
    return Codes(blocks[:, :, 2:].view(np.int8).reshape(len(blocks), -1), _half(blocks, 0))


def _q4_k(blocks: np.ndarray) -> Codes:
    """Eight groups of 32, each with six bits that multiply the block's scale, and six for its minimum."""
    from gguf.quants import Q4_K

    scales, minimums = (
        bits.reshape(len(blocks), -1) * _half(blocks, index).repeat(8, axis=1)
        for index, bits in enumerate(Q4_K.get_scale_min(blocks[:, :, 4:16].reshape(-1, 12)))
    )
    return Codes(_nibbles(blocks, 16, 32), scales, -minimums)


# The format that holds each type, and a function that takes uint8 [rows, blocks, bytes of a block].
_KEPT: dict[str, tuple[str, Callable[[np.ndarray], Codes]]] = {
    "Q4_0": ("int4", _q4_0),
    "Q4_1": ("int4+offset", _q4_1),
    "Q4_K": ("int4+offset", _q4_k),
    "Q5_0": ("int8", _q5_0),
    "Q8_0": ("int8", _q8_0),
}


def gguf_part(name: str, tensor: TensorInfo, head_dim: int = 0) -> Part:
    """With `head_dim`, rows come interleaved within each head, and are put back in two halves."""
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.dtype]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    holds, take_apart = _KEPT.get(tensor.dtype, (None, None))
    if tensor.dtype not in UNROUNDED:
        if len(tensor.shape) == 1:
            raise LagunaError(f"Tensor {name} in {tensor.path} is {tensor.dtype}, but a vector must be floats.")
        if not take_apart and not hasattr(gguf.quants, tensor.dtype):
            raise LagunaError(f"Tensor {name} in {tensor.path} is {tensor.dtype}: that quantization is not supported.")

    def read(fetch: Fetch, start: int, stop: int) -> np.ndarray | Codes:
        if head_dim:
            first, (head, row) = start - start % head_dim, np.divmod(np.arange(start, stop), head_dim)
            half, pair = np.divmod(row, head_dim // 2)
            data = fetch(tensor, first, stop + -stop % head_dim)[head * head_dim + 2 * pair + half - first]
        else:
            data = fetch(tensor, start, stop)
        if take_apart:
            return take_apart(data.reshape(len(data), -1, block_bytes))
        return floats(data, tensor.dtype) if tensor.dtype in UNROUNDED else gguf.dequantize(data, kind)

    narrow = not holds and 8 * block_bytes < 5 * block  # as int8, it would be twice the size or more
    return Part(name, tensor.dtype, tensor.shape[0], (tensor,), read, holds, to_int4=narrow)
