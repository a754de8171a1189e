"""The quantization schemes of safetensors checkpoints. A matrix NAME is stored in one of these ways:

plain       NAME is BF16, F16 or F32
FP8         NAME is E4M3 or E5M2, times NAME_scale or NAME_scale_inv
INT4, INT8  NAME_packed is int32, lowest bits first, stored +8 or +128; or NAME is int8. Less any NAME_zero_point,
            times NAME_scale
NVFP4       NAME_packed is E2M1, two to a byte, times NAME_scale, over NAME_global_scale
guppy       NAME is flat bytes of 2, 4 or 8 bits a weight, times NAME.qs
"""

import math
import reprlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.kernels.formats.weight_format import GROUP
from laguna_lab.spec import MAX_WIDTH
from .checkpoint import UNROUNDED, Inventory, SourceWeight, TensorReader, TensorRows, floats
from .names import SourceTensor
from .tensors import TensorInfo, unpack_bits

SUPPORTED = "Supported: compressed-tensors (FP8, INT4, INT8, NVFP4), FP8, GGUF, and weights that are not quantized."
_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision", "dense", None),
)
# These scale activations or a KV cache, which the engine rounds in its own way, or repeat what the config says.
HARMLESS = (
    *("rotary_emb.inv_freq", "_shape", ".activation_scale"),
    *(f".{of}_{part}" for of in ("q", "k", "v", "input", "output") for part in ("scale", "global_scale", "zero_point")),
)
_FP8 = ("F8_E4M3", "F8_E5M2")
_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


