"""Checkpoint -> container, a few rows at a time, so that memory use does not grow with the model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.hub import SIDE_FILES
from ..errors import LagunaError
from ..kernels.isa import LANES
from ..kernels.jit import default_threads, using_threads
from ..kernels.quantize import LARGEST_WEIGHT, quantize
from ..kernels.tiles import Layout, round_up
from ..probes import Report
from ..spec import ModelSpec
from .manifest import DENSE_FILE, Manifest, experts_file
from .writer import write_file, write_weights

PIECE = 1 << 20  # weights that are read and rounded at once


def choose_precision(spec: ModelSpec, experts: str, dense: str) -> dict[str, str]:
    """Routers are never rounded, as that flips their near ties. Embeddings and the head suffer most from int4."""
    precision = {}
    for name, shape in spec.dense_shapes():
        if name.endswith(".router"):
            precision[name] = "f32"
        elif len(shape) == 2:
            precision[name] = "int8" if dense == "int4" and name in ("embedding", "head") else dense
    for layer in spec.moe_layers:
        precision |= {f"layers.{layer}.experts.{name}": experts for name in spec.expert_shapes(layer)}
    return precision


def write_container(
    checkpoint: Checkpoint,
    folders: list[Path],
    precision: dict[str, str],
    source: dict[str, Any],
    report: Report | None = None,
) -> None:
    """Fill the folders that writer.claim_all holds."""
    manifest = Manifest(checkpoint.spec, precision, source, files={})
    for name in SIDE_FILES:
        if (checkpoint.folder / name).exists():
            manifest.files[name] = write_file(folders[0] / name, [(checkpoint.folder / name).read_bytes()])
    contents = {DENSE_FILE: _dense(checkpoint, manifest)}
    contents |= {experts_file(layer): _experts(checkpoint, manifest, layer) for layer in manifest.records}
    write_weights(folders, manifest, contents, "Converting", report)


def _dense(checkpoint: Checkpoint, manifest: Manifest) -> Iterator[np.ndarray]:
    for name, (_, shape) in manifest.entries()[DENSE_FILE].items():
        if name in manifest.matrices:
            yield from _matrix(checkpoint, name, manifest.matrices[name])
        else:
            yield _read(checkpoint, name, 0, shape[0], "f32")


def _experts(checkpoint: Checkpoint, manifest: Manifest, layer: int) -> Iterator[np.ndarray]:
    record = manifest.records[layer]
    for expert in range(manifest.spec.moe_layers[layer].experts):
        yield from _matrix(checkpoint, f"layers.{layer}.experts.{expert}.gate_up", record.gate_up)
        yield from _matrix(checkpoint, f"layers.{layer}.experts.{expert}.down", record.down)
        yield np.zeros(record.nbytes - record.gate_up.nbytes - record.down.nbytes, np.uint8)


def _matrix(checkpoint: Checkpoint, name: str, layout: Layout) -> Iterator[np.ndarray]:
    step = round_up(PIECE // layout.columns, LANES)
    for start in range(0, layout.rows, step):
        rows = _read(checkpoint, name, start, start + step, layout.precision)
        with using_threads(default_threads()):
            tiles = quantize(rows, layout.precision)
        yield tiles


def _read(checkpoint: Checkpoint, name: str, start: int, stop: int, precision: str) -> np.ndarray:
    rows = checkpoint.read(name, start, stop)
    peak = np.maximum(rows.max(), -rows.min())
    if not np.isfinite(peak):
        raise LagunaError(f"Tensor {checkpoint.origin(name)} holds NaN or infinity: the checkpoint is damaged.")
    if precision != "f32" and peak > LARGEST_WEIGHT:
        raise LagunaError(f"Tensor {checkpoint.origin(name)} holds {peak:g}, too large for {precision}. Use f32.")
    return rows
