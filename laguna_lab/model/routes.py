"""The routes of one pass, layer by layer, and their report to the expert cache and to listeners.

A layer that finds all its experts cached does not pause a graph. Its hits are counted later, before the next layer that
does fetch, or else after the pass. Hit counts and policy state are the same as if every layer had fetched.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from .batch import Routes


@dataclass
class Route:
    """What one layer's router decided."""

    layer: int
    chosen: np.ndarray  # [T, K]
    weights: np.ndarray  # [T, K]
    scores: np.ndarray | None  # [T, K]: only while something listens
    guess: np.ndarray | None = None  # [T, K]: the next layer's likely experts, if lookahead has run


class RouteLog:
    """The routes so far. In a graph, the list is made once, and each replay fills its arrays anew."""

    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.must_fetch = np.ones(1, np.int64)  # a flag for steps: even a layer with only hits has to call the cache
        self._counted = 0  # the routes that the cache knows of

    def begin(self, must_fetch: bool) -> None:
        self.must_fetch[0], self._counted = must_fetch, 0

    def add(self, route: Route) -> None:
        self.routes.append(route)

    def before_fetch(self, number: int, cache: ExpertCache) -> None:
        """Count the hits of the routes before this one, which is about to be fetched."""
        if self._counted < number:
            self._count_hits(self.routes[self._counted : number], cache)
        self._counted = number + 1

    def finish(self, cache: ExpertCache) -> Routes:
        """Count the remaining hits. Returns a copy of all routes."""
        stacked = self._count_hits(self.routes[self._counted :], cache)
        if not self._counted:  # no layer has fetched, so those were all routes
            return stacked
        return [_stacked(run) for run in _runs(self.routes)]

    def _count_hits(self, routes: list[Route], cache: ExpertCache) -> Routes:
        stacked = []
        for run in _runs(routes):
            stacked.append(_stacked(run))
            cache.count_hits(*stacked[-1])
            tell_listeners(run, False, cache)
        return stacked


def tell_listeners(routes: list[Route], prefill: bool, cache: ExpertCache) -> None:
    """Emit the "route" event that probes.py describes."""
    if cache.probes.listeners:
        arrays = {name: _stack([getattr(each, name) for each in routes]) for name in ("chosen", "weights", "scores")}
        layers = [each.layer for each in routes]
        guesses: list[list[int]] = [[] if each.guess is None else each.guess[-1].tolist() for each in routes]
        capacity = cache.index.capacity
        cache.probes.emit("route", layers=layers, guesses=guesses, prefill=prefill, capacity=capacity, **arrays)


def _runs(routes: list[Route]) -> list[list[Route]]:
    """Consecutive layers with the same K, whose arrays can be stacked. Most models have one run."""
    return [list(run) for _, run in groupby(routes, lambda route: route.chosen.shape)]


def _stacked(routes: list[Route]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([each.layer for each in routes]), _stack([each.chosen for each in routes])


def _stack(arrays: list[np.ndarray]) -> np.ndarray:
    """np.stack, in a fraction of its time."""
    return np.concatenate(arrays).reshape(len(arrays), *arrays[0].shape)
