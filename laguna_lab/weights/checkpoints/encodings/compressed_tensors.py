"""The compressed-tensors library, which llm-compressor and Poolside use. For its FP8, see fp8.py.

INT4, INT8  NAME_packed is int32, lowest bits first, stored +8 or +128; or NAME is int8. Less any NAME_zero_point,
            times NAME_scale. With act-order, NAME_g_idx gives each column's group
NVFP4       NAME_packed is bytes of E2M1, times NAME_scale, over NAME_global_scale
"""

import re
import reprlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..checkpoint import SourceWeight, TensorReader
from .declared import LINEAR, Quantization, Scheme, Settings, any_of, block_size, group_size, supported, unsupported
from .integers import Integers, integer_scheme, integer_weight, packed_rows, signed_bytes, unpack_codes, words
from .small_floats import FP8, NVFP4, NVFP4_BLOCK, nvfp4_weight
from .stored import StoredMatrix

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision", "dense", None),
)


def read_settings(settings: Settings) -> Quantization:
    groups = list((settings.get("config_groups") or {}).values())
    for table in (settings, settings.get("sparsity_config") or {}, *groups):
        supported("The format", table.get("format"), _FORMATS)
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        for rule in transform["apply"]:
            if rule["location"] not in ("weight_input", "weight_output"):  # these two are folded into the weights
                raise unsupported(f"A rotation of activations, at {reprlib.repr(rule['location'])},")

    blocks, integer_bits = set(), set()
    rules: list[tuple[str, Scheme | None]] = [(_pattern(settings.get("ignore") or ()), None)]
    # A rule for the class Linear yields to those that name modules.
    for group in sorted(groups, key=lambda group: "Linear" in (group.get("targets") or ())):
        if weights := group.get("weights"):
            shape = weights.get("block_structure") or (1, weights.get("group_size"))
            block = block_size([*map(int, shape.split("x"))] if isinstance(shape, str) else shape)
            rules.append((_pattern(group.get("targets") or ()), _scheme(weights, block[1])))
            if block != (1, group_size(None)):
                blocks.add(block)
            if weights.get("type", "int") == "int":
                integer_bits.add(weights.get("num_bits", 8))
    return Quantization("compressed-tensors", frozenset(blocks), frozenset(integer_bits), by_pattern=rules)


def _scheme(weights: Settings, group: int) -> Scheme:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    if kind not in ("int", "float") or type(bits) is not int or bits not in (4, 8):
        raise unsupported(f"Quantization to {reprlib.repr(bits)} bits of {reprlib.repr(kind)}")
    if kind == "float":
        return FP8 if bits == 8 else NVFP4
    act_order = weights.get("actorder") in (True, "group", "dynamic")
    return integer_scheme(bits, group, "symmetric" if weights.get("symmetric", True) else "zero points", act_order)


def _pattern(targets: Iterable[str]) -> str:
    """A target is a class of modules, a regex after "re:", or a module's name."""
    return any_of(
        LINEAR if each == "Linear" else each[3:] if each.startswith("re:") else f"{re.escape(each)}$"
        for each in targets
    )


def find(matrix: StoredMatrix) -> SourceWeight | None:
    name, rows, columns = matrix.name, matrix.rows, matrix.columns
    if (packed := matrix.dtype(f"{name}_packed")) == "U8":
        weights = matrix.take(f"{name}_packed", ("U8",), (rows, -(-columns // 2)))
        scales = matrix.scales(f"{name}_scale", [NVFP4_BLOCK])
        return nvfp4_weight(matrix, weights, scales, matrix.scalar(f"{name}_global_scale"), np.reciprocal)
    if packed or (matrix.dtype(name) == "I8" and matrix.dtype(f"{name}_scale")):
        return _integers(matrix)
    return None


def _integers(matrix: StoredMatrix) -> SourceWeight:
    name, rows, columns, zeros = matrix.name, matrix.rows, matrix.columns, None
    if matrix.dtype(f"{name}_packed"):
        shapes = {(rows, words(columns, bits)): bits for bits in sorted(matrix.declared.integer_bits or (4, 8))}
        weights = matrix.take(f"{name}_packed", ("I32",), *shapes)
        codes = packed_rows(weights, bits := shapes[rows, weights.shape[1]])
    else:
        weights, bits = matrix.take(name, ("I8",), (rows, columns)), 8
        codes = signed_bytes(weights)
    scales = matrix.scales(f"{name}_scale", matrix.declared.blocks)
    blocks, groups = scales.tensor.shape
    if (zero_type := matrix.dtype(zero_name := f"{name}_zero_point")) == "I32":
        zeros = matrix.take(zero_name, ("I32",), (words(blocks, bits), groups))
    elif zero_type:
        zeros = replace(matrix.take(zero_name, ("I8",), matrix.shape_of(f"{name}_scale")), shape=(blocks, groups))

    def zero_points(fetch: TensorReader, start: int, stop: int) -> np.ndarray:
        assert zeros
        if zeros.dtype == "I32":  # packed like the weights, but down the columns
            every = unpack_codes(fetch(zeros).view(np.int32).T, bits).T  # [row blocks or more, groups]
        else:
            every = fetch(zeros) + np.uint8(1 << bits - 1)
        return every[np.arange(start, stop) // scales.rows]

    g_idx = matrix.take(f"{name}_g_idx", ("I32",), (columns,)) if matrix.dtype(f"{name}_g_idx") else None
    parts = Integers(bits, scales.columns, codes, scales.read, zero_points if zeros else None, g_idx=g_idx)
    return integer_weight(matrix, parts, weights, scales.tensor, zeros, act_order=bool(g_idx))
