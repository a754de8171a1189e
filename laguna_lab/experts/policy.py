"""The Policy seam: which expert leaves when the cache is full. A policy does no I/O and never alters routing."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

Key = tuple[int, int]  # layer, expert


class Request(NamedTuple):
    """One event: the experts that one layer needs for one token, or for one chunk of a prompt."""

    layer: int
    chosen: np.ndarray  # [T, K]: each token's experts
    experts: list[int]  # the distinct ones, in file order
    prefill: bool

    @classmethod
    def of(cls, layer: int, chosen: np.ndarray) -> "Request":
        return cls(layer, chosen, sorted(set(chosen.ravel().tolist())), len(chosen) > 1)


class Policy:
    """Is told of every request, and of each expert that it may evict. It need not hear of pinned or guessed ones."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        self.routing_ema = routing_ema  # [layers, E]: each expert's recent uses per token. Read-only, and kept current

    def requested(self, request: Request) -> None:
        """Called before any of the request's experts is admitted."""

    def admitted(self, key: Key) -> None:
        pass

    def victim(self, in_use: Container[Key]) -> Key:
        """The admitted expert that should leave next, of those not in use. There always is one. It may be spared."""
        raise NotImplementedError

    def evicted(self, key: Key) -> None:
        pass


class ScoredPolicy(Policy):
    """A policy that only has to score experts: the lowest leaves."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self._absent = np.full(routing_ema.shape, np.inf)  # 0 where an expert is cached

    def scores(self) -> np.ndarray:
        """Finite numbers, [layers, E]."""
        raise NotImplementedError

    def admitted(self, key: Key) -> None:
        self._absent[key] = 0

    def victim(self, in_use: Container[Key]) -> Key:
        scores = self.scores() + self._absent
        while (key := divmod(int(scores.argmin()), scores.shape[1])) in in_use and scores[key] != np.inf:
            scores[key] = np.inf
        return key

    def evicted(self, key: Key) -> None:
        self._absent[key] = np.inf
