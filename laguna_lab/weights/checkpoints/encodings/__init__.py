"""The quantization formats of safetensors checkpoints. A new one is a file, and a line in ENCODINGS.

Each file reads its maker's part of the config, and finds the tensors that encode one matrix. The arithmetic that
they share is in integers.py and small_floats.py.
"""

import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from laguna_lab.errors import LagunaError, naming
from laguna_lab.system.text_files import read_json
from ..checkpoint import Inventory, SourceWeight
from ..names import SourceTensor
from . import awq, compressed_tensors, fp8, gptq, guppy, mlx, modelopt
from .declared import Quantization, Settings, unsupported
from .stored import StoredMatrix

__all__ = ["HARMLESS", "SETTINGS_FILES", "Quantization", "decode", "read_quantization"]


class Encoding(NamedTuple):
    """One maker's way of storing quantized matrices."""

    find: Callable[[StoredMatrix], SourceWeight | None]  # None if the matrix is not stored this way
    read_settings: Callable[[Settings], Quantization] | None = None
    file: str | None = None  # beside config.json; older checkpoints have their settings only there


# By `quant_method`. A checkpoint may mix them, so a matrix goes to the first that recognizes its tensors.
ENCODINGS = {
    "awq": Encoding(awq.find, awq.read_settings, "quant_config.json"),
    "gptq": Encoding(gptq.find, gptq.read_settings, "quantize_config.json"),
    "mlx": Encoding(mlx.find, mlx.read_settings),
    "modelopt": Encoding(modelopt.find, modelopt.read_settings, "hf_quant_config.json"),
    "compressed-tensors": Encoding(compressed_tensors.find, compressed_tensors.read_settings),
    "fp8": Encoding(fp8.find, fp8.read_settings),
    "guppy": Encoding(guppy.find),
}
SETTINGS_FILES = {each.file: method for method, each in ENCODINGS.items() if each.file}

# These scale activations or a KV cache, which the engine rounds in its own way, or repeat what the config says.
HARMLESS = (
    *("rotary_emb.inv_freq", "_shape", ".activation_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
    *(f".{of}_{part}" for of in ("q", "k", "v", "input", "output") for part in ("scale", "global_scale", "zero_point")),
)


def decode(source: SourceTensor, inventory: Inventory, declared: Quantization) -> SourceWeight:
    """Find and check the tensors of one matrix or vector. No weights are read."""
    matrix = StoredMatrix(source, inventory, declared)
    found = (encoding.find(matrix) for encoding in ENCODINGS.values() if len(source.shape) > 1)
    weight = next(filter(None, found), None) or matrix.unquantized()
    return source.view(weight) if source.view else weight


def read_quantization(config: dict[str, Any], path: Path, shown: Path) -> Quantization:
    """What the `config` at `path`, or a maker's file beside it, declares. Errors name `shown` in place of `path`."""
    text_config = config.get("text_config")
    settings = (
        config.get("quantization")  # MLX's comes first, since its tools may leave the source's settings in place
        or config.get("quantization_config")
        or config.get("compression_config")
        or (isinstance(text_config, dict) and text_config.get("quantization_config"))
    )
    if settings:
        return _read(settings, shown, "mlx" if config.get("quantization") else None)
    for file, method in SETTINGS_FILES.items():
        if settings := read_json(path.with_name(file), optional=True):
            return _read(settings, shown.with_name(file), method)
    return Quantization()


def _read(settings: Any, shown: Path, default_method: str | None) -> Quantization:
    with naming(shown):
        try:
            method = settings.get("quant_method") or ("modelopt" if modelopt.wrote(settings) else default_method)
            if method not in ENCODINGS or not (read_settings := ENCODINGS[method].read_settings):
                raise unsupported(f"The quantization {reprlib.repr(method or settings)}")
            return read_settings(settings)
        except (AttributeError, TypeError, KeyError, ValueError) as error:  # a value is not the JSON that it should be
            raise LagunaError(f"quantization_config is malformed ({error}).") from error
