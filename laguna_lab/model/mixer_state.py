"""What one layer keeps of one sequence. Each mixer's state is a subclass, and state.py joins those of all layers."""

import copy
import math
from functools import cached_property
from typing import Any, Self

import numpy as np

from laguna_lab.kernels.runtime.spans import types_of
from laguna_lab.system.memory import mapped_zeros
from .batch import Span

Shapes = list[tuple[tuple[int, ...], str]]  # of each array, with its dtype


class MixerState:
    """Arrays whose shapes follow from a capacity in tokens. This base class has none: another stage runs its layer."""

    overwrites = False  # later tokens overwrite what earlier ones left, so going far back takes a snapshot
    oldest = 0  # positions before this one have been overwritten

    def __init__(self, spec: Any, context: int, precision: str) -> None:
        self.spec, self.precision = spec, precision
        self.arrays = self.allocate(0)  # in the order of a saved prefix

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
            self.arrays = _copy_into(self.allocate(kv_capacity), self.arrays)

    def allocate(self, kv_capacity: int) -> list[np.ndarray]:
        return [mapped_zeros(shape, dtype) for shape, dtype in self.shapes(self.spec, kv_capacity, self.precision)]

    def copy(self, kv_capacity: int) -> Self:
        twin = copy.copy(self)
        twin.arrays = _copy_into(self.allocate(kv_capacity), self.arrays)
        return twin

    # A state that `overwrites` is saved whole, as a snapshot. Any other is saved by rows, one for each position.

    def snapshot(self, length: int) -> tuple[list[np.ndarray], int]:
        """A copy of the arrays, which hold `length` tokens, and `oldest`."""
        arrays = _copy_into(self.allocate(length), self.arrays)
        self.erase_outside(arrays, self.oldest, length)
        return arrays, self.oldest

    def restore(self, snapshot: tuple[list[np.ndarray], int]) -> None:
        arrays, self.oldest = snapshot
        _copy_into(self.arrays, arrays)

    def copy_rows(self, start: int, end: int) -> list[np.ndarray]:
        """These positions, laid out as in a state of that many tokens. `start` is a multiple of attention's TILE."""
        arrays = _copy_into(self.allocate(end - start), self._views_from(start))
        self.erase_outside(arrays, 0, end - start)
        return arrays

    def restore_rows(self, start: int, arrays: list[np.ndarray]) -> None:
        _copy_into(self._views_from(start), arrays)

    def erase_outside(self, arrays: list[np.ndarray], first: int, end: int) -> None:
        """Zero what other tokens left in a copy's unused slots. A system prompt's file must hold no user's text."""

    def _views_from(self, start: int) -> list[np.ndarray]:
        """The arrays without their first `start` positions. The axis of positions is the one that capacity grows."""
        skipped, fixed = (self.shapes(self.spec, tokens, self.precision) for tokens in (start, 0))
        return [
            array[tuple(slice(a - b, None) for a, b in zip(shape, empty_shape, strict=True))]
            for array, (shape, _), (empty_shape, _) in zip(self.arrays, skipped, fixed, strict=True)
        ]


def array_bytes(shapes: Shapes) -> list[int]:
    return [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shapes]


def _copy_into(targets: list[np.ndarray], sources: list[np.ndarray]) -> list[np.ndarray]:
    """Copy as much of each array as both have. Returns `targets`."""
    for target, source in zip(targets, sources, strict=True):
        common = tuple(map(slice, map(min, target.shape, source.shape)))
        target[common] = source[common]
    return targets
