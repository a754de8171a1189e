"""One transformer block."""

from typing import Any

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.ops.pointwise import add, rms_norm
from laguna_lab.weights.container.manifest import Manifest
from .inputs import Inputs
from .mixer import MIXERS, Mixer
from .moe import Mlp, Moe
from .router import Router
from .weights import Weights


class Normed:
    """A mixer or an MLP whose output passes a norm of its own."""

    def __init__(self, block: Any, weight: np.ndarray, eps: float) -> None:
        self.block, self.weight, self.eps = block, weight, eps

    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:
        return rms_norm(self.block(x, inputs), self.weight, self.eps)


class DenseMlp(Mlp):
    """The MLP of a layer that has no experts. Unlike a shared expert, it has a slice of its own in a timeline."""

    def __init__(self, layer: int, weights: Weights, activation: str) -> None:
        super().__init__(weights, activation)
        self.layer = layer

    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:
        inputs.mark("mlp", self.layer)
        return super().__call__(x, inputs)


class Layer:
    """A mixer, such as attention, then an MLP or a mixture of experts. Each adds to the residual stream."""

    def __init__(self, manifest: Manifest, index: int, weights: Weights, experts: ExpertCache) -> None:
        spec = manifest.spec.stored_layers[index]
        self.eps, self.scale = float(manifest.spec.norm_eps), float(manifest.spec.residual_scale)
        self.mixer_norm, self.mlp_norm = weights.vector("attention_norm"), weights.vector("mlp_norm")
        self.mixer: Mixer = MIXERS[type(spec.attention)](index, spec.attention, weights.under("attention"), self.eps)
        self.mlp: Mlp | Moe | Normed
        if spec.moe:
            shared = Mlp(weights.under("mlp"), shared_gate=spec.shared_gate) if spec.mlp_width else None
            self.mlp = Moe(index, Router(index, spec.moe, weights, experts), manifest.records[index], experts, shared)
        else:
            self.mlp = DenseMlp(index, weights.under("mlp"), spec.activation)
        if spec.post_norms:
            self.mixer = Normed(self.mixer, weights.vector("attention_post_norm"), self.eps)
            self.mlp = Normed(self.mlp, weights.vector("mlp_post_norm"), self.eps)

    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:  # [T, D] -> [T, D]
        x = add(x, self.mixer(rms_norm(x, self.mixer_norm, self.eps), inputs), self.scale)
        return add(x, self.mlp(rms_norm(x, self.mlp_norm, self.eps), inputs), self.scale)
