"""A container of random weights in a real shape, written at the speed of the disk.

Purely random weights would route each token independently, which no cache can exploit and no real model does. So all
matrices are faint noise, and the small circuit of circuit.py is planted in them. It gives every shape the routing
statistics that are reported for a Laguna: they were not measured on any other model.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes, BlockType, to_tiles
from laguna_lab.kernels.formats.integer import INT4_OFFSET
from laguna_lab.kernels.formats.quantize import quantize
from laguna_lab.kernels.formats.tiles import Layout, round_up, unpack_rows
from laguna_lab.kernels.formats.weight_format import SCALE_BYTES
from laguna_lab.kernels.isa import LANES
from laguna_lab.spec import ModelSpec
from .circuit import planted_blocks, planted_vector
from .folder_lock import lock_destinations
from .footprint import place
from .manifest import DENSE_FILE, Manifest, block_starts, data_bytes, experts_file, weights_bytes
from .precision import Choice, new_manifest
from .progress import progress_bar
from .writer import publish_all, safetensors_header, write_file

NOISE = 0.05  # the gain of a matrix of noise
CODE_SPREAD = {"int4": 4.6, "int4+offset": 4.6, "int8": 74}  # the standard deviation of random codes


def synthesize(
    spec: ModelSpec, name: str, folders: list[Path], choice: Choice, seed: int, types: Mapping[str, str] | None = None
) -> None:
    """`types` overrides the precision of some matrices, with any format, so a benchmark can imitate a GGUF file."""
    source = {"name": f"{name} (synthetic)", "revision": None, "synthetic": True}
    manifest = new_manifest(spec, choice, source)
    manifest = replace(manifest, precision={**manifest.precision, **(types or {})})
    contents = {DENSE_FILE: _dense(manifest, _generator(seed, 0))}
    contents |= {experts_file(i): _experts(manifest, i, _generator(seed, 1 + i)) for i in manifest.records}
    entries = manifest.entries()
    with lock_destinations(folders):
        places = place(folders, {file: data_bytes(tensors) for file, tensors in entries.items()})
        with progress_bar("Writing", weights_bytes(manifest)) as advance:
            for file, tensors in entries.items():
                header = safetensors_header(tensors)
                pieces, starts = itertools.chain([header], contents[file]), block_starts(tensors, len(header))
                manifest.files[file] = write_file(places[file] / file, pieces, starts, advance)
        publish_all(folders, manifest)


def _generator(*seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(seed))  # numpy's fastest


def _experts(manifest: Manifest, layer: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Drawing every expert would be slower than the disk, so all share one draw, each XORed with its own mask."""
    record = manifest.records[layer]
    gains = [*((each.layout, 1.0) for each in record.gate_up.sections), (record.down, NOISE)]
    shared = [(layout, noise(layout, random, gain)) for layout, gain in gains]
    for _ in range(manifest.spec.moe_layers[layer].experts):
        yield from (tiles ^ flips(layout, random) for layout, tiles in shared)
        yield np.zeros(record.nbytes - record.gate_up.nbytes - record.down.nbytes, np.uint8)


def _dense(manifest: Manifest, random: np.random.Generator) -> Iterator[np.ndarray]:
    spec = manifest.spec
    for name, (_, shape) in manifest.entries()[DENSE_FILE].items():
        layer, part = (int(name.split(".")[1]), name.split(".", 2)[2]) if "." in name else (0, name)
        if name in manifest.matrices:
            gain, sections = 1 if part in ("head", "mlp.gate_up") else NOISE, manifest.matrices[name].sections
            drawn = {section: noise(section.layout, random, gain) for section in sections}
            for row, column, block in planted_blocks(spec, layer, part, random):
                section = next(each for each in reversed(sections) if each.first_row <= row)
                plant(drawn[section], section.layout, row - section.first_row, column, block.astype(np.float32))
            yield from drawn.values()
        else:
            yield np.broadcast_to(planted_vector(spec, layer, part), shape).astype(np.float32)


