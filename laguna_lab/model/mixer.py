"""The Mixer seam: a layer's way of seeing earlier tokens, and what it keeps of them."""

from typing import Any, Protocol, Self

import numpy as np

from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LatentSpec
from .attention import Attention
from .batch import Batch
from .delta_net import DeltaNet
from .latent_attention import LatentAttention

# The class for each kind of spec. Its `State` is the class of its MixerState.
MIXERS: dict[type, Any] = {AttentionSpec: Attention, DeltaNetSpec: DeltaNet, LatentSpec: LatentAttention}


class MixerState(Protocol):
    """What one layer keeps of one sequence. state.py joins those of all layers, and looks inside none."""

    arrays: list[np.ndarray]  # all that it holds, in the order of a saved prefix
    oldest: int  # positions before this one have been overwritten

    @staticmethod
    def nbytes(spec: Any, kv_capacity: int, precision: str) -> int:
        """Its size, for the memory plan."""

    @staticmethod
    def snapshot_bytes(spec: Any, kv_capacity: int, precision: str) -> int: ...

    @staticmethod
    def traffic(spec: Any, precision: str) -> dict[int | None, int]:
        """What a decoded token passes over: {the most positions, or None for all: the bytes of each}."""

    @property
    def earliest(self) -> int:
        """The least length, but for 0, from which it can go on."""

    def resize(self, kv_capacity: int) -> None: ...

    def copy(self) -> Self: ...

    def snapshot(self) -> Any:
        """A copy of what later tokens may overwrite, or None if they overwrite nothing."""

    def restore(self, snapshot: Any) -> None: ...


class Mixer(Protocol):
    """The half of a layer in which tokens meet. Everything else treats each row alone."""

    def new_state(self, context: int, precision: str) -> MixerState: ...

    def __call__(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        """[T, D] -> [T, D]. Each span's rows see that span's state, and are added to it."""
