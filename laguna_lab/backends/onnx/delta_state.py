"""A delta net's state for one sequence, in a device's memory: each head's matrix, and the convolution's last inputs.

A token cannot be taken out of a matrix, so this state cannot be cut back at all. Going back takes a snapshot.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from laguna_lab.model.state import Snapshot
from laguna_lab.spec import DeltaNetSpec
from .binding import Values
from .copying import Array, copy_whole, zeros_for
from .device import Device, Tensor
from .state import NEVER, FilePart, TokenStep

A = TypeVar("A", Tensor, np.ndarray)
FLOAT = np.dtype(np.float32)  # on every target, as errors would add up from token to token


def state_shapes(spec: DeltaNetSpec) -> dict[str, tuple[int, ...]]:
    """By the graph's names. A convolution of one tap is given a second, of zeros, so that no tensor is empty."""
    return {
        "conv_inputs": (1, max(spec.taps - 1, 1), spec.channels),
        "matrices": (1, spec.value_heads, spec.key_dim, spec.value_dim),
    }


class DeltaTensors(NamedTuple):
    """One copy of the state."""

    tensors: Sequence[Array]  # in the order of `state_shapes`
    length: int  # the tokens that have passed it


class DeviceDeltaState:
    """One layer's delta net: a DeviceState.

    A step reads one of two buffers and writes the other, so a run that is repeated or dropped spoils nothing. All
    layers alternate in step, and all start again from their first buffer. So decode needs only two CUDA graphs.
    """

    overwrites = True

    def __init__(self, spec: DeltaNetSpec, device: Device) -> None:
        self.spec, self.device, self._shapes = spec, device, state_shapes(spec)
        self._buffers: list[list[Tensor]] = []
        self.current = DeltaTensors((), 0)

    @property
    def earliest(self) -> int:
        """After a pass was dropped, this is beyond the sequence's length, which then cannot be cut back to."""
        return self.current.length

    def resize(self, kv_capacity: int, length: int) -> None:
        self._buffers = self._buffers or [self._blank(), self._blank()]

    @contextmanager
    def stepping(self, step: TokenStep) -> Iterator[tuple[Values, Values]]:
        if not step.start:
            self.restore((self.allocate(0), 0))
        old, length = self.current
        assert length == step.start
        new = self._buffers[old is self._buffers[0]]
        yield dict(zip(self._shapes, old, strict=True)), {f"new_{k}": v for k, v in zip(self._shapes, new, strict=True)}
        self.current = DeltaTensors(new, step.start + step.count)

    def clear(self) -> None:
        self.current = DeltaTensors((), 0)  # the first step zeroes a buffer

    def copy(self, kv_capacity: int) -> "DeviceDeltaState":
        twin = DeviceDeltaState(self.spec, self.device)
        twin.resize(kv_capacity, 0)
        twin.restore(self.current)
        return twin

    def fill(self, snapshot: Snapshot, layer: int) -> None:
        snapshot.layers[layer] = DeltaTensors(self._copied(self.current.tensors, self._blank()), self.current.length)
        snapshot.earliest = max(snapshot.earliest, self.earliest)

    def restore(self, saved: tuple[Sequence[Array], int]) -> None:
        tensors, length = saved
        self.current = DeltaTensors((), NEVER)  # if this is interrupted, the state cannot be cut back
        self.current = DeltaTensors(self._copied(tensors, self._buffers[0]), length)

    def copy_rows(self, start: int, end: int, to_ram: bool) -> None:
        """It has no rows."""

    def restore_rows(self, start: int, arrays: Sequence[Array] | None) -> None:
        self.current = DeltaTensors((), NEVER)

    def allocate(self, kv_capacity: int) -> list[np.ndarray]:
        return [zeros_for(shape, FLOAT) for shape in self._shapes.values()]

    def for_file(self, saved: DeltaTensors | None, length: int) -> FilePart:
        return FilePart(length, length, lambda: self._copied((saved or self.current).tensors, self.allocate(length)))

    def _blank(self) -> list[Tensor]:
        return [self.device.empty(shape, FLOAT) for shape in self._shapes.values()]

    def _copied(self, sources: Sequence[Array], targets: list[A]) -> list[A]:
        """`targets`, filled with whatever tensors `sources` has."""
        for source, target in zip(sources, targets, strict=False):
            copy_whole(self.device, source, target)
        return targets
