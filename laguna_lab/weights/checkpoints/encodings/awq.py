"""AWQ in its GEMM layout, as AutoAWQ and GPTQModel write it. transposed.py has the tensors.

qweight is [columns, rows / 8]. A word of it, or of qzeros, holds eight of our rows: first the even, then the odd.
AWQ's scaling of the activations is already folded into the weights and norms.
"""

import numpy as np

from ..checkpoint import SourceWeight, TensorReader
from .declared import IN_LAYERS, Quantization, Settings, any_of, group_size, supported, wildcards
from .integers import integer_scheme, unpack_codes, words
from .stored import StoredMatrix
from .transposed import read_columns, transposed_weight

_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


def read_settings(settings: Settings) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        supported("AWQ's version", (settings.get(key) or "gemm").lower(), ("gemm",))
    if settings.get("backend") == "llm-awq":  # its own layout, whatever the version says
        supported("AWQ's backend", settings["backend"], ())
    supported("AWQ's packing", settings.get("pack_dtype", "int32"), ("int32",))
    supported("AWQ's number of bits", settings.get("bits", settings.get("w_bit", 4)), (4,))
    group = group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    own_groups = [table["group_size"] for table in (settings.get("dynamic") or {}).values() if "group_size" in table]
    blocks = frozenset((1, size) for size in (group, *map(group_size, own_groups)))
    symmetric = not settings.get("zero_point", True) and not settings.get("dynamic")
    spared = any_of(wildcards(f"*{name}*") for name in settings.get("modules_to_not_convert") or ())
    rules = [(spared, None), (IN_LAYERS, integer_scheme(4, group, "symmetric" if symmetric else "zero points"))]
    return Quantization("awq", blocks, symmetric=symmetric, by_pattern=rules)


def find(matrix: StoredMatrix) -> SourceWeight | None:
    if matrix.declared.method != "awq" or not matrix.dtype(name := f"{matrix.module}.qweight"):
        return None
    weights = matrix.take(name, ("I32",), (matrix.columns, words(matrix.rows, 4)))

    def codes(fetch: TensorReader, start: int, stop: int) -> np.ndarray:
        nibbles = _unpack(read_columns(fetch, weights, start // 8, words(stop, 4)))  # [columns, rows]
        return np.ascontiguousarray(nibbles[:, start % 8 :][:, : stop - start].T)

    return transposed_weight(matrix, 4, weights, codes, _unpack)


def _unpack(packed: np.ndarray) -> np.ndarray:
    """[n, words or their bytes] -> uint8 [n, 8 * words], in the order of our rows."""
    return unpack_codes(packed, 4).reshape(len(packed), -1, 8)[:, :, _NIBBLE_OF_ROW].reshape(len(packed), -1)
