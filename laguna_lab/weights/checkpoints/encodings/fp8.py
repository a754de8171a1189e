"""FP8 as DeepSeek, Qwen, compressed-tensors and ModelOpt all store it.

NAME                          E4M3 or E5M2 [rows, columns]
NAME_scale or NAME_scale_inv  Either one multiplies
"""

from ..checkpoint import SourceWeight
from .declared import IN_LAYERS, Quantization, Settings, any_of, block_size, wildcards
from .small_floats import FP8, fp8_weight
from .stored import FP8_TYPES, StoredMatrix

_USUAL_BLOCK = 128, 128


def read_settings(settings: Settings) -> Quantization:
    block = block_size(settings.get("weight_block_size") or _USUAL_BLOCK)
    spared = any_of(wildcards(f"*{name}") for name in settings.get("modules_to_not_convert") or ())
    return Quantization("fp8", frozenset([block]), by_pattern=[(spared, None), (IN_LAYERS, FP8)])


def find(matrix: StoredMatrix) -> SourceWeight | None:
    if matrix.dtype(matrix.name) in FP8_TYPES:
        for name in (f"{matrix.name}_scale", f"{matrix.name}_scale_inv"):
            if matrix.dtype(name):
                weights = matrix.take(matrix.name, FP8_TYPES, matrix.shape)
                return fp8_weight(matrix, weights, matrix.scales(name, matrix.declared.blocks or [_USUAL_BLOCK]))
    return None
