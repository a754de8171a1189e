"""What a config's quantization_config declares. The tensors that are present decide the rest."""

import reprlib
from dataclasses import dataclass
from typing import Any

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.spec import MAX_WIDTH

SUPPORTED = "Supported: compressed-tensors (FP8, INT4, INT8, NVFP4), FP8, GGUF, and weights that are not quantized."
_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision", "dense", None),
)


@dataclass(frozen=True)
class Quantization:
    """The block sizes and integer widths that a checkpoint's config declares.

    A tensor's shape tells how many scales it has, but not always how far each one reaches.
    """

    blocks: frozenset[tuple[int, int]] = frozenset()  # rows and columns that share a scale
    integer_bits: frozenset[int] = frozenset()


def read_quantization(config: dict[str, Any]) -> Quantization:
    declared = config.get("quantization_config") or config.get("compression_config") or config.get("quantization")
    if not declared:
        return Quantization()
    try:
        method = declared.get("quant_method")
        if method == "fp8":
            return Quantization(frozenset([_block(declared.get("weight_block_size") or (128, 128))]))
        if method != "compressed-tensors":
            raise _unsupported(f"The quantization {reprlib.repr(method or declared)}")
        return _compressed_tensors(declared)
    except (AttributeError, TypeError, KeyError, ValueError) as error:  # some value is not the JSON that it should be
        raise LagunaError(f"quantization_config is malformed ({error}).") from error


def _compressed_tensors(declared: dict[str, Any]) -> Quantization:
    groups = list((declared.get("config_groups") or {}).values())
    for table in (declared, declared.get("sparsity_config") or {}, *groups):
        if table.get("format") not in _FORMATS:
            raise _unsupported(f"The format {reprlib.repr(table['format'])}")
    for transform in ((declared.get("transform_config") or {}).get("config_groups") or {}).values():
        for rule in transform["apply"]:
            if rule["location"] not in ("weight_input", "weight_output"):  # these two are folded into the weights
                raise _unsupported(f"A rotation of activations, at {reprlib.repr(rule['location'])},")

    blocks, integer_bits = set(), set()
    for weights in (group["weights"] for group in groups if group.get("weights")):
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind not in ("int", "float") or bits not in (4, 8):
            raise _unsupported(f"Quantization to {reprlib.repr(bits)} bits of {reprlib.repr(kind)}")
        if kind == "int":
            integer_bits.add(bits)
        if weights.get("block_structure"):
            shape = weights["block_structure"]
            blocks.add(_block([*map(int, shape.split("x"))] if isinstance(shape, str) else shape))
        elif weights.get("group_size") not in (None, -1):
            blocks.add(_block((1, weights["group_size"])))
    return Quantization(frozenset(blocks), frozenset(integer_bits))


def _block(shape: Any) -> tuple[int, int]:
    rows, columns = (whole_number("A quantization's group size", size, 1, MAX_WIDTH) for size in shape)
    return rows, columns


def _unsupported(what: str) -> LagunaError:
    return LagunaError(f"{what} is not supported. {SUPPORTED}")
