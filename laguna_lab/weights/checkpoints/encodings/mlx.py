"""Apple's MLX. names.py has the tensors that mlx-lm renames or reshapes.

MODULE.weight        uint32 [rows, columns * bits / 32], lowest bits first
MODULE.scales        [rows, groups]: floats if affine; E4M3 in bytes if NVFP4
MODULE.biases        If affine: each group's offset
MODULE.global_scale  If NVFP4, and optional: the matrix's largest magnitude

Modules may differ in bits, group size and mode. Their shapes and types tell all three.
"""

from dataclasses import replace

from ..checkpoint import UNROUNDED, SourceWeight
from .declared import Quantization, Scheme, Settings, group_size, supported, unsupported
from .integers import Integers, integer_scheme, integer_weight, packed_rows, words
from .small_floats import NVFP4, NVFP4_BLOCK, nvfp4_weight
from .stored import Scales, StoredMatrix

_BITS = 2, 3, 4, 5, 6, 8
_BLOCKS = (1, 32), (1, 64), (1, 128)
_LARGEST_NVFP4 = 6 * 448  # the largest E2M1 times the largest E4M3


def read_settings(settings: Settings) -> Quantization:
    """Beside the defaults, a module's name may stand for its own settings, or for false."""
    default = _scheme(settings)
    by_name = {
        name: _scheme(own) if isinstance(own, dict) else default if own else None
        for name, own in settings.items()
        if isinstance(own, dict | bool)
    }
    return Quantization("mlx", by_name=by_name, by_pattern=[("", default)])


def _scheme(table: Settings) -> Scheme:
    if supported("MLX's mode", table.get("mode") or "affine", ("affine", "nvfp4")) == "nvfp4":
        return NVFP4
    group = supported("MLX's group size", table.get("group_size") or 64, [size for _, size in _BLOCKS])
    return integer_scheme(supported("MLX's number of bits", table.get("bits") or 4, _BITS), group_size(group), "affine")


def find(matrix: StoredMatrix) -> SourceWeight | None:
    module, rows, columns = matrix.module, matrix.rows, matrix.columns
    if not (scale_type := matrix.dtype(f"{module}.scales")):
        return None
    if scale_type == "U8":
        return _nvfp4(matrix)
    shapes: dict[tuple[int, ...], int] = {(rows, words(columns, bits)): bits for bits in _BITS}
    weights = matrix.take(matrix.name, ("U32",), *shapes)
    # Groups divide a row evenly, which tells 64 from 128 in a short one.
    scales = matrix.scales(f"{module}.scales", [each for each in _BLOCKS if columns % each[1] == 0], UNROUNDED)
    offsets = replace(scales, tensor=matrix.take(f"{module}.biases", UNROUNDED, scales.tensor.shape))
    bits = shapes[weights.shape]
    parts = Integers(bits, scales.columns, packed_rows(weights, bits), scales.read, offsets=offsets.read)
    return integer_weight(matrix, parts, weights, scales.tensor, offsets.tensor)


def _nvfp4(matrix: StoredMatrix) -> SourceWeight:
    module, rows, columns = matrix.module, matrix.rows, matrix.columns
    if matrix.shape_of(f"{module}.scales") == (rows, columns // 32):
        raise unsupported(f"MLX's mode mxfp4 or mxfp8, which {module} has,")
    weights = matrix.take(matrix.name, ("U32",), (rows, words(columns, 4)))
    tensor = matrix.take(f"{module}.scales", ("U8",), (rows, -(-columns // 16)))
    largest = matrix.scalar(f"{module}.global_scale") if matrix.dtype(f"{module}.global_scale") else None
    scales = Scales(replace(tensor, dtype="F8_E4M3"), *NVFP4_BLOCK)
    return nvfp4_weight(matrix, weights, scales, largest, lambda value: value / _LARGEST_NVFP4)
