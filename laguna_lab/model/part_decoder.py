"""Some of the model's layers, for one stage of a cluster."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.weights.container.manifest import StageManifest
from .batch import Batch
from .decoder import Decoder
from .state import SequenceState
from .weights import Weights


class Elsewhere:
    """What a State has in the place of a layer that an earlier stage runs: nothing."""

    oldest = earliest = 0
    arrays: tuple[np.ndarray, ...] = ()

    def resize(self, kv_capacity: int) -> None:
        """It has no size."""

    def copy(self) -> Self:
        return type(self)()

    def snapshot(self) -> None:
        return None


class PartDecoder(Decoder):
    """A decoder whose input is the residual stream, unless it is the first; and whose output is, unless it is the last.

    The input is `batch.shared["input"]`. The output takes the place of the logits.
    """

    def __init__(
        self, part: StageManifest, weights: Weights, experts: ExpertCache, *, stages: int, **sizes: Any
    ) -> None:
        self.part, self.stages = part, stages
        super().__init__(part, weights, experts, **sizes)
        self._one_row = np.empty((1, part.spec.hidden_size), np.float32)  # a graph holds this address

    def new_state(self) -> SequenceState:
        before: list[Any] = [Elsewhere() for _ in range(self.part.first)]  # a mixer finds its state by its number
        return SequenceState(before + super().new_state().layers)

    def forward(self, batch: Batch) -> Iterator[float]:
        if self.part.first and len(batch.ids) == 1:
            self._one_row[:] = batch.shared["input"]
        return super().forward(batch)

    def embed(self, ids: np.ndarray, batch: Batch) -> np.ndarray:
        if not self.part.first:
            return super().embed(ids, batch)
        return self._one_row if len(batch.ids) == 1 else np.array(batch.shared.pop("input"))

    def unembed(self, x: np.ndarray) -> np.ndarray:
        return super().unembed(x) if self.part.is_last else x
