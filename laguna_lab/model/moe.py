"""The feed-forward blocks: a plain MLP, and a router with its experts."""

import itertools
from collections.abc import Iterable

import numpy as np

from laguna_lab.experts.cache import ExpertCache, ExpertGroup
from laguna_lab.kernels.formats.activations import quantize_rows
from laguna_lab.kernels.ops.experts import run_experts
from laguna_lab.kernels.ops.nonlinear import geglu, logistic, swiglu
from laguna_lab.kernels.ops.pointwise import add, times
from laguna_lab.kernels.ops.routing import Route, mix, prefer_cached, route_sigmoid, route_softmax
from laguna_lab.kernels.runtime.graph import RECORDING, empty
from laguna_lab.spec import MoeSpec
from laguna_lab.weights.container.manifest import Record
from .batch import Batch
from .probed_router import Preference, ProbedRouter
from .probing import probed_outputs
from .replay import Detour
from .weights import BLOCK, Weights

SAMPLE_ROWS = 64  # of a prefill, from which it tells what to read ahead


class Mlp:
    """A gated feed-forward block that every token passes: a dense layer's, or the shared expert."""

    def __init__(self, weights: Weights, activation: str = "silu", shared_gate: bool = False) -> None:
        self.gate_up, self.down = weights.linear("gate_up"), weights.linear("down")
        self.activation = activation
        self.shared_gate = weights.linear("shared_gate") if shared_gate else None

    def __call__(self, x: np.ndarray, batch: Batch) -> np.ndarray:  # [T, D] -> [T, 2F] -> [T, F] -> [T, D]
        if len(x) > BLOCK:
            return np.concatenate([self(x[t : t + BLOCK], batch) for t in range(0, len(x), BLOCK)])
        activate = swiglu if self.activation == "silu" else geglu
        y = self.down(activate(self.gate_up(x)))
        if self.shared_gate:  # one factor for each token
            y = times(y.reshape(len(x), 1, -1), logistic(self.shared_gate(x)).reshape(-1, 1, 1)).reshape(*y.shape)
        return y


class Router:
    """Scores a layer's experts for each token, and chooses the best K."""

    def __init__(self, spec: MoeSpec, weights: Weights) -> None:
        self.spec, self.logits = spec, weights.linear("router")
        self.bias = weights.vector("router.selection_bias") if spec.router == "sigmoid" else None

    def route(self, logits: np.ndarray, preference: Preference | None = None) -> Route:
        """[T, E] -> chosen [T, K], weights [T, K]"""
        spec, cap, scale = self.spec, float(self.spec.logit_cap), float(self.spec.scale)
        if self.bias is not None:
            chosen, weights = route_sigmoid(logits, self.bias, cap, spec.top_k, scale)
        else:
            chosen, weights = route_softmax(logits, spec.top_k, scale, spec.normalize)
        if preference:
            cached, strength, rows = preference
            bias = np.empty(0, np.float32) if self.bias is None else self.bias
            prefer_cached(1, logits[:rows], cached, strength, bias, cap, scale, spec.normalize, chosen, weights)
        return chosen, weights


