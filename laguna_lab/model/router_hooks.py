"""Hooks on a router. They may change a token's experts and their weights, and an expert with no weight is not read.

The hooks on `router_logits` and `router_scores` run before the router chooses. Then routing hooks and hooks on
`chosen` run, in the order in which they were entered. Hooks on `routing_weights` come last.
"""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.runtime.graph import host
from laguna_lab.probes import Hook, ProposedRoute, RoutingHook, Where, call_hook
from laguna_lab.system.user_code import failure, name_of
from .inputs import Inputs
from .routes import Route

Picks = tuple[np.ndarray, np.ndarray]  # chosen [T, K], and their weights [T, K]
Weigh = Callable[[np.ndarray], np.ndarray]  # chosen [T, K] -> the weights [T, K] that the router would give them

DROPPED = -1  # in `chosen`, for the kernels: a pick whose weight is 0


class RouterHooks:
    """Runs one router's hooks. Lookahead repeats their latest edits, so that no hook is called twice for a token."""

    def __init__(self, layer: int, experts: int, cache: ExpertCache) -> None:
        self._layer, self._experts, self._cache, self._probes = layer, experts, cache, cache.probes
        self._edits: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # the latest token's row, before and after

    @property
    def may_reroute(self) -> bool:
        return any(self._probes.wants(self._layer, part) for part in ("route", "chosen", "routing_weights"))

    def tap(self, inputs: Inputs, part: str, value: np.ndarray) -> np.ndarray:
        """As `Inputs.tap`, for the logits or the scores [T, E], and it remembers the edit."""

        def edit(value: np.ndarray) -> None:
            edited = inputs.through_hooks(self._layer, part, value)
            self._edits[part] = value[-1].copy(), edited[-1].copy()
            value[:] = edited

        if self._probes.wants(self._layer, part):
            host(edit, value)
        return value

    def repeat(self, part: str, value: np.ndarray) -> np.ndarray:
        """Edit lookahead's `router_logits`, `router_scores` or `chosen` as the hooks edited the latest token's."""
        if part not in self._edits or not self._probes.wants(self._layer, part):
            return value
        before, after = self._edits[part]
        if part != "chosen":
            return value + (after - before)
        only_cut_short = np.array_equal(after, before[: len(after)])
        return value[:, : len(after)] if only_cut_short else np.tile(after, (len(value), 1))

    def reroute(
        self,
        inputs: Inputs,
        route: Route,
        weigh: Callable[[np.ndarray, np.ndarray], np.ndarray],
        logits: np.ndarray,  # [T, E]
        scores: np.ndarray,  # [T, E]
        chosen: np.ndarray,  # [T, K]
        weights: np.ndarray,  # [T, K]
    ) -> Picks:
        """Let the hooks change the router's picks. Returns those to compute, and leaves those to fetch in `route`."""

        def new_picks(logits: np.ndarray, scores: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> Picks:
            chosen, weights = self._through_hooks(inputs, partial(weigh, logits), scores, chosen, weights)
            route.chosen, route.weights = _without_dropped(chosen, weights)
            route.scores = np.take_along_axis(scores, route.chosen, axis=1) * (route.weights != 0)
            return np.where(weights == 0, DROPPED, chosen), weights

        def in_place(logits: np.ndarray, scores: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> None:
            chosen[:], weights[:] = new_picks(logits, scores, chosen, weights)

        if self._probes.may_change_shapes:  # then no graph is recorded
            return new_picks(logits, scores, chosen, weights)
        host(in_place, logits, scores, chosen, weights)
        return chosen, weights

    def _through_hooks(
        self, inputs: Inputs, weigh: Weigh, scores: np.ndarray, chosen: np.ndarray, weights: np.ndarray
    ) -> Picks:
        on_route, on_chosen = inputs.where(self._layer, "route"), inputs.where(self._layer, "chosen")
        before = after = chosen[-1].copy()
        for names, hook in tuple(self._probes.hooks):
            if on_route.name in names:
                chosen, weights = self._call_routing_hook(hook, on_route, weigh, scores, chosen, weights)
            elif on_chosen.name in names:
                edited = self._call_hook_on_chosen(hook, on_chosen, chosen, weights)
                if not np.array_equal(edited, chosen):
                    chosen, weights, after = edited, weigh(edited), edited[-1].copy()
        self._edits["chosen"] = before, after
        return chosen, inputs.through_hooks(self._layer, "routing_weights", weights)

    def _call_hook_on_chosen(self, hook: Hook, where: Where, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        edited = call_hook(hook, chosen, replace(where, weights=weights.copy()))
        if edited.shape[1] > self._experts or not 0 <= edited.min() <= edited.max() < self._experts:
            raise LagunaError(f"A hook on {where.name} must give experts from 0 to {self._experts - 1}.")
        return edited

    def _call_routing_hook(
        self,
        hook: RoutingHook,
        where: Where,
        weigh: Weigh,
        scores: np.ndarray,
        chosen: np.ndarray,
        weights: np.ndarray,
    ) -> Picks:
        """Kernels check no bounds, so the hook gets copies, and its result is checked."""
        cached = self._cache.index.cached_or_prefetched(self._layer)[: self._experts]
        arrays = [each.copy() for each in (chosen, weights, scores, cached)]
        route = ProposedRoute(self._layer, where.start, where.phase, *arrays)
        try:
            result = hook(route)
        except Exception as error:
            raise LagunaError(f"The routing hook {name_of(hook)} {failure(error)}") from error
        if result is None or result is route:
            result = route.chosen, route.weights
        if fault := self._fault(result, chosen.shape, router_is_sound=np.isfinite(weights).all()):
            raise LagunaError(f"In layer {self._layer}, the routing hook {name_of(hook)} {fault}.")
        width, chosen = chosen.shape[1], np.array(result[0], np.int64, order="C")
        weights = weigh(chosen) if result[1] is None else np.array(result[1], np.float32, order="C")
        if (missing := width - chosen.shape[1]) > 0:  # a graph's arrays keep their width, so picks of no weight fill it
            chosen, weights = (np.pad(each, ((0, 0), (0, missing))) for each in (chosen, weights))
        return chosen, weights

    def _fault(self, result: Any, shape: tuple[int, ...], router_is_sound: bool) -> str | None:
        """What is wrong with a routing hook's result, if anything. `shape` is that of the picks which it was given."""
        match result:
            case (np.ndarray() as chosen, np.ndarray() | None as weights) if chosen.dtype.kind in "iu":
                pass
            case _:
                return f"must return None, or the arrays chosen (of integers) and weights, not {reprlib.repr(result)}"
        if chosen.ndim != 2 or len(chosen) != shape[0] or not 1 <= chosen.shape[1] <= self._experts:
            return f"gave chosen of shape {list(chosen.shape)}, not [{shape[0]}, 1 to {self._experts}]"
        if chosen.shape[1] > shape[1] and not self._probes.may_change_shapes:
            return f"gave a token more than {shape[1]} experts, which needs lab.route_hook(..., wider=True)"
        if not 0 <= chosen.min() <= chosen.max() < self._experts:
            return f"must give experts from 0 to {self._experts - 1}. To drop an expert, give it a weight of 0"
        if weights is not None and (weights.shape != chosen.shape or weights.dtype.kind not in "fiu"):
            return f"gave weights of {weights.dtype} {list(weights.shape)}, not numbers of shape {list(chosen.shape)}"
        if weights is not None and router_is_sound and not np.isfinite(weights).all():
            return "gave a weight that is NaN or infinite"
        return None


def _without_dropped(chosen: np.ndarray, weights: np.ndarray) -> Picks:
    """The picks that have weight, for the cache: [T, K] -> [T, the most that any token has].

    In a prefill, tokens may keep different numbers of picks. A shorter row is padded with its own first expert, or
    if it is empty with another token's, at weight 0. So the padding adds no read.
    """
    kept = weights != 0
    if kept.all():
        return chosen, weights
    rows, kept_first = np.arange(len(kept))[:, None], np.argsort(~kept, stable=True)[:, : kept.sum(axis=1).max()]
    chosen, weights, kept = chosen[rows, kept_first], weights[rows, kept_first], kept[rows, kept_first]
    if not kept.all():
        chosen = np.where(kept, chosen, np.where(kept[:, :1], chosen[:, :1], chosen[kept][0]))
    return np.ascontiguousarray(chosen), weights