def noise(layout: Layout, random: np.random.Generator, gain: float) -> np.ndarray:
    """The tiles of a random matrix that multiplies its input's RMS by about `gain`."""
    spread = gain / math.sqrt(layout.columns)
    if not layout.format.quantized:
        return (random.standard_normal(layout.nbytes // 4, np.float32) * spread).view(np.uint8).reshape(layout.shape)
    return _random_tiles(layout, random, spread / _spread(layout.precision))


def flips(layout: Layout, random: np.random.Generator) -> np.ndarray:
    """A mask to XOR into each row block of `noise`, which gives another matrix with the same statistics."""
    bits = random.integers(256, size=layout.shape[1:], dtype=np.uint8)
    if not layout.format.quantized:
        bits.view(np.uint32)[:] &= 1 << 31  # only signs
    else:
        kind = BLOCK_TYPES.get(layout.precision)
        bits[:, : [*kind.fields.values()][-1].start if kind else SCALE_BYTES] = 0  # only the last field, such as codes
        if layout.format is INT4_OFFSET:
            bits[:, -SCALE_BYTES:] = 0
    return bits


def plant(tiles: np.ndarray, layout: Layout, row: int, column: int, block: np.ndarray) -> None:
    """Write `block` into the matrix, at a row that is a multiple of 16 and a column that is a multiple of 32."""
    width, kind = layout.format.tile_columns, BLOCK_TYPES.get(layout.precision)
    first, end = column // width, round_up(column + block.shape[1], width) // width
    covered = tiles[row // LANES :][: -(-len(block) // LANES), first:end]
    if kind:  # a block type's tiles are wider than `block`, so keep their other columns
        own = Layout(len(block), (end - first) * width, layout.precision)
        around = unpack_rows(covered.copy(), own, np.arange(len(block)))
        around[:, column - first * width :][:, : block.shape[1]] = block
        block = around
    covered[:] = _with_minimums(kind, block) if kind and kind.has_minimums else quantize(block, layout.precision)


def _random_tiles(layout: Layout, random: np.random.Generator, scale: float) -> np.ndarray:
    tiles = random.bit_generator.random_raw(layout.nbytes // 8).view(np.uint8).reshape(layout.shape)
    signs = np.resize([1, -1], (layout.shape[1], 1))  # codes do not average 0, and that must not add up along a row
    scales = signs * np.full(LANES, scale)
    if not (kind := BLOCK_TYPES.get(layout.precision)):
        tiles[:, :, :SCALE_BYTES] = scales.astype(np.float16).view(np.uint8)
        if layout.format is INT4_OFFSET:
            tiles[:, :, -SCALE_BYTES:] = (-8 * scales).astype(np.float16).view(np.uint8)
        return tiles
    for name, factor in (("units", 1), ("minimum_units", 2 ** (kind.code_bits - 1))):
        if field := kind.fields.get(name):
            tiles[:, :, field.start : field.stop] = (scales * factor).astype(f"f{field.bits // 8}").view(np.uint8)
    if kind.scale_form in ("e4m3", "e8m0"):
        floats = tiles[:, :, kind.fields["scales"].start : kind.fields["scales"].stop]
        floats[:] = floats & 127 if kind.scale_form == "e4m3" else floats & 3 | 124
    return tiles


@functools.cache
def _spread(precision: str) -> float:
    """The RMS of random weights under a scale of 1."""
    if precision in CODE_SPREAD:
        return CODE_SPREAD[precision]
    layout = Layout(64, 1024, precision)
    weights = unpack_rows(_random_tiles(layout, np.random.default_rng(0), 1), layout, np.arange(layout.rows))
    return math.sqrt(np.square(weights, dtype=np.float64).mean())


def _with_minimums(kind: BlockType, matrix: np.ndarray) -> np.ndarray:
    """Round-to-nearest quantization to q4_k or q5_k, with the minimum fixed at half the range."""
    half, most, rows = 2 ** (kind.code_bits - 1), 2**kind.scale_bits - 1, len(matrix)
    groups = matrix.reshape(rows, -1, kind.columns // kind.sub_block, kind.sub_block)
    steps = np.abs(groups).max(axis=3) / (half - 1)  # [rows, blocks, sub-blocks]
    units = np.maximum(steps.max(axis=2, keepdims=True) / most, 2.0**-24).astype(np.float16)
    scales = np.ceil(steps / units).clip(1, most)
    codes = (np.rint(groups / (scales * units)[..., None]) + half).clip(0, 2 * half - 1)
    fields = {"scales": scales, "minimums": scales, "codes": codes}
    fields = {name: each.reshape(rows, -1).astype(np.uint8) for name, each in fields.items()}
    fields |= {"units": units[:, :, 0], "minimum_units": units[:, :, 0] * half}
    return to_tiles([BlockCodes(kind, matrix.shape[1], fields)]).tiles
