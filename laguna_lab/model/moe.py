"""The feed-forward blocks: a plain MLP, and a router with its experts."""

import numpy as np

from ..experts.cache import ExpertCache
from ..kernels.matmul import grouped_matmul
from ..kernels.pointwise import swiglu
from ..kernels.routing import group_picks, mix, route_sigmoid, route_softmax
from ..spec import MoeSpec
from ..store.manifest import Record
from .weights import Weights


class Mlp:
    def __init__(self, weights: Weights) -> None:
        self.gate_up, self.down = weights.linear("gate_up"), weights.linear("down")

    def __call__(self, x: np.ndarray) -> np.ndarray:  # [T, D] -> [T, 2F] -> [T, F] -> [T, D]
        return self.down(swiglu(self.gate_up(x)))


class Router:
    def __init__(self, spec: MoeSpec, weights: Weights) -> None:
        self.spec, self.logits = spec, weights.linear("router")
        self.bias = weights.vector("router.selection_bias") if spec.router == "sigmoid" else None

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each token's experts [T, K], best first, and their weights [T, K]."""
        spec, logits = self.spec, self.logits(x)  # [T, E]
        if spec.router == "sigmoid":
            return route_sigmoid(logits, self.bias, float(spec.logit_cap), spec.top_k, float(spec.scale))
        return route_softmax(logits, spec.top_k, float(spec.scale))


class Moe:
    def __init__(self, layer: int, router: Router, record: Record, cache: ExpertCache, shared: Mlp | None) -> None:
        self.layer, self.router, self.record, self.cache, self.shared = layer, router, record, cache, shared

    def __call__(self, x: np.ndarray) -> np.ndarray:  # x: [T, D]
        chosen, weights = self.router(x)
        routed = mix(self.run_experts(x, chosen), weights)
        return routed + self.shared(x) if self.shared else routed

    def run_experts(self, x: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The output of each token's each expert, [T * K, D]. An expert is fetched once, for all of its tokens."""
        gate_up, down = self.record.gate_up, self.record.down
        outputs = np.empty((chosen.size, down.rows), np.float32)
        for experts, memory, starts in self.cache.fetch(self.layer, sorted(set(chosen.ravel().tolist()))):
            picks, tokens, bounds = group_picks(chosen, experts)
            rows = np.arange(len(picks))
            hidden = np.empty((len(picks), gate_up.rows), np.float32)  # [picks, 2F]
            grouped_matmul(memory, starts, gate_up, bounds, x, tokens, hidden, rows)
            grouped_matmul(memory, starts + gate_up.nbytes, down, bounds, swiglu(hidden), rows, outputs, picks)
        return outputs
