"""A conversion as a list of small jobs: each turns a few rows of the checkpoint into bytes at one place in one file."""

import functools
import itertools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.f32 import F32
from laguna_lab.kernels.formats.quantize import LARGEST_WEIGHT, round_matrix
from laguna_lab.kernels.formats.tiles import Layout, Stack, round_up
from laguna_lab.kernels.formats.weight_format import Format, Rounded
from laguna_lab.kernels.isa import LANES
from laguna_lab.weights.checkpoints.checkpoint import Checkpoint, SourceWeight, TensorReader, TensorRows
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from .manifest import DENSE_FILE, Manifest, experts_file

PIECE = 1 << 20  # weights that are read and rounded at once

LAST = 1 << 30  # the layer number given to the final norm and the head

RowRange = tuple[SourceWeight, int, int]  # a part's rows, from start to stop


class BadWeights(LagunaError):
    """The error for a checkpoint whose own numbers are at fault, such as NaN, so that trying again cannot help."""


class ExpertMatrix(NamedTuple):
    """Which expert matrix a calibrated job quantizes."""

    layer: int
    expert: int
    gate_up: tuple[RowRange, ...]  # for `down`: the rows of gate_up, which make its inputs. Empty for gate_up


@dataclass(frozen=True, slots=True)
class ConversionJob:
    """A few rows of the checkpoint, and the place in the container where their bytes go."""

    stage: int  # the last shard that it reads
    file: str
    offset: int  # within the file's data
    rows: tuple[RowRange, ...]
    layout: Layout | None  # the layout of these rows; None for a vector
    calibrated: ExpertMatrix | None = None

    @property
    def tensors(self) -> Iterator[TensorInfo]:
        """The checkpoint's tensors that the job reads."""
        rows = self.rows + self.calibrated.gate_up if self.calibrated else self.rows
        return (tensor for part, _, _ in rows for tensor in part.tensors)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else 4 * sum(stop - start for _, start, stop in self.rows)

    @property
    def format(self) -> Format:
        return self.layout.format if self.layout else F32

    @property
    def only_repacks(self) -> bool:
        """Does the format store the checkpoint's quantized values as they are, with no requantization?"""
        return all(part.holds in self.format.holds for part, _, _ in self.rows)

    def run(self, fetch: TensorReader, calibrate: Callable[..., Rounded] | None = None) -> Rounded:
        with np.errstate(all="ignore"):  # overflow is reported below
            pieces = _read(fetch, self.rows)
            if self.only_repacks and self.format.repack:
                rounded = self.format.repack(pieces)
                if np.isfinite(rounded.error + rounded.size):
                    return rounded
            weights = _checked_floats(self.rows, pieces, self.format)
            if self.only_repacks:
                raise _bad(self.rows[0][0], "has a scale that is too large for float16. Use f32")
            if (which := self.calibrated) and calibrate:
                gate_up = _checked_floats(which.gate_up, _read(fetch, which.gate_up), F32) if which.gate_up else None
                return calibrate(which, weights, gate_up, self.format.name)
        return round_matrix(weights, self.format.name) if self.layout else Rounded(weights.view(np.uint8))


def list_jobs(
    checkpoint: Checkpoint, manifest: Manifest, stage_of: Callable[[TensorInfo], int], calibrated: Container[str] = ()
) -> list[ConversionJob]:
    """All jobs, by stage and then by output offset. `calibrated` lists the formats of experts to calibrate."""
    jobs, layers = [], []
    for name, file, start, whole in _places(manifest):
        words, parts = name.split("."), checkpoint.parts[name]
        sections = whole.sections if whole else [(None, 0, 0)]
        for number, (layout, skipped, _) in enumerate(sections):
            own, offset = parts if len(sections) == 1 else [parts[number]], start + skipped
            job = ConversionJob(0, file, offset, _all_rows(own), layout)
            if file != DENSE_FILE and job.format.name in calibrated and not job.only_repacks:
                gate_up = checkpoint.parts[name.replace("down", "gate_up")] if words[-1] == "down" else []
                some = [replace(job, calibrated=ExpertMatrix(int(words[1]), int(words[3]), _all_rows(gate_up)))]
            else:
                some = list(_pieces(job, own))
            jobs += [replace(each, stage=max(map(stage_of, each.tensors))) for each in some]
            layers += [int(words[1]) if words[0] == "layers" else 0 if name == "embedding" else LAST] * len(some)
    return sorted(_delay_calibrated(jobs, layers) if calibrated else jobs, key=lambda job: job.stage)