@dataclass(frozen=True)
class Quantization:
    """The block sizes and integer widths that a checkpoint's config declares.

    A tensor's shape gives the number of scales, but not always the size of the block that shares one.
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


@dataclass(frozen=True)
class Scales:
    """The scales of a quantized matrix: one for each block of `rows` by `columns` weights."""

    tensor: TensorInfo  # [row blocks, column groups]
    rows: int  # how many share a scale
    columns: int

    def read(self, fetch: TensorReader, start: int, stop: int) -> np.ndarray:
        """float32 [stop - start, column groups]."""
        first, end = start // self.rows, -(-stop // self.rows)
        return floats(fetch(self.tensor, first, end), self.tensor.dtype)[np.arange(start, stop) // self.rows - first]

    def spread(self, values: np.ndarray, columns: int) -> np.ndarray:
        return values.repeat(self.columns, axis=1)[:, :columns]


class WeightDecoder:
    """Finds the tensors that encode one matrix or vector. Their names and types tell which scheme it has."""

    def __init__(self, source: SourceTensor, inventory: Inventory, declared: Quantization) -> None:
        self.source, self.name, self.inventory, self.declared = source, source.name, inventory, declared

    def weight(self) -> SourceWeight:
        quantized = self._quantized(*self.source.shape[-2:]) if len(self.source.shape) > 1 else None
        weight = quantized or self._plain()
        return self.source.view(weight) if self.source.view else weight

    def _quantized(self, rows: int, columns: int) -> SourceWeight | None:
        name, present = self.name, self.inventory.tensors
        if packed := present.get(f"{name}_packed"):
            return self._nvfp4(rows, columns) if packed.dtype == "U8" else self._integers(rows, columns)
        if f"{name}.qs" in present:
            return self._guppy(rows, columns)
        scale = next((each for each in ("_scale", "_scale_inv") if name + each in present), None)
        if scale and (dtype := self.inventory.take(name).dtype) in (*_FP8, "I8"):
            return self._fp8(rows, columns, scale) if dtype in _FP8 else self._integers(rows, columns)
        return None

    def _take(self, suffix: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> TensorInfo:
        """The tensor NAME + suffix, or this expert's slice of it. `shapes` leave out the axis of the experts."""
        name, expert = self.name + suffix, self.source.expert
        if (dtype := self.inventory.take(name).dtype) not in dtypes:
            raise self.inventory.misfit(name, f"is {dtype}, not {' or '.join(dtypes)}. {SUPPORTED[:-1]}")
        stack = () if expert is None else self.source.shape[:1]
        return self.inventory.take(name, *((*stack, *shape) for shape in shapes)).item(expert)

    def _own_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Without the axis of the experts."""
        return shape if self.source.expert is None else shape[1:]

    def _scales(self, suffix: str, blocks: frozenset[tuple[int, int]]) -> Scales:
        name, (rows, columns) = self.name + suffix, self.source.shape[-2:]
        shape = self._own_shape(self.inventory.take(name).shape)
        grid = (1, 1) if math.prod(shape) == 1 else (*shape, 1) if len(shape) == 1 else shape
        tensor = replace(self._take(suffix, (*UNROUNDED, *_FP8), shape), shape=grid)

        def fitting(*choices: tuple[int, int]) -> set[tuple[int, int]]:
            return {(min(r, rows), min(c, columns)) for r, c in choices if grid == (-(-rows // r), -(-columns // c))}

        found = fitting(*blocks) or fitting((1, columns), (rows, columns))
        if len(found) != 1:
            why = "no group size" if not found else "more than one group size"
            raise self.inventory.misfit(name, f"has shape {list(shape)}, which fits {why} that config.json declares")
        return Scales(tensor, *found.pop())

    def _plain(self) -> SourceWeight:
        tensor = self._take("", UNROUNDED, self._own_shape(self.source.shape))
        kind, rows = tensor.dtype, tensor.shape[0]
        return SourceWeight(self.name, kind, rows, (tensor,), lambda fetch, *span: floats(fetch(tensor, *span), kind))

    def _fp8(self, rows: int, columns: int, scale_suffix: str) -> SourceWeight:
        weights = self._take("", _FP8, (rows, columns))
        scales = self._scales(scale_suffix, self.declared.blocks or frozenset([(128, 128)]))

        def read(fetch: TensorReader, start: int, stop: int) -> np.ndarray:
            factors = scales.spread(scales.read(fetch, start, stop), columns)
            return floats(fetch(weights, start, stop), weights.dtype) * factors

        return SourceWeight(self.name, "FP8", rows, (weights, scales.tensor), read, to_int4=True)

    def _nvfp4(self, rows: int, columns: int) -> SourceWeight:
        weights = self._take("_packed", ("U8",), (rows, -(-columns // 2)))
        scales = self._scales("_scale", frozenset([(1, 16)]))
        divisor = replace(self._take("_global_scale", UNROUNDED, (), (1,)), shape=(1,))
        kept = scales.tensor.dtype == "F8_E4M3" and (scales.rows, scales.columns) == (1, min(16, columns))

        def read(fetch: TensorReader, start: int, stop: int) -> TensorRows:
            codes, overall = unpack_bits(fetch(weights, start, stop), 4), floats(fetch(divisor), divisor.dtype)
            if kept:
                return _nvfp4_codes(codes[:, :columns], fetch(scales.tensor, start, stop), 1 / overall)
            return _E2M1.take(codes[:, :columns]) * scales.spread(scales.read(fetch, start, stop) / overall, columns)

        tensors = weights, scales.tensor, divisor
        return SourceWeight(self.name, "NVFP4", rows, tensors, read, "nvfp4" if kept else None, to_int4=True)

    def _integers(self, rows: int, columns: int) -> SourceWeight:
        name, present, zeros = self.name, self.inventory.tensors, None
        if f"{name}_packed" in present:
            shapes = {(rows, -(-columns * bits // 32)): bits for bits in sorted(self.declared.integer_bits or (4, 8))}
            weights = self._take("_packed", ("I32",), *shapes)
            bits = shapes[rows, weights.shape[1]]
        else:
            weights, bits = self._take("", ("I8",), (rows, columns)), 8
        scales = self._scales("_scale", self.declared.blocks)
        if zero_point := present.get(f"{name}_zero_point"):
            blocks, groups = scales.tensor.shape
            if zero_point.dtype == "I32":  # packed like the weights, but down the columns
                zeros = self._take("_zero_point", ("I32",), (-(-blocks * bits // 32), groups))
            else:
                stored = self._own_shape(present[f"{name}_scale"].shape)
                zeros = replace(self._take("_zero_point", ("I8",), stored), shape=(blocks, groups))
        order = self._take("_g_idx", ("I32",), (columns,)) if f"{name}_g_idx" in present else None
        return self._integer_weight(bits, weights, scales, zeros, order)

    def _guppy(self, rows: int, columns: int) -> SourceWeight:
        sizes: dict[tuple[int, ...], int] = {(rows * -(-columns * bits // 8),): bits for bits in (2, 4, 8)}
        flat = self._take("", ("U8", "I8"), *sizes)
        bits, weights = sizes[flat.shape], replace(flat, shape=(rows, flat.nbytes // rows))

        # Only the number of scales is stored. Groups are a power of two wide, or else divide the row evenly.
        groups = max(math.prod(self.inventory.take(qs := f"{self.name}.qs").shape) // rows, 1)
        tensor = replace(self._take(".qs", ("F32",), (rows * groups,), (rows, groups)), shape=(rows, groups))
        narrowest = -(-columns // groups)
        fitting = [size for size in (1 << (narrowest - 1).bit_length(), narrowest) if -(-columns // size) == groups]
        if not fitting:
            raise self.inventory.misfit(qs, f"has {groups} scales a row, which do not fit {columns} columns")
        return self._integer_weight(bits, weights, Scales(tensor, 1, min(fitting[0], columns)), None, None)

    def _integer_weight(
        self, bits: int, weights: TensorInfo, scales: Scales, zeros: TensorInfo | None, order: TensorInfo | None
    ) -> SourceWeight:
        """`order` (g_idx) gives each column's group, where groups are not runs of columns."""
        name, (rows, columns), holds = self.name, self.source.shape[-2:], None
        if not order and (scales.columns % GROUP == 0 or scales.columns == columns):  # each 32 columns share one scale
            holds = ("int4+offset" if bits == 4 else None) if zeros else "int8" if bits == 8 else "int4"

        def read(fetch: TensorReader, start: int, stop: int) -> np.ndarray | Codes:
            data, factors = fetch(weights, start, stop), scales.read(fetch, start, stop)
            codes = data.view(np.int8) if bits == 8 and weights.dtype != "I32" else _signed(data, bits)[:, :columns]
            zero = _zero_points(fetch, zeros, bits)[np.arange(start, stop) // scales.rows] if zeros else None
            group: np.ndarray = np.arange(0, columns, GROUP if holds else 1) // scales.columns
            if holds and zero is not None:
                return Codes(codes + np.int8(8), factors[:, group], (factors * -(zero + 8))[:, group])
            if holds:
                return Codes(codes, factors if scales.columns == GROUP else factors[:, group])
            if order:
                group = fetch(order).view(np.int32).ravel()
                if not 0 <= group.min() <= group.max() < factors.shape[1]:
                    raise LagunaError(f"Tensor {name}_g_idx in {order.path} names a group that has no scale.")
            return (codes if zero is None else codes - zero[:, group]) * factors[:, group]

        tensors = tuple(each for each in (weights, scales.tensor, zeros, order) if each)
        return SourceWeight(name, f"INT{bits}", rows, tensors, read, holds)


def _nvfp4_codes(codes: np.ndarray, scales: np.ndarray, unit: np.ndarray) -> BlockCodes:
    """Our scales have no sign and no NaN, so a sign moves to the codes, and a NaN to the unit."""
    kind, (rows, columns) = BLOCK_TYPES["nvfp4"], codes.shape
    if scales.max() > 127:
        codes = codes ^ (scales >> 7 << 3).repeat(16, axis=1)[:, :columns]
    units = np.full((rows, -(-columns // kind.columns)), np.nan if (scales & 127).max() == 127 else unit, np.float32)
    return BlockCodes.of(kind, columns, {"units": units, "scales": scales & 127, "codes": codes})


def _signed(data: np.ndarray, bits: int) -> np.ndarray:
    """Unpack rows of bytes into int8. Values are packed lowest bits first, with half their range added."""
    return ((data if bits == 8 else unpack_bits(data, bits)) - (1 << bits - 1)).view(np.int8)


def _zero_points(fetch: TensorReader, zeros: TensorInfo, bits: int) -> np.ndarray:
    """float32 [row blocks, column groups]; a packed tensor may add rows of padding."""
    data = fetch(zeros)
    if zeros.dtype == "I32":
        return _signed(np.ascontiguousarray(data.view(np.int32).T).view(np.uint8), bits).T.astype(np.float32)
    return data.view(np.int8).astype(np.float32)
