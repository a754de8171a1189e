"""A conversion as a list of small jobs: each turns a few rows of the checkpoint into bytes at one place in one file."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..checkpoints.checkpoint import Checkpoint, Fetch, Part
from ..checkpoints.tensors import TensorInfo
from ..errors import LagunaError
from ..kernels.format_f32 import F32
from ..kernels.isa import LANES
from ..kernels.quantize import LARGEST_WEIGHT, round_matrix
from ..kernels.tiles import Layout, round_up
from ..kernels.weight_format import Format, Rounded
from .manifest import DENSE_FILE, Manifest, experts_file

PIECE = 1 << 20  # weights that are read and rounded at once

Rows = tuple[Part, int, int]  # a part's rows, from start to stop


class BadWeights(LagunaError):
    """The error for a checkpoint whose own numbers are at fault, such as NaN, so that trying again cannot help."""


@dataclass(frozen=True, slots=True)
class Job:
    """A few rows of the checkpoint, and the place in the container where their bytes go."""

    stage: int  # the last shard that it reads
    file: str
    offset: int  # within the file's data
    rows: tuple[Rows, ...]
    layout: Layout | None  # of these rows; None for a vector

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else 4 * sum(stop - start for _, start, stop in self.rows)

    @property
    def format(self) -> Format:
        return self.layout.format if self.layout else F32

    @property
    def keeps_codes(self) -> bool:
        return all(part.holds in self.format.holds for part, _, _ in self.rows)

    def run(self, fetch: Fetch) -> Rounded:
        with np.errstate(all="ignore"):  # what overflows is refused below
            pieces = [part.read(fetch, start, stop) for part, start, stop in self.rows]
            if self.keeps_codes and self.format.repack:
                rounded = self.format.repack(pieces)
                if np.isfinite(rounded.error + rounded.size):
                    return rounded
            floats = [piece if isinstance(piece, np.ndarray) else piece.floats() for piece in pieces]
            for (part, _, _), weights in zip(self.rows, floats, strict=True):
                _check(part, weights, self.format)
            if self.keeps_codes:
                raise _bad(self.rows[0][0], "has a scale that is too large for float16. Use f32")
        weights = floats[0] if len(floats) == 1 else np.concatenate(floats)
        return round_matrix(weights, self.format.name) if self.layout else Rounded(weights.view(np.uint8))


def list_jobs(checkpoint: Checkpoint, manifest: Manifest, stage_of: Callable[[TensorInfo], int]) -> list[Job]:
    """In the order of the shards, and then of the bytes that they write."""
    jobs = []
    for name, file, offset, layout in _places(manifest):
        for rows in _cut(checkpoint.parts[name], layout):
            stage = max(stage_of(tensor) for part, _, _ in rows for tensor in part.tensors)
            count = sum(stop - start for _, start, stop in rows)
            jobs.append(Job(stage, file, offset, rows, layout and _layout(count, layout.columns, layout.precision)))
            offset += jobs[-1].nbytes
    return sorted(jobs, key=lambda job: job.stage)


_layout = functools.lru_cache(256)(Layout)  # a large model has 100,000 jobs, and a few dozen layouts


def _places(manifest: Manifest) -> Iterator[tuple[str, str, int, Layout | None]]:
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


def _cut(parts: list[Part], layout: Layout | None) -> Iterator[tuple[Rows, ...]]:
    """Runs of whole tiles. One ends with its part where it can, since the next part may be of another kind."""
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


def _check(part: Part, weights: np.ndarray, wanted: Format) -> None:
    peak = np.maximum(weights.max(), -weights.min())
    if not np.isfinite(peak):
        raise _bad(part, "holds NaN or infinity: the checkpoint is damaged")
    if wanted.quantized and peak > LARGEST_WEIGHT:
        raise _bad(part, f"holds {peak:g}, too large for {wanted.name}. Use f32")


def _bad(part: Part, why: str) -> BadWeights:
    return BadWeights(f"{part.tensors[0].path}: tensor {part.name} {why}.")
