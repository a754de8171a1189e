"""What one layer keeps of one sequence. Each mixer's state is a subclass, and state.py joins those of all layers."""

import copy
import math
from functools import cached_property
from typing import Any, Self

import numpy as np

from laguna_lab.kernels.runtime.spans import types_of
from laguna_lab.system.memory import mapped_copy, mapped_zeros
from .batch import Span

Shapes = list[tuple[tuple[int, ...], str]]  # of each array, with its dtype


class MixerState:
    """Arrays whose shapes follow from a capacity in tokens. This base class has none: another stage runs its layer."""

    overwrites = False  # later tokens overwrite what earlier ones left, so going far back takes a snapshot
    oldest = 0  # positions before this one have been overwritten

    def __init__(self, spec: Any, context: int, precision: str) -> None:
        self.spec, self.precision = spec, precision
        self.arrays = self._allocate(0)  # in the order of a saved prefix

    @staticmethod
    def shapes(spec: Any, kv_capacity: int, precision: str) -> Shapes:
        return []

    @classmethod
    def nbytes(cls, spec: Any, kv_capacity: int, precision: str) -> int:
        """Its size, for the memory plan."""
        return sum(array_bytes(cls.shapes(spec, kv_capacity, precision)))

    @classmethod
    def snapshot_bytes(cls, spec: Any, kv_capacity: int, precision: str) -> int:
        return cls.nbytes(spec, kv_capacity, precision) if cls.overwrites else 0

    @classmethod
    def traffic(cls, spec: Any, precision: str) -> dict[int | None, int]:
        """The memory that a decoded token reads: {the most positions, or None for all: the bytes of each}."""
        return {}

    @property
    def step_arrays(self) -> list[np.ndarray]:
        """What the mixer's steps get as their `state`."""
        return self.arrays

    @cached_property
    def array_types(self) -> tuple[np.ndarray, ...]:
        return types_of(self.step_arrays)

    @property
    def earliest(self) -> int:
        """The least length, other than 0, that it can be cut back to."""
        return 0

    def begin(self, span: Span) -> None:
        """Called before a span passes the layer, if the state `overwrites`."""

    def resize(self, kv_capacity: int) -> None:
        shapes = self.shapes(self.spec, kv_capacity, self.precision)
        if [shape for shape, _ in shapes] != [array.shape for array in self.arrays]:
            self.arrays = _copy_into(self._allocate(kv_capacity), self.arrays)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.arrays = [mapped_copy(array) for array in self.arrays]
        return twin

    def snapshot(self) -> tuple[list[np.ndarray], int] | None:
        return ([mapped_copy(array) for array in self.arrays], self.oldest) if self.overwrites else None

    def restore(self, snapshot: tuple[list[np.ndarray], int]) -> None:
        arrays, self.oldest = snapshot
        _copy_into(self.arrays, arrays)

    def _allocate(self, kv_capacity: int) -> list[np.ndarray]:
        return [mapped_zeros(shape, dtype) for shape, dtype in self.shapes(self.spec, kv_capacity, self.precision)]


def array_bytes(shapes: Shapes) -> list[int]:
    return [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shapes]


def _copy_into(targets: list[np.ndarray], sources: list[np.ndarray]) -> list[np.ndarray]:
    """Copy as much of each array as both have. Returns `targets`."""
    for target, source in zip(targets, sources, strict=True):
        common = tuple(map(slice, map(min, target.shape, source.shape)))
        target[common] = source[common]
    return targets
