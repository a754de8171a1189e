"""Reads a container's tensors a piece at a time, so that memory use does not grow with the model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from laguna_lab.backends.onnx.exportable import GraphForm, graph_form
from laguna_lab.kernels.formats.tiles import Layout, Stack, round_up, unpack_rows
from laguna_lab.kernels.isa import LANES
from laguna_lab.weights.checkpoints.tensors import TensorInfo, read_rows
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.manifest import Record
from .packing import widen

PIECE = 1 << 22  # weights that are read at once


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in a container's file, which is read in pieces as codes, scales or floats."""

    block: Callable[[], TensorInfo]  # verifies the tensor or expert that holds the matrix, and locates it
    offset: int  # within that block
    layout: Layout | Stack
    form: GraphForm

    @property
    def groups(self) -> int:
        """The number of quantization groups in a row."""
        return -(-self.layout.columns // self.form.group)

    def codes(self) -> Iterator[np.ndarray]:
        return (widen(tiles, layout, self.form).codes[: layout.rows] for tiles, layout in self._pieces())

    def scales(self) -> Iterator[np.ndarray]:
        return (widen(tiles, layout, self.form).scales[: layout.rows] for tiles, layout in self._pieces())

    def minimums(self) -> Iterator[np.ndarray]:
        return (widen(tiles, layout, self.form).minimums[: layout.rows] for tiles, layout in self._pieces())

    def floats(self) -> Iterator[np.ndarray]:
        return (unpack_rows(tiles, layout, np.arange(layout.rows)) for tiles, layout in self._pieces())

    def transposed(self) -> Iterator[np.ndarray]:
        """float32 [columns, rows], as MatMul wants it. A large matrix is read once for each band of columns."""
        band = max(8 * PIECE // self.layout.rows, 1)
        for first in range(0, self.layout.columns, band):
            yield np.concatenate([piece[:, first : first + band].copy() for piece in self.floats()]).T

    def _pieces(self) -> Iterator[tuple[np.ndarray, Layout]]:
        """Yield the tiles of a few rows at a time, each with its layout."""
        block = self.block()
        for layout, start, _ in self.layout.sections:
            step, offset = round_up(max(PIECE // layout.columns, 1), LANES), block.offset + self.offset + start
            for first in range(0, layout.rows, step):
                piece = replace(layout, rows=min(step, layout.rows - first))
                tiles = read_rows(replace(block, shape=(1,), offset=offset, nbytes=piece.nbytes))
                yield tiles.reshape(piece.shape), piece
                offset += piece.nbytes


@dataclass(frozen=True)
class ContainerTensors:
    """A container's tensors by their short names: those of one layer, or those outside the layers."""

    container: Container
    layer: int | None = None

    def has(self, name: str) -> bool:
        return self._full(name) in self.container.manifest.dense_shapes()

    def matrix(self, name: str) -> Matrix:
        block = cache(partial(self.container.checked_tensor, self._full(name)))
        layout = self.container.manifest.matrices[self._full(name)]
        return Matrix(block, 0, layout, graph_form(layout))

    def vector(self, name: str) -> np.ndarray:
        return read_rows(self.container.checked_tensor(self._full(name))).view(np.float32).ravel()

    @property
    def record(self) -> Record:
        assert self.layer is not None
        return self.container.manifest.records[self.layer]

    def experts(self, name: str, experts: Sequence[int]) -> list[Matrix]:
        """The matrix `name`, "gate_up" or "down", of each of these routed experts."""
        assert self.layer is not None
        record = self.record
        start = record.gate_up.nbytes if name == "down" else 0
        layout, group = getattr(record, name), min(graph_form(each).group for each in (record.gate_up, record.down))
        form = graph_form(layout)._replace(group=group)  # QMoE has one size of group
        blocks = (cache(partial(self.container.checked_expert, self.layer, expert)) for expert in experts)
        return [Matrix(block, start, layout, form) for block in blocks]

    def _full(self, name: str) -> str:
        return name if self.layer is None else f"layers.{self.layer}.{name}"
