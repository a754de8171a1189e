"""Eviction policies that need a trace: Belady's, which looks ahead in it, and a static one that learns from it."""

import numpy as np

from laguna_lab.experts.index import CacheIndex
from laguna_lab.experts.policy import Key, Request, ScoredPolicy
from .trace import Trace


class Belady(ScoredPolicy):
    """The optimum, and so the floor for misses: evict the expert whose next use lies furthest ahead."""

    def __init__(self, routing_ema: np.ndarray, trace: Trace, first_event: int = 0) -> None:
        super().__init__(routing_ema)
        bounds = trace.bounds[first_event:] - trace.bounds[first_event]
        keys = trace.pick_keys()[trace.bounds[first_event] :]
        events = np.arange(len(bounds) - 1).repeat(np.diff(bounds))
        order, never = np.argsort(keys, kind="stable"), len(bounds)
        keys, again = keys[order], keys[order][1:] == keys[order][:-1]

        self.following = np.full(len(keys), never)  # for each pick, the event of its expert's next pick
        self.following[order[:-1][again]] = events[order][1:][again]
        self.nearness = np.full(trace.shape, -float(never))  # minus the event of each expert's next use
        first = np.append(True, ~again)[: len(keys)]
        self.nearness.flat[keys[first]] = -events[order][first]
        self.picks = 0

    def requested(self, request: Request) -> None:
        following = self.following[self.picks : self.picks + request.chosen.size]
        np.minimum.at(
            self.nearness[request.layer], request.chosen.ravel(), -following.astype(float)
        )  # the last pick wins
        self.picks += request.chosen.size

    def scores(self) -> np.ndarray:
        return self.nearness

    def worth(self, key: Key) -> float:
        return self.nearness.item(key)


class BeladyIndex(CacheIndex):
    """In prefill, a hit may give its slot to a miss once it has been used. Without that, Belady is not a true floor."""

    reuses_hits = True


class Static(ScoredPolicy):
    """Never evicts the experts that a training trace used most. The other experts share the last few slots."""

    def __init__(self, routing_ema: np.ndarray, uses: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.uses = np.zeros(routing_ema.shape)
        layers, experts = np.minimum(uses.shape, routing_ema.shape)
        self.uses[:layers, :experts] = uses[:layers, :experts]

    def scores(self) -> np.ndarray:
        return self.uses

    def worth(self, key: Key) -> float:
        return self.uses.item(key)
