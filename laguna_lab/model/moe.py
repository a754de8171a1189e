"""The feed-forward blocks: a plain MLP, and a mixture of experts."""

import itertools
from functools import partial

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.formats.activations import quantize_rows
from laguna_lab.kernels.ops.experts import clear_dropped, run_experts
from laguna_lab.kernels.ops.nonlinear import geglu, logistic, swiglu
from laguna_lab.kernels.ops.pointwise import add, times
from laguna_lab.kernels.ops.routing import mix
from laguna_lab.weights.container.manifest import Record
from .fetch import Fetch, NextRouter
from .inputs import Inputs, in_blocks
from .router import Router
from .weights import BLOCK, Weights


class Mlp:
    """A gated feed-forward block that every token passes: a dense layer's, or the shared expert."""

    block_rows = BLOCK

    def __init__(self, weights: Weights, activation: str = "silu", shared_gate: bool = False) -> None:
        self.gate_up, self.down = weights.linear("gate_up"), weights.linear("down")
        self.activation = activation
        self.shared_gate = weights.linear("shared_gate") if shared_gate else None

    @in_blocks
    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:  # [T, D] -> [T, 2F] -> [T, F] -> [T, D]
        activate = swiglu if self.activation == "silu" else geglu
        y = self.down(activate(self.gate_up(x)))
        if self.shared_gate:  # one factor for each token
            y = times(y.reshape(len(x), 1, -1), logistic(self.shared_gate(x)).reshape(-1, 1, 1)).reshape(*y.shape)
        return y


class Moe:
    """A mixture of experts: each token passes K routed experts, which come from the cache, and any shared expert."""

    def __init__(self, layer: int, router: Router, record: Record, cache: ExpertCache, shared: Mlp | None) -> None:
        self.layer, self.router, self.record, self.cache, self.shared = layer, router, record, cache, shared
        self.next_router: NextRouter | None = None  # for lookahead

    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:  # [T, D] -> [T, D]
        inputs.mark("experts", self.layer)  # notes the time, for any timeline
        chosen, weights = self.router(self.router.logits(x), inputs)  # [T, E] -> both [T, K]
        fetch = Fetch(x, chosen, inputs, self.cache, self.next_router)  # the disk starts on any missing experts
        shared = self.shared(x, inputs) if self.shared else None  # meanwhile, the expert that all tokens pass: [T, D]
        outputs = self.outputs(x, chosen, fetch, inputs)  # [T, K, D]
        routed = mix(inputs.tap(self.layer, "expert_outputs", outputs), weights)  # their weighted sum: [T, D]
        return routed if shared is None else add(routed, shared)

    def outputs(self, x: np.ndarray, chosen: np.ndarray, fetch: Fetch, inputs: Inputs) -> np.ndarray:
        """[T, K, D]: each token through each of its experts. An expert is fetched once, for all of its tokens."""
        gate_up, down = self.record.gate_up, self.record.down
        quantized, outputs = quantize_rows(x, gate_up.code_columns), inputs.scratch(chosen.size, x.shape[1])
        if self.router.hooks.may_reroute:
            clear_dropped(1, chosen, outputs)
        fetch.for_each_group(partial(run_experts, quantized, chosen, gate_up=gate_up, down=down, outputs=outputs))
        return outputs.reshape(*chosen.shape, -1)


def link_layers(blocks: list[tuple[Moe, np.ndarray]]) -> None:
    """Give each block the next one's router. Each block comes with the weights of the norm before it."""
    for (this, this_norm), (following, next_norm) in itertools.pairwise(blocks):
        this.next_router = NextRouter(following.router, this_norm, next_norm)
