"""Routing with hooks on the way. Only probes come here."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.ops.routing import Route
from laguna_lab.probes import Probes
from laguna_lab.spec import MoeSpec
from .probing import softmax

Preference = tuple[np.ndarray, float, int]  # which experts are cached [E], the route bias, and the rows that get it


@dataclass
class Edits:
    """What hooks did to the route of the latest token. Lookahead repeats that, so that no hook is called twice."""

    logits: np.ndarray  # [E], added
    scores: np.ndarray  # [E], added
    width: int  # of `chosen`
    chosen: np.ndarray | None  # [width], if it was replaced and not only cut short


class ProbedRouter:
    """A router in plain numpy, for the activations that its kernels never build.

    Where no hook changes anything, the kernels' own results go on, so looking never changes a bit.
    """

    def __init__(
        self, layer: int, spec: MoeSpec, bias: np.ndarray | None, route: Callable[..., Route], probes: Probes
    ) -> None:
        """`spec`, `bias` and `route` are those of the layer's Router."""
        self._layer, self._spec, self._bias, self._route, self._probes = layer, spec, bias, route, probes
        self._edits: Edits | None = None

    def route(self, given: np.ndarray, preference: Preference | None) -> Route:
        """A change to one step carries on to the later ones: logits, scores, chosen experts, their weights."""
        spec, probes, layer = self._spec, self._probes, self._layer
        logits = probes.tap(layer, "router_logits", given)
        usual, weights = self._route(logits, preference)
        log_affinity, scores = self._scores(logits)
        changed = probes.tap(layer, "router_scores", scores)
        ranked = _ranked_anew(usual, scores, changed)
        chosen = probes.tap(layer, "chosen", ranked)
        if chosen.shape[1] > spec.experts or not 0 <= chosen.min() <= chosen.max() < spec.experts:
            raise LagunaError(f"A hook on layers.{layer}.chosen must give experts from 0 to {spec.experts - 1}.")
        width = chosen.shape[1]
        replaced = None if np.array_equal(chosen[-1], ranked[-1, :width]) else chosen[-1]
        self._edits = Edits(logits[-1] - given[-1], changed[-1] - scores[-1], width, replaced)

        if spec.normalize:
            shares = softmax(np.take_along_axis(log_affinity, chosen, axis=1))
        else:
            shares = np.take_along_axis(softmax(log_affinity), chosen, axis=1)
        anew = (spec.scale * shares).astype(np.float32)
        weights = np.where((chosen == usual).all(axis=1, keepdims=True), weights, anew) if width == spec.top_k else anew
        weights = probes.tap(layer, "routing_weights", weights)
        probes.emit("route", layer=layer, chosen=chosen, weights=weights, scores=changed)
        return chosen, weights

    def candidates(self, logits: np.ndarray, preference: Preference | None) -> np.ndarray:
        """The experts [T, K] that these logits would get, if the hooks did to them what they did last."""
        if not (edits := self._edits):
            return self._route(logits, preference)[0]
        if edits.chosen is not None:
            return np.tile(edits.chosen, (len(logits), 1))
        usual = self._route(logits := logits + edits.logits, preference)[0]
        scores = self._scores(logits)[1]
        return _ranked_anew(usual, scores, scores + edits.scores)[:, : edits.width]

    def _scores(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of what experts are weighted by, and what they are ranked by: both [T, E]."""
        exact, cap, bias = logits.astype(np.float64), self._spec.logit_cap, self._bias
        if bias is None:
            return exact, softmax(exact).astype(np.float32)
        log_sigmoid = -np.logaddexp(0, -(np.tanh(exact / cap) * cap if cap else exact))
        return log_sigmoid, np.exp(log_sigmoid).astype(np.float32) + bias


def _ranked_anew(usual: np.ndarray, scores: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """A token whose scores were changed gets the best K of those, and no route bias. The others keep `usual`."""
    chosen, rows = usual.copy(), (changed != scores).any(axis=1)
    chosen[rows] = np.argsort(-changed[rows], axis=1, kind="stable")[:, : usual.shape[1]]
    return chosen
