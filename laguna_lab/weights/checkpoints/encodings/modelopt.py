"""NVIDIA's Model Optimizer. For its FP8, see fp8.py. Its NVFP4 is:

NAME          bytes of E2M1 [rows, columns / 2]
NAME_scale    E4M3 [rows, columns / 16]
NAME_scale_2  One float, which multiplies. compressed-tensors stores its inverse
"""

from ..checkpoint import SourceWeight
from .declared import LINEAR, Quantization, Scheme, Settings, any_of, group_size, supported, wildcards
from .small_floats import FP8, NVFP4, NVFP4_BLOCK, nvfp4_weight
from .stored import StoredMatrix

# By `quant_algo`. Those with AWQ or SmoothQuant in their names also scale each module's input, which we cannot.
_SCHEMES: dict[str | None, Scheme | None] = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": FP8,  # a scale for each square block
    "MIXED_PRECISION": None,  # each module has its own
    None: None,  # only the KV cache is quantized
}


def wrote(settings: Settings) -> bool:
    """Its older releases name no `quant_method`."""
    return "quant_algo" in settings.get("quantization", settings)


def read_settings(settings: Settings) -> Quantization:
    settings, blocks = settings.get("quantization", settings), set()  # hf_quant_config.json nests them

    def scheme(table: Settings) -> Scheme | None:
        found = _SCHEMES[supported("ModelOpt's algorithm", table.get("quant_algo"), _SCHEMES)]
        if found == NVFP4:
            supported("NVFP4 in groups of", table.get("group_size"), (16, None))
        elif table.get("quant_algo") == "FP8_PB_WO":
            blocks.add((size := group_size(table.get("group_size") or 128), size))
        return found

    spared = any_of(map(wildcards, settings.get("ignore") or settings.get("exclude_modules") or ()))
    by_pattern = [(spared, None), (LINEAR, scheme(settings))]
    by_name = {name: scheme(table) for name, table in (settings.get("quantized_layers") or {}).items()}
    return Quantization("modelopt", frozenset(blocks), by_name=by_name, by_pattern=by_pattern)


def find(matrix: StoredMatrix) -> SourceWeight | None:
    if not matrix.dtype(global_scale := f"{matrix.name}_scale_2"):
        return None
    weights = matrix.take(matrix.name, ("U8",), (matrix.rows, -(-matrix.columns // 2)))
    scales = matrix.scales(f"{matrix.name}_scale", [NVFP4_BLOCK])
    return nvfp4_weight(matrix, weights, scales, matrix.scalar(global_scale))
