"""Policies that need a trace: the one that they are replayed on, or one to learn from."""

import numpy as np

from laguna_lab.experts.index import CacheIndex
from laguna_lab.experts.policy import Key, Request, ScoredPolicy
from .trace import Trace


class Belady(ScoredPolicy):
    """The optimum: the expert whose next use lies furthest ahead leaves. No cache can know that; it is the floor."""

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
        np.minimum.at(self.nearness[request.layer], request.chosen.ravel(), -following.astype(float))  # its last pick's
        self.picks += request.chosen.size

    def scores(self) -> np.ndarray:
        return self.nearness

    def worth(self, key: Key) -> float:
        return self.nearness.item(key)


class BeladyIndex(CacheIndex):
    """In prefill, a hit may give its slot to a miss once it has been used. Without that, Belady is not a true floor."""

    reuses_hits = True


class Static(ScoredPolicy):
    """The experts that a training trace used most stay, once they are in. The rest share the last few slots."""

    def __init__(self, routing_ema: np.ndarray, uses: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.uses = np.zeros(routing_ema.shape)
        layers, experts = np.minimum(uses.shape, routing_ema.shape)
        self.uses[:layers, :experts] = uses[:layers, :experts]

    def scores(self) -> np.ndarray:
        return self.uses

    def worth(self, key: Key) -> float:
        return self.uses.item(key)
