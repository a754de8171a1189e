"""Grouped-query attention, with Laguna's q/k norm and output gate where the spec has them."""

import numpy as np

from ..kernels.pointwise import norm_heads, rotate_heads, softplus
from ..probes import Probes
from ..spec import AttentionSpec
from .kv_cache import KVCache
from .probing import probed_attention
from .rope import cos_sin
from .weights import BLOCK, Weights


class Attention:
    def __init__(self, layer: int, spec: AttentionSpec, weights: Weights, eps: float, probes: Probes) -> None:
        self.layer, self.spec, self.eps, self.probes = layer, spec, eps, probes
        self.qkv, self.out = weights.linear("qkv"), weights.linear("out")
        self.gate = weights.linear("gate") if spec.gate else None
        if spec.qk_norm:
            self.q_norm, self.k_norm = weights.vector("q_norm"), weights.vector("k_norm")

    def __call__(self, x: np.ndarray, cache: KVCache, start: int) -> np.ndarray:  # x: [T, D], from position `start`
        spec, tokens, hooked = self.spec, len(x), self.probes.hooks
        if tokens > BLOCK:
            return np.concatenate([self(x[t : t + BLOCK], cache, start + t) for t in range(0, tokens, BLOCK)])
        qkv = self.qkv(x).reshape(tokens, -1, spec.head_dim)  # [T, H + 2G, d]: queries, keys, values
        if spec.qk_norm:
            norm_heads(qkv, 0, spec.heads, self.q_norm, self.eps)
            norm_heads(qkv, spec.heads, spec.kv_heads, self.k_norm, self.eps)
        rotate_heads(qkv, spec.heads + spec.kv_heads, *cos_sin(spec.rope, start, tokens))
        heads = probed_attention(self.probes, self.layer, qkv, cache, start) if hooked else cache.attend(qkv, start)
        if self.gate:
            gate = softplus(self.gate(x)).reshape(tokens, spec.heads, -1)  # [T, H, 1] or [T, H, d]
            heads *= self.probes.tap(self.layer, "gate", gate, start) if hooked else gate  # [T, H, d]
        return self.out(heads.reshape(tokens, -1))
