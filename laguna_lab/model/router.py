"""The router: which experts each token passes, and how much each counts."""

from collections.abc import Callable
from functools import partial

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.ops import routing
from laguna_lab.kernels.runtime.graph import host
from laguna_lab.kernels.runtime.placeholders import as_output
from laguna_lab.spec import MoeSpec
from .inputs import Inputs
from .router_hooks import RouterHooks
from .routes import Route
from .weights import Weights

Edit = Callable[[str, np.ndarray], np.ndarray]  # an activation's name and value -> the value to go on with


class Router:
    """Scores a layer's experts for each token, and chooses the best K."""

    def __init__(self, layer: int, spec: MoeSpec, weights: Weights, cache: ExpertCache) -> None:
        self.layer, self.spec, self.cache, self.logits = layer, spec, cache, weights.linear("router")
        self.sigmoid, self.cap, self.scale = spec.router == "sigmoid", float(spec.logit_cap), float(spec.scale)
        self.bias = weights.vector("router.selection_bias") if self.sigmoid else np.empty(0, np.float32)
        self.hooks = RouterHooks(layer, spec.experts, cache)

    def __call__(self, logits: np.ndarray, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """[T, E] -> chosen [T, K], best first, and their weights [T, K]. The route goes into the pass's log."""
        edit = partial(self.hooks.tap, inputs)
        logits, scores, chosen = self.choose(logits, inputs.decode_rows, inputs.batch.is_follow_up, edit)
        weights = self.weigh(logits, chosen)
        reported = as_output(routing.of_chosen(scores, chosen)) if inputs.probes.listeners else None
        inputs.routes.add(route := Route(self.layer, as_output(chosen), as_output(weights), reported))
        if self.hooks.may_reroute:
            return self.hooks.reroute(inputs, route, self.weigh, logits, scores, chosen, weights)
        return chosen, weights

    def weigh(self, logits: np.ndarray, chosen: np.ndarray) -> np.ndarray:  # [T, E], [T, K] -> [T, K]
        if self.sigmoid:
            return routing.sigmoid_weights(logits, chosen, self.cap, self.scale)
        return routing.softmax_weights(logits, chosen, self.scale, self.spec.normalize)

    def choose(
        self, logits: np.ndarray, rows: int, follow_up: bool, edit: Edit
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """-> logits [T, E], scores [T, E], chosen [T, K]. An edit to one of those carries on to the later ones.

        The first `rows` are decoded tokens. The others are a prompt's, which a route bias meets only in a `follow_up`.
        """
        logits = edit("router_logits", logits)
        scores = edit("router_scores", self.scores(logits))
        chosen = routing.top_k(scores, scores if self.sigmoid else logits, self.spec.top_k)  # logits break any ties
        bias = self.cache.route_bias
        if bias.decode and rows:
            cached = self.cache.index.cached_or_prefetched(self.layer)
            self._prefer(cached, bias.decode, logits[:rows], scores[:rows], chosen[:rows])
        if bias.follow_up and follow_up:
            self._share_reads(bias.follow_up, logits, scores, chosen, rows)
        return logits, scores, chosen

    def scores(self, logits: np.ndarray) -> np.ndarray:  # [T, E] -> [T, E]
        return routing.sigmoid_scores(logits, self.bias, self.cap) if self.sigmoid else routing.softmax_scores(logits)

    def _share_reads(self, bias: float, logits: np.ndarray, scores: np.ndarray, chosen: np.ndarray, first: int) -> None:
        """The route bias for the prompt rows, from `first` on. An expert that one row must read is free for all."""
        free = self.cache.index.cached_or_prefetched(self.layer).copy()  # [E]
        free[chosen[:first]] = free[chosen[:, : routing.ALWAYS_KEPT]] = True
        self._prefer(free, bias, logits[first:], scores[first:], needed := chosen[first:].copy())
        free[needed] = True  # so the rows that gave these experts up get them back
        self._prefer(free, bias, logits[first:], scores[first:], chosen[first:])

    def _prefer(
        self, cached: np.ndarray, bias: float, logits: np.ndarray, scores: np.ndarray, chosen: np.ndarray
    ) -> None:
        """Put `cached` [E] experts into chosen [T, K]. A token whose scores a hook has changed keeps its choice."""
        settings = cached, float(bias), self.bias, self.cap

        def where_unchanged(logits: np.ndarray, scores: np.ndarray, chosen: np.ndarray) -> None:
            for t in np.flatnonzero((scores == self.scores(logits)).all(axis=1)):
                routing.prefer_cached(1, logits[t : t + 1], *settings, chosen[t : t + 1])

        if self.cache.probes.wants(self.layer, "router_scores"):
            host(where_unchanged, logits, scores, chosen)
        else:
            routing.prefer_cached(1, logits, *settings, chosen)