def _pieces(job: ConversionJob, parts: list[SourceWeight]) -> Iterator[ConversionJob]:
    """Cut the job of a whole matrix into jobs of about PIECE weights."""
    offset, layout = job.offset, job.layout
    for rows in _cut(parts, layout):
        count = sum(stop - start for _, start, stop in rows)
        piece = ConversionJob(0, job.file, offset, rows, layout and _layout(count, layout.columns, layout.precision))
        yield piece
        offset += piece.nbytes


def _delay_calibrated(jobs: list[ConversionJob], layers: list[int]) -> Iterator[ConversionJob]:
    """Delay each calibrated job until the stage when all layers up to its own are converted: it has to run them."""
    last: dict[int, int] = {}
    for job, layer in zip(jobs, layers, strict=True):
        last[layer] = max(last.get(layer, 0), job.stage)
    ready = {layer: max(stage for other, stage in last.items() if other <= layer) for layer in last}
    return (replace(job, stage=ready[job.calibrated.layer]) if job.calibrated else job for job in jobs)


_layout = functools.lru_cache(256)(Layout)  # a large model has 100,000 jobs, and a few dozen layouts


def _places(manifest: Manifest) -> Iterator[tuple[str, str, int, Layout | Stack | None]]:
    offset = 0
    for name, (_, shape) in manifest.entries()[DENSE_FILE].items():
        layout = manifest.matrices.get(name)
        yield name, DENSE_FILE, offset, layout
        offset += layout.nbytes if layout else 4 * shape[0]
    for layer, record in manifest.records.items():
        for expert in range(manifest.spec.moe_layers[layer].experts):
            name, file, offset = f"layers.{layer}.experts.{expert}", experts_file(layer), expert * record.nbytes
            yield f"{name}.gate_up", file, offset, record.gate_up
            yield f"{name}.down", file, offset + record.gate_up.nbytes, record.down


def _cut(parts: list[SourceWeight], layout: Layout | None) -> Iterator[tuple[RowRange, ...]]:
    """Cut rows into runs of whole tiles. A run ends with its part if it can, as the next part's type may differ."""
    edges = [0, *itertools.accumulate(part.rows for part in parts)]
    step = round_up(max(PIECE // layout.columns, 1), LANES) if layout else edges[-1]
    for first, end in itertools.pairwise([*(edge for edge in edges[:-1] if edge % LANES == 0), edges[-1]]):
        for start in range(first, end, step):
            stop = min(start + step, end)
            yield tuple(
                (part, max(start - edge, 0), min(stop - edge, part.rows))
                for part, edge in zip(parts, edges, strict=False)
                if edge < stop and start < edge + part.rows
            )


def _all_rows(parts: list[SourceWeight]) -> tuple[RowRange, ...]:
    return tuple((part, 0, part.rows) for part in parts)


def _read(fetch: TensorReader, rows: tuple[RowRange, ...]) -> list[TensorRows]:
    return [part.read(fetch, start, stop) for part, start, stop in rows]


def _checked_floats(rows: tuple[RowRange, ...], pieces: list[TensorRows], wanted: Format) -> np.ndarray:
    floats = [piece if isinstance(piece, np.ndarray) else piece.floats() for piece in pieces]
    for (part, _, _), weights in zip(rows, floats, strict=True):
        peak = np.maximum(weights.max(), -weights.min())
        if not np.isfinite(peak):
            raise _bad(part, "holds NaN or infinity: the checkpoint is damaged")
        if wanted.quantized and peak > LARGEST_WEIGHT:
            raise _bad(part, f"holds {peak:g}, too large for {wanted.name}. Use f32")
    return floats[0] if len(floats) == 1 else np.concatenate(floats)


def _bad(part: SourceWeight, why: str) -> BadWeights:
    return BadWeights(f"{part.tensors[0].path}: tensor {part.name} {why}.")