class Moe:
    """A mixture of experts: each token passes K of them, which come from the cache, and any shared one."""

    def __init__(self, layer: int, router: Router, record: Record, cache: ExpertCache, shared: Mlp | None) -> None:
        self.layer, self.router, self.record, self.cache, self.shared = layer, router, record, cache, shared
        self.probed = ProbedRouter(layer, router.spec, router.bias, router.route, cache.probes)
        self.following: tuple[Moe, np.ndarray] | None = None  # the next such block, and its norm's weights over ours

    def __call__(self, x: np.ndarray, batch: Batch, logits: np.ndarray | None = None) -> np.ndarray:
        """[T, D] -> [T, D]. An ONNX graph brings the router's logits [T, E] with it."""
        probes = self.cache.probes
        logits = self.router.logits(x) if logits is None else logits
        router = self.probed if probes.hooks or probes.listeners else self.router
        chosen, weights = router.route(logits, self.preference(batch.decode_rows))  # both [T, K]
        batch.routes.append((self.layer, chosen))

        groups = self.fetch(x, chosen, batch.decode_rows)  # reads start now, and all below overlaps them
        shared = self.shared(x, batch) if self.shared else None
        routed = self.routed(x, chosen, weights, groups)
        return routed if shared is None else add(routed, shared)

    def routed(
        self, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray, groups: Iterable[ExpertGroup]
    ) -> np.ndarray:
        """The weighted sum of each token's experts: [T, D]."""
        outputs, probes = self.outputs(x, chosen, groups), self.cache.probes
        return mix(probed_outputs(probes, self.layer, outputs, chosen) if probes.hooks else outputs, weights)

    def outputs(self, x: np.ndarray, chosen: np.ndarray, groups: Iterable[ExpertGroup]) -> np.ndarray:
        """[T * K, D]: a row for each of each token's experts. An expert is fetched once, for all of its tokens."""
        record = self.record
        inputs, outputs = quantize_rows(x, record.gate_up.code_columns), empty((chosen.size, x.shape[1]))
        for experts, memory, starts in groups:
            run_experts(inputs, chosen, experts, memory, starts, record.gate_up, record.down, outputs)
        return outputs

    def fetch(
        self, x: np.ndarray, chosen: np.ndarray, decode_rows: int, guess: np.ndarray | None = None
    ) -> Iterable[ExpertGroup]:
        """Start reading the chosen experts that are missing, and some that the next layer may choose."""
        cache, following = self.cache, self.following
        if RECORDING.get():  # the graph makes its guess on the way, and calls this method only when it has to
            if following and cache.wants_lookahead and not cache.route_bias:  # a biased guess depends on this fetch
                guess = self.look_ahead(x, *following)
            return Detour(self.layer, cache, self.fetch, x, chosen, guess).groups()
        groups = cache.fetch(self.layer, chosen, prefill=decode_rows < len(x))
        if following and decode_rows and cache.wants_lookahead:
            for candidates in (self.look_ahead(x[:decode_rows], *following) if guess is None else guess).tolist():
                cache.prefetch(following[0].layer, candidates)
        if following and decode_rows < len(x) and cache.wants_read_ahead:
            # A prefill needs many experts. One that two of its rows point to is nearly sure to be among them.
            votes = np.bincount(self.look_ahead(x[-SAMPLE_ROWS:], *following).ravel())
            cache.read_ahead(following[0].layer, np.argsort(-votes, kind="stable")[: np.sum(votes > 1)].tolist())
        return groups

    def preference(self, decode_rows: int) -> Preference | None:
        """The route bias, if it is on. Only decode gets it."""
        cache = self.cache
        if cache.route_bias and decode_rows:
            return cache.index.cached_or_prefetched(self.layer), cache.route_bias, decode_rows
        return None

    def look_ahead(self, x: np.ndarray, following: "Moe", renorm: np.ndarray) -> np.ndarray:
        """The next layer's likely experts [T, K]. The residual stream changes little, so its router can tell."""
        logits = following.router.logits(times(x.reshape(len(x), 1, -1), renorm).reshape(x.shape))
        if self.cache.probes.hooks:
            return following.probed.candidates(logits, following.preference(len(x)))
        return following.router.route(logits, following.preference(len(x)))[0]


def link_layers(blocks: list[tuple[Moe, np.ndarray]]) -> None:
    """Tell each block of the next, for lookahead. Each comes with the weights of the norm before it."""
    for (this, our_norm), (following, their_norm) in itertools.pairwise(blocks):
        with np.errstate(all="ignore"):
            this.following = following, np.nan_to_num(their_norm / our_norm, posinf=0, neginf=0)[None, None]
