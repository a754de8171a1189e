"""Eviction policies that need a trace: Belady's, which looks ahead in it, and a static one that learns from it."""

import numpy as np

from laguna_lab.experts.index import CacheIndex
from laguna_lab.experts.policy import Key, Request, ScoredPolicy
from .trace import Trace


class Static(ScoredPolicy):
    """Never evicts the experts that a training trace used most. The other experts share the last few slots."""

    def __init__(self, routing_ema: np.ndarray, uses: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.table = np.zeros(routing_ema.shape)  # each expert's score
        layers, experts = np.minimum(uses.shape, routing_ema.shape)
        self.table[:layers, :experts] = uses[:layers, :experts]

    def scores(self) -> np.ndarray:
        return self.table

    def worth(self, key: Key) -> float:
        return self.table.item(key)


class Belady(Static):
    """The optimum, and so the floor for misses. An expert's score is minus the event of its next use."""

    def __init__(self, routing_ema: np.ndarray, trace: Trace, first_event: int = 0) -> None:
        super().__init__(routing_ema, np.full(trace.shape, -len(trace)))  # never used again
        keys, bounds, scores = trace.pick_keys(), trace.bounds.tolist(), self.table.reshape(-1)
        self.next_scores = np.empty(len(keys))  # by pick: its expert's score after that event
        for event in reversed(range(first_event, len(trace))):
            picks = slice(bounds[event], bounds[event + 1])
            self.next_scores[picks] = scores[keys[picks]]
            scores[keys[picks]] = -event
        self.pick = bounds[first_event]  # the next to be requested

    def requested(self, request: Request) -> None:
        experts = request.chosen.ravel()
        self.table[request.layer, experts] = self.next_scores[self.pick : self.pick + len(experts)]
        self.pick += len(experts)


class BeladyIndex(CacheIndex):
    """In prefill, a hit may give its slot to a miss once it has been used. Without that, Belady is not a true floor."""

    reuses_hits = True
