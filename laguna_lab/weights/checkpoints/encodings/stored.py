"""Looks up the tensors that encode one matrix, and checks their types and shapes."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from ..checkpoint import UNROUNDED, Inventory, SourceWeight, TensorReader, TensorRows, floats
from ..names import SourceTensor
from ..tensors import TensorInfo
from .declared import SUPPORTED, Quantization, Scheme

FP8_TYPES = "F8_E4M3", "F8_E5M2"

RowReader = Callable[[TensorReader, int, int], np.ndarray]  # something for each of the matrix's rows start..stop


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


class StoredMatrix:
    """A matrix or vector that a checkpoint must have, in an encoding that is not known yet.

    Its `name` is usually its `module` and ".weight". Makers name their tensors after one or the other.
    """

    def __init__(self, source: SourceTensor, inventory: Inventory, declared: Quantization) -> None:
        self.name, self.module = source.name, source.name.removesuffix(".weight")
        self.inventory, self.declared, self._item = inventory, declared, source.item
        self._stack = () if source.item is None else source.shape[:1]
        self.shape = source.shape[len(self._stack) :]
        self.rows, self.columns = self.shape[0], self.shape[-1]

    def dtype(self, name: str) -> str | None:
        """None if there is no such tensor."""
        return tensor.dtype if (tensor := self.inventory.tensors.get(name)) else None

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Without the axis of a stack."""
        return self.inventory.take(name).shape[len(self._stack) :]

    def take(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> TensorInfo:
        """The tensor, or of a stack this matrix's slice. `shapes` leave out the axis of the stack."""
        if (dtype := self.inventory.take(name).dtype) not in dtypes:
            raise self.inventory.misfit(name, f"is {dtype}, not {' or '.join(dtypes)}. {SUPPORTED[:-1]}")
        return self.inventory.take(name, *((*self._stack, *shape) for shape in shapes)).item(self._item)

    def scalar(self, name: str) -> TensorInfo:
        """[1]."""
        return replace(self.take(name, UNROUNDED, (), (1,)), shape=(1,))

    def scales(
        self, name: str, blocks: Collection[tuple[int, int]], dtypes: tuple[str, ...] = (*UNROUNDED, *FP8_TYPES)
    ) -> Scales:
        """A scale for each of some block among `blocks`, for each row, or for the whole matrix."""
        shape = self.shape_of(name)
        grid = (1, 1) if math.prod(shape) == 1 else (*shape, 1) if len(shape) == 1 else shape
        if len(grid) == 4 and grid[1::2] == (1, 1):  # ModelOpt keeps the axes within a block
            grid = grid[::2]
        return Scales(replace(self.take(name, dtypes, shape), shape=grid), *self.block_of(name, grid, blocks))

    def block_of(self, name: str, grid: tuple[int, ...], blocks: Collection[tuple[int, int]]) -> tuple[int, int]:
        """The rows and columns that share one of the `grid` scales in tensor `name`."""
        rows, columns = self.rows, self.columns

        def fitting(*choices: tuple[int, int]) -> set[tuple[int, int]]:
            return {(min(r, rows), min(c, columns)) for r, c in choices if grid == (-(-rows // r), -(-columns // c))}

        found = fitting(*blocks) or fitting((1, columns), (rows, columns))
        if len(found) != 1:
            why = "no group size" if not found else "more than one group size"
            shape = list(self.shape_of(name))
            raise self.inventory.misfit(name, f"has shape {shape}, which fits {why} that config.json declares")
        return found.pop()

    def weight(
        self, scheme: Scheme, read: Callable[[TensorReader, int, int], TensorRows], *tensors: TensorInfo | None
    ) -> SourceWeight:
        """`tensors` are all that `read` fetches, the weights first."""
        used = tuple(filter(None, tensors))
        return SourceWeight(self.name, scheme.kind, self.rows, used, read, scheme.holds, scheme.to_int4)

    def unquantized(self) -> SourceWeight:
        tensor = self.take(self.name, UNROUNDED, self.shape)
        return self.weight(
            Scheme(tensor.dtype), lambda fetch, *rows: floats(fetch(tensor, *rows), tensor.dtype), tensor
        )
