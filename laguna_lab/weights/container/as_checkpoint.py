"""Reads a container as a Checkpoint, so that it can be converted again with no download."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import from_tiles
from laguna_lab.kernels.formats.integer import INT4_OFFSET
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.kernels.formats.tiles import Layout, Stack, unpack_rows
from laguna_lab.kernels.formats.weight_format import SCALE_BYTES
from laguna_lab.kernels.isa import LANES
from laguna_lab.probes import Report
from laguna_lab.weights.checkpoints.checkpoint import Checkpoint, SourceWeight, TensorReader, TensorRows
from laguna_lab.weights.checkpoints.names import split_rows
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from laguna_lab.weights.hub.shards import Shards
from .checksums import intact_copies
from .container import Container
from .manifest import CURE, DENSE_FILE, Manifest, block_starts, experts_file


def checkpoint_of(manifest: Manifest, folder: Path = Path()) -> Checkpoint:
    """No file is opened. Offsets count from the start of a file's data, and `ContainerShards` reads them."""
    spec, dense, parts = manifest.spec, manifest.entries()[DENSE_FILE], dict[str, list[SourceWeight]]()

    def add(name: str, path: Path, offset: int, matrix: Layout | Stack) -> None:
        """q, k and v are a part each, as are gate and up, since each may get a format of its own."""
        counts = [matrix.rows]
        if name.startswith("layers."):
            _, layer, short = name.split(".", 2)
            counts = list(split_rows(spec.stored_layers[int(layer)], short, matrix.rows).values())
        parts[name], row = [], 0
        for count in counts:
            layout, skipped, first_row = next(each for each in reversed(matrix.sections) if each.first_row <= row)
            tiles = TensorInfo(path, "U8", layout.shape, offset + skipped, layout.nbytes)
            parts[name].append(_matrix_part(name, tiles, layout, row - first_row, count))
            row += count

    for (name, (_, shape)), offset in zip(dense.items(), block_starts(dense, 0), strict=True):
        if name in manifest.matrices:
            add(name, folder / DENSE_FILE, offset, manifest.matrices[name])
        else:
            vector = TensorInfo(folder / DENSE_FILE, "F32", shape, offset, 4 * shape[0])
            parts[name] = [SourceWeight(name, "F32", shape[0], (vector,), partial(_read_vector, vector))]
    for layer, record in manifest.records.items():
        path = folder / experts_file(layer)
        for expert in range(spec.moe_layers[layer].experts):
            name, offset = f"layers.{layer}.experts.{expert}", expert * record.nbytes
            add(f"{name}.gate_up", path, offset, record.gate_up)
            add(f"{name}.down", path, offset + record.gate_up.nbytes, record.down)
    return Checkpoint(spec, parts, manifest.name)


def _matrix_part(name: str, tiles: TensorInfo, layout: Layout, first_row: int, rows: int) -> SourceWeight:
    holds = layout.precision if layout.format.quantized else None
    read = partial(_read_rows, tiles, layout, first_row)
    return SourceWeight(name, holds or "F32", rows, (tiles,), read, holds, precision=layout.precision)


def _read_vector(vector: TensorInfo, fetch: TensorReader, start: int, stop: int) -> np.ndarray:
    return fetch(vector, start, stop).view(np.float32)


def _read_rows(
    tensor: TensorInfo, layout: Layout, first_row: int, fetch: TensorReader, start: int, stop: int
) -> TensorRows:
    """Quantized rows keep their codes and scales, so that the same format stores them again without rounding."""
    start, stop = first_row + start, first_row + stop
    tiles = fetch(tensor, start // LANES, -(-stop // LANES)).reshape(-1, *layout.shape[1:])
    rows = np.arange(stop - start) + start % LANES  # within `tiles`
    if kind := BLOCK_TYPES.get(layout.precision):
        return replace(from_tiles(kind, tiles, *np.divmod(rows, LANES)), columns=layout.columns)
    if layout.format.quantized:
        return _integer_codes(tiles, layout, *np.divmod(rows, LANES))
    return unpack_rows(tiles, replace(layout, rows=len(tiles) * LANES), rows)


def _integer_codes(tiles: np.ndarray, layout: Layout, blocks: np.ndarray, lanes: np.ndarray) -> Codes:
    """Row lanes[i] of row block blocks[i], for each i, from the tiles that kernels/formats/integer.py describes."""
    bits, halves, has_offsets = layout.format.bits, tiles.view(np.float16), layout.format is INT4_OFFSET
    words = tiles[:, :, SCALE_BYTES:][:, :, : 4 * LANES * bits].view(np.uint32)  # four codes always stay together
    words = words.reshape(*tiles.shape[:2], bits, LANES)[blocks, :, :, lanes]  # [rows, groups, bits]
    if bits == 4:
        words = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=3)
    values = np.ascontiguousarray(words).reshape(len(lanes), -1).view(np.int8)[:, : layout.columns]
    scales = halves[blocks, :, lanes].astype(np.float32)  # [rows, groups]
    if has_offsets:
        return Codes(values, scales, halves[blocks, :, lanes - LANES].astype(np.float32))
    return Codes(values - np.int8(8) if bits == 4 else values, scales)


class ContainerShards(Shards):
    """A container's weights files, on all its drives. Only a copy that has matched its SHA-256 is read."""

    def __init__(self, container: Container) -> None:
        self.manifest, self.files = container.manifest, container.weights_files()
        self.intact: dict[str, tuple[Path, dict[str, Any]]] = {}  # by file: that copy, and its entry for a manifest
        super().__init__([path for file in self.files.values() for path in file.copies])

    def verify(self, report: Report | None) -> None:
        """Call this before `fetch`. Of a file's copies, the first that is intact is taken."""
        self.intact = dict(zip(self.files, intact_copies(list(self.files.values()), CURE, report), strict=True))

    def fetch(self, tensor: TensorInfo, start: int = 0, stop: int | None = None) -> np.ndarray:
        name = tensor.path.name
        stored = replace(tensor, path=self.intact[name][0], offset=self.files[name].block_starts[0] + tensor.offset)
        return super().fetch(stored, start, stop)

    @staticmethod
    def stamp(path: Path) -> tuple[int, int, int] | None:
        """Without ctime, which a new hard link changes."""
        with suppress(OSError):
            status = path.stat()
            return status.st_size, status.st_mtime_ns, status.st_ino
        return None
