"""The feed-forward blocks: a plain MLP, and a router with its experts."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..experts.cache import Batch, ExpertCache
from ..kernels.experts import run_experts
from ..kernels.pointwise import swiglu
from ..kernels.routing import mix, route_sigmoid, route_softmax
from ..spec import MoeSpec
from ..store.manifest import Record
from .probing import probed_route
from .weights import BLOCK, Weights


class Mlp:
    def __init__(self, weights: Weights) -> None:
        self.gate_up, self.down = weights.linear("gate_up"), weights.linear("down")

    def __call__(self, x: np.ndarray) -> np.ndarray:  # [T, D] -> [T, 2F] -> [T, F] -> [T, D]
        if len(x) > BLOCK:
            return np.concatenate([self(x[t : t + BLOCK]) for t in range(0, len(x), BLOCK)])
        return self.down(swiglu(self.gate_up(x)))


class Router:
    def __init__(self, spec: MoeSpec, weights: Weights) -> None:
        self.spec, self.logits = spec, weights.linear("router")
        self.bias = weights.vector("router.selection_bias") if spec.router == "sigmoid" else None

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each token's experts [T, K], best first, and their weights [T, K]."""
        return self.route(self.logits(x))

    def route(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [T, E]
        spec = self.spec
        if spec.router == "sigmoid":
            return route_sigmoid(logits, self.bias, float(spec.logit_cap), spec.top_k, float(spec.scale))
        return route_softmax(logits, spec.top_k, float(spec.scale), spec.normalize)


class Moe:
    def __init__(self, layer: int, router: Router, record: Record, cache: ExpertCache, shared: Mlp | None) -> None:
        self.layer, self.router, self.record, self.cache, self.shared = layer, router, record, cache, shared
        self.following: tuple[Moe, np.ndarray] | None = None  # the next such block, and its norm's weights over ours

    def __call__(self, x: np.ndarray, logits: np.ndarray | None = None) -> np.ndarray:
        """x: [T, D]. An ONNX graph brings the router's logits [T, E] with it."""
        router, probes = self.router, self.cache.probes
        logits = router.logits(x) if logits is None else logits
        if probes.hooks or probes.listeners:
            chosen, weights = probed_route(probes, self.layer, router.spec, logits, router.bias, router.route)
        else:
            chosen, weights = router.route(logits)
        batches = self.cache.fetch(self.layer, chosen)  # the reads start now, and all below overlaps them
        if self.following and len(x) == 1 and self.cache.wants_guesses():
            self.look_ahead(x, *self.following)
        shared = self.shared(x) if self.shared else None
        outputs = self.run_experts(x, chosen, batches)
        if probes.hooks:
            outputs = probes.tap(self.layer, "expert_outputs", outputs.reshape(*chosen.shape, -1)).reshape(
                outputs.shape
            )
        routed = mix(outputs, weights)
        return routed if shared is None else routed + shared

    def look_ahead(self, x: np.ndarray, following: "Moe", renorm: np.ndarray) -> None:
        """One layer changes the residual stream little, so the next router can already tell much of its choice."""
        candidates, _ = following.router(x * renorm)
        self.cache.guess(following.layer, candidates[0].tolist())

    def run_experts(self, x: np.ndarray, chosen: np.ndarray, batches: Iterator[Batch]) -> np.ndarray:
        """The output of each token's each expert, [T * K, D]. An expert is fetched once, for all of its tokens."""
        outputs = np.empty((chosen.size, self.record.down.rows), np.float32)
        for experts, memory, starts in batches:
            run_experts(x, chosen, experts, memory, starts, self.record.gate_up, self.record.down, outputs)
        return outputs


def link_layers(blocks: list[tuple[Moe, np.ndarray]]) -> None:
    """Tell each block of the next, for lookahead. Each comes with the weights of the norm before it."""
    for (this, our_norm), (following, their_norm) in itertools.pairwise(blocks):
        with np.errstate(all="ignore"):
            this.following = following, np.nan_to_num(their_norm / our_norm, posinf=0, neginf=0)
