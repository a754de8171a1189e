"""Latent attention (MLA), made sparse by an indexer (DSA).

A head's key is k_up @ latent, and its value v_up @ latent. Neither is ever built: k_up is applied to the query instead,
and v_up to the weighted mean of the latents. So only the latent is cached, with one rope key that all heads share.
"""

from functools import partial

import numpy as np

from laguna_lab.kernels.ops.indexer import choose
from laguna_lab.kernels.ops.latent import mix_latents, store_latents, weigh
from laguna_lab.kernels.ops.pointwise import columns, layer_norm, norm_leading, rms_norm, rotate_pairs
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.spec import LatentSpec
from .hooks import tap_sparse_weights
from .inputs import Inputs, in_blocks
from .latent_cache import LatentCache
from .weights import BLOCK, Weights

EPS = 1e-6  # of the norms in this mixer, whatever the model's other norms have
QUERIES = 16  # tokens that attend at once, as each has a score for every head and chosen position


class Indexer:
    """Chooses the positions that each token attends, in its own layer and in those after it that have no indexer."""

    def __init__(self, layer: int, top_k: int, weights: Weights) -> None:
        self.layer, self.top_k = layer, top_k
        self.q, self.k, self.head_weights = map(weights.linear, ("q", "k", "head_weights"))
        self.k_norm = weights.vector("k_norm"), weights.vector("k_norm.bias")

    def __call__(self, x: np.ndarray, q_latent: np.ndarray, tables: list[np.ndarray], inputs: Inputs) -> np.ndarray:
        """Each token's positions [T, K]. `tables` are rope's cos and sin."""
        key, head_weights = layer_norm(self.k(x), *self.k_norm, EPS), self.head_weights(x)  # [T, d], [T, H]
        q = self.q(q_latent).reshape(*head_weights.shape, -1)  # [T, H, d]
        rotate_pairs(q, 0, *tables)
        rotate_pairs(key.reshape(len(x), 1, -1), 0, *tables)
        return choose(q, key, head_weights, inputs.spans(self.layer), self.top_k)


class LatentAttention:
    """The mixer in which all heads attend to one small latent of each chosen token."""

    State, block_rows = LatentCache, BLOCK

    def __init__(self, layer: int, spec: LatentSpec, weights: Weights, eps: float) -> None:
        self.layer, self.spec = layer, spec
        self.q_down, self.q_up, self.kv_down, self.out = map(weights.linear, ("q_down", "q_up", "kv_down", "out"))
        self.q_norm, self.kv_norm = weights.vector("q_norm"), weights.vector("kv_norm")
        self.k_up, self.v_up = weights.per_head("k_up", spec.heads), weights.per_head("v_up", spec.heads)
        self.indexer = Indexer(layer, spec.top_k, weights.under("indexer")) if spec.indexer else None

    @in_blocks
    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:  # [T, D] -> [T, D]
        spec, tokens, tap = self.spec, len(x), partial(inputs.tap, self.layer)
        tables, q_latent = inputs.rope(spec.rope), rms_norm(self.q_down(x), self.q_norm, EPS)
        q = self.q_up(q_latent).reshape(tokens, spec.heads, -1)  # [T, H, plain + rope dims]
        latent = self.kv_down(x)  # [T, R + rope dims]
        norm_leading(latent, self.kv_norm, EPS)
        rotate_pairs(q, spec.plain_dim, *tables)
        rotate_pairs(latent.reshape(tokens, 1, -1), spec.kv_rank, *tables)
        queries = tap("q", q).reshape(tokens * spec.heads, -1)
        store_latents(tap("latent", latent), inputs.spans(self.layer), spec.kv_rank)
        if self.indexer:
            inputs.attended[inputs.first] = self.indexer(x, q_latent, tables, inputs)
        absorbed = self.k_up(columns(queries, 0, spec.plain_dim))  # [T * H, R]
        rotated = columns(queries, spec.plain_dim, spec.rope.dims)  # [T * H, rope dims]
        mixed = self._attend(absorbed, rotated, inputs.attended[inputs.first], inputs)  # [T * H, R]
        return self.out(self.v_up(mixed).reshape(tokens, -1))

    def _attend(self, absorbed: np.ndarray, rotated: np.ndarray, chosen: np.ndarray, inputs: Inputs) -> np.ndarray:
        """Each head's weighted mean of the latents at its token's chosen positions [T, K]."""
        mixed, scale = empty(absorbed.shape), float(self.spec.scale)
        for t in range(0, len(chosen), QUERIES):
            part, positions = inputs.part(t, t + QUERIES), chosen[t : t + QUERIES]
            spans, heads = part.spans(self.layer), slice(t * self.spec.heads, (t + QUERIES) * self.spec.heads)
            weights = weigh(absorbed[heads], rotated[heads], spans, positions, scale)  # [tokens * H, K]
            tap_sparse_weights(part, self.layer, weights, positions)
            mix_latents(weights, spans, positions, mixed[heads])
        return mixed
