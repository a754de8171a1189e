"""GPTQ, as AutoGPTQ and GPTQModel write it. transposed.py has the tensors.

qweight is [columns * bits / 32, rows]: each of our rows is one stream of bits, lowest first, down a column.
MODULE.g_idx gives each column's group. Only act-order (`desc_act`) makes that more than column // group size.
"""

import numpy as np

from laguna_lab.errors import LagunaError
from ..checkpoint import SourceWeight, TensorReader
from .declared import IN_LAYERS, LINEAR, Quantization, Scheme, Settings, group_size, supported, unsupported
from .integers import integer_scheme, unpack_codes, words
from .stored import StoredMatrix
from .transposed import read_columns, transposed_weight

_BITS = 2, 3, 4, 8


def read_settings(settings: Settings) -> Quantization:
    """`dynamic` maps "+:REGEX" to other settings for those modules, and "-:REGEX" leaves them unquantized."""
    stated = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    version = supported("GPTQ's format", "marlin" if settings.get("is_marlin_format") else stated, ("gptq", "gptq_v2"))
    supported("GPTQ's packing", settings.get("pack_dtype", "int32"), ("int32",))
    if settings.get("rotation"):
        raise unsupported("A rotation of activations")
    rules: list[tuple[str, Settings | None]] = [
        (pattern[2:], None) if pattern.startswith("-:") else (pattern.removeprefix("+:"), settings | own)
        for pattern, own in (settings.get("dynamic") or {}).items()
    ]
    rules.append((LINEAR if settings.get("lm_head") else IN_LAYERS, settings))
    tables = [table for _, table in rules if table is not None]
    # A conversion runs no regex of the config's. So what any module may need, all get.
    symmetric = all(table.get("sym", True) for table in tables)
    act_order = any(table.get("desc_act", True) and not table.get("static_groups") for table in tables)

    def bits(table: Settings) -> int:
        return int(supported("GPTQ's number of bits", table.get("bits"), _BITS))

    def group(table: Settings) -> int:
        return group_size(table.get("group_size", -1))

    def scheme(table: Settings) -> Scheme:
        return integer_scheme(bits(table), group(table), "symmetric" if symmetric else "zero points", act_order)

    return Quantization(
        "gptq",
        frozenset((1, group(table)) for table in tables),
        frozenset(map(bits, tables)),
        symmetric,
        act_order,
        zeros_less_one=version == "gptq",
        by_pattern=[(pattern, None if table is None else scheme(table)) for pattern, table in rules],
    )


def find(matrix: StoredMatrix) -> SourceWeight | None:
    module, declared = matrix.module, matrix.declared
    if not matrix.dtype(name := f"{module}.qweight"):
        return None
    if declared.method != "gptq":
        path = matrix.inventory.take(name).path
        raise LagunaError(f"{path} holds {name}, but config.json has no quantization_config for AWQ or GPTQ.")
    shapes: dict[tuple[int, ...], int] = {
        (words(matrix.columns, bits), matrix.rows): bits for bits in sorted(declared.integer_bits)
    }
    weights = matrix.take(name, ("I32",), *shapes)
    bits = shapes[weights.shape]
    has_g_idx = declared.act_order or matrix.dtype(f"{module}.g_idx")
    g_idx = matrix.take(f"{module}.g_idx", ("I32",), (matrix.columns,)) if has_g_idx else None
    if matrix.dtype(f"{module}.bias"):  # AutoGPTQ saves zeros for a module that has no bias
        matrix.inventory.take(f"{module}.bias")

    def codes(fetch: TensorReader, start: int, stop: int) -> np.ndarray:
        return unpack_codes(read_columns(fetch, weights, start, stop).view(np.uint32).T, bits)

    def unpack_zeros(packed: np.ndarray) -> np.ndarray:
        if not declared.zeros_less_one:
            return unpack_codes(packed, bits)
        if bits == 3:
            return (unpack_codes(packed, bits) + 1) & 7
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        return unpack_codes(packed + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits)

    return transposed_weight(matrix, bits, weights, codes, unpack_zeros, g_idx)
