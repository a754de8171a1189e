"""Grouped-query attention, with a q/k norm and an output gate where the spec has them."""

import numpy as np

from laguna_lab.kernels.ops.attention import attend
from laguna_lab.kernels.ops.nonlinear import logistic, softplus
from laguna_lab.kernels.ops.pointwise import norm_heads, rotate_heads, times
from laguna_lab.spec import AttentionSpec
from .hooks import tap_attention_weights, tap_qkv
from .inputs import Inputs, in_blocks, with_snapshots
from .kv_cache import MARGIN, KVCache
from .weights import BLOCK, Weights


class Attention:
    """The mixer of global and sliding layers: each token takes a weighted mean of earlier tokens' values."""

    State = KVCache

    def __init__(self, layer: int, spec: AttentionSpec, weights: Weights, eps: float) -> None:
        self.layer, self.spec, self.eps = layer, spec, eps
        self.block_rows = MARGIN if spec.window else BLOCK  # a ring has only MARGIN slots beyond its window
        self.qkv, self.out = weights.linear("qkv"), weights.linear("out")
        self.gate = weights.linear("gate") if spec.gate else None
        if spec.qk_norm:
            self.q_norm, self.k_norm = weights.vector("q_norm"), weights.vector("k_norm")

    @with_snapshots
    @in_blocks
    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:  # [T, D] -> [T, D]
        spec, tokens = self.spec, len(x)
        qkv = self.qkv(x).reshape(tokens, -1, spec.head_dim)  # [T, H + 2G, d]: queries, keys, values
        if spec.qk_norm:
            norm_heads(qkv, spec.kv_heads, self.q_norm, self.k_norm, self.eps)
        rotate_heads(qkv, spec.heads + spec.kv_heads, *inputs.rope(spec.rope))
        tap_qkv(inputs, self.layer, spec, qkv)
        spans = inputs.spans(self.layer)  # each sequence's rows, and its KV cache
        heads = attend(qkv, spans, spec.kv_heads, spec.window, spec.scale, spec.score_cap)  # [T, H, d]
        tap_attention_weights(inputs, self.layer, qkv, heads)
        if self.gate:
            squash = softplus if spec.gate_function == "softplus" else logistic
            gate = squash(self.gate(x)).reshape(tokens, spec.heads, -1)  # [T, H, 1] or [T, H, d]
            heads = times(heads, inputs.tap(self.layer, "gate", gate))
        return self.out(heads.reshape(tokens, -1))
