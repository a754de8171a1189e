"""Grouped-query attention, with a q/k norm and an output gate where the spec has them."""

from functools import partial

import numpy as np

from laguna_lab.kernels.ops.nonlinear import logistic, softplus
from laguna_lab.kernels.ops.pointwise import norm_heads, rotate_heads, times
from laguna_lab.probes import Probes
from laguna_lab.spec import AttentionSpec
from .batch import Batch
from .kv_cache import KVCache
from .probing import probed_attention
from .rope import batch_tables
from .weights import BLOCK, Weights


class Attention:
    """The mixer of global and sliding layers: each token takes a weighted mean of earlier tokens' values."""

    State = KVCache

    def __init__(self, layer: int, spec: AttentionSpec, weights: Weights, eps: float, probes: Probes) -> None:
        self.layer, self.spec, self.eps, self.probes = layer, spec, eps, probes
        self.qkv, self.out = weights.linear("qkv"), weights.linear("out")
        self.gate = weights.linear("gate") if spec.gate else None
        if spec.qk_norm:
            self.q_norm, self.k_norm = weights.vector("q_norm"), weights.vector("k_norm")

    def new_state(self, context: int, precision: str) -> KVCache:
        return KVCache(self.spec, context, precision)

    def __call__(self, x: np.ndarray, batch: Batch) -> np.ndarray:  # [T, D] -> [T, D]
        spec, tokens, hooked = self.spec, len(x), self.probes.hooks
        if tokens > BLOCK:
            return np.concatenate([self(x[t : t + BLOCK], batch.part(t, t + BLOCK)) for t in range(0, tokens, BLOCK)])
        qkv = self.qkv(x).reshape(tokens, -1, spec.head_dim)  # [T, H + 2G, d]: queries, keys, values
        if spec.qk_norm:
            norm_heads(qkv, spec.kv_heads, self.q_norm, self.k_norm, self.eps)
        rotate_heads(qkv, spec.heads + spec.kv_heads, *batch_tables(spec.rope, batch))
        attend = partial(probed_attention, self.probes, self.layer) if hooked else KVCache.attend
        spans = [  # only here are sequences told apart
            attend(span.state.layers[self.layer], qkv[rows], span.start)
            for span, rows in zip(batch.spans, batch.rows, strict=True)
        ]
        heads = spans[0] if len(spans) == 1 else np.concatenate(spans)  # [T, H, d]
        if self.gate:
            squash = softplus if spec.gate_function == "softplus" else logistic
            gate = squash(self.gate(x)).reshape(tokens, spec.heads, -1)  # [T, H, 1] or [T, H, d]
            heads = times(heads, self.probes.tap(self.layer, "gate", gate, batch.spans[0].start) if hooked else gate)
        return self.out(heads.reshape(tokens, -1))
