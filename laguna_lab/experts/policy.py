"""The Policy seam: which expert is evicted when the cache is full. A policy does no I/O and never alters routing."""

import bisect
import math
from array import array
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

Key = tuple[int, int]  # layer, expert


class Request(NamedTuple):
    """One event: the experts that one layer needs for one forward pass."""

    layer: int
    chosen: np.ndarray  # [T, K]: each token's experts. In decode, T is above 1 with drafts or several sequences
    experts: list[int]  # the distinct experts, in the order in which they were chosen
    prefill: bool  # the pass holds tokens of a prompt

    @classmethod
    def of(cls, layer: int, chosen: np.ndarray, prefill: bool = False) -> "Request":
        """For a trace or a test, where several tokens at once always mean a prefill."""
        return cls(layer, chosen, list(dict.fromkeys(chosen.ravel().tolist())), prefill or len(chosen) > 1)


class Policy:
    """Chooses which expert to evict. It sees every request, but no admission of a pinned expert or a mere guess."""

    _cached_mask: np.ndarray | None = None  # the index sets it, once the policy is made

    def __init__(self, routing_ema: np.ndarray) -> None:
        self.routing_ema = routing_ema  # [layers, E]: each expert's recent uses per token. Read-only, and kept current

    def cached_mask(self) -> np.ndarray:
        """Which experts are in the cache, pinned ones too: read-only bool [layers, E]."""
        return np.zeros(self.routing_ema.shape, bool) if self._cached_mask is None else self._cached_mask

    def requested(self, request: Request) -> None:
        """Called before any of the request's experts is admitted."""

    def admitted(self, key: Key) -> None:
        pass

    def victim(self, in_use: Container[Key]) -> Key:
        """The admitted expert to evict next, of those not in use. There always is one. The cache may yet keep it."""
        raise NotImplementedError("a Policy must define victim")

    def evicted(self, key: Key) -> None:
        pass

    def worth(self, key: Key) -> float:
        """In prefill, a miss is admitted only if it is worth more than the victim."""
        return self.routing_ema.item(key)


NewPolicy = Callable[[np.ndarray], Policy]


class ScoredPolicy(Policy):
    """A policy that only has to score experts: the one with the lowest score is evicted."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        # layer * E + expert of each admitted expert. They are sorted, so that ties go to the first.
        self._admitted_indices = array("q")

    def scores(self) -> np.ndarray:
        """Finite numbers, [layers, E]."""
        raise NotImplementedError("a ScoredPolicy must define scores")

    def admitted(self, key: Key) -> None:
        bisect.insort(self._admitted_indices, key[0] * self.routing_ema.shape[1] + key[1])

    def victim(self, in_use: Container[Key]) -> Key:
        all_scores = np.asarray(self.scores(), np.float64)
        if all_scores.shape != self.routing_ema.shape:
            raise ValueError(f"scores must have the shape {self.routing_ema.shape}, not {all_scores.shape}")
        scores = all_scores.take(np.array(self._admitted_indices))
        while math.isfinite(scores.item(lowest := int(scores.argmin()))):
            key = divmod(self._admitted_indices[lowest], all_scores.shape[1])
            if key not in in_use:
                return key
            scores[lowest] = np.inf
        raise ValueError("scores must be finite")

    def evicted(self, key: Key) -> None:
        del self._admitted_indices[
            bisect.bisect_left(self._admitted_indices, key[0] * self.routing_ema.shape[1] + key[1])
        ]
