"""Latent attention (MLA), made sparse by an indexer (DSA).

A head's key is k_up @ latent, and its value v_up @ latent. Neither is ever built: k_up is applied to the query instead,
and v_up to the weighted mean of the latents. So only the latent is cached, with one rope key that all heads share.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from laguna_lab.kernels.ops.indexer import choose
from laguna_lab.kernels.ops.latent import mix_latents, store_latents, weigh
from laguna_lab.kernels.ops.pointwise import columns, layer_norm, norm_leading, rms_norm, rotate_pairs
from laguna_lab.kernels.runtime.graph import position_array
from laguna_lab.probes import Probes
from laguna_lab.spec import LatentSpec
from .batch import Batch
from .latent_cache import LatentCache
from .probing import probed_sparse_weights
from .rope import batch_tables
from .weights import BLOCK, Weights

EPS = 1e-6  # of the norms in here, whatever the model's others have
QUERIES = 16  # tokens that attend at once, as each has a score for every head and chosen position

Tables = tuple[np.ndarray, ...]  # rope's cos and sin


class Indexer:
    """Chooses the positions that each token attends, in its own layer and in those after it that have no indexer."""

    def __init__(self, layer: int, top_k: int, weights: Weights) -> None:
        self.layer, self.top_k = layer, top_k
        self.q, self.k, self.head_weights = map(weights.linear, ("q", "k", "head_weights"))
        self.k_norm = weights.vector("k_norm"), weights.vector("k_norm.bias")

    def __call__(self, x: np.ndarray, q_latent: np.ndarray, tables: Tables, batch: Batch) -> list[np.ndarray]:
        """For each of the batch's pieces, its tokens' positions [T, K]."""
        key, head_weights = layer_norm(self.k(x), *self.k_norm, EPS), self.head_weights(x)  # [T, d], [T, H]
        q = self.q(q_latent).reshape(*head_weights.shape, -1)  # [T, H, d]
        rotate_pairs(q, 0, *tables)
        rotate_pairs(key.reshape(len(x), 1, -1), 0, *tables)
        return [
            choose(q[rows], key[rows], head_weights[rows], cache.arrays[2], position_array(start), self.top_k)
            for cache, rows, start in _pieces(batch, self.layer)
        ]


class LatentAttention:
    """The mixer in which all heads attend to one small latent of each chosen token."""

    State = LatentCache

    def __init__(self, layer: int, spec: LatentSpec, weights: Weights, eps: float, probes: Probes) -> None:
        self.layer, self.spec, self.probes = layer, spec, probes
        self.q_down, self.q_up, self.kv_down, self.out = map(weights.linear, ("q_down", "q_up", "kv_down", "out"))
        self.q_norm, self.kv_norm = weights.vector("q_norm"), weights.vector("kv_norm")
        self.k_up, self.v_up = weights.per_head("k_up", spec.heads), weights.per_head("v_up", spec.heads)
        self.indexer = Indexer(layer, spec.top_k, weights.under("indexer")) if spec.indexer else None

    def new_state(self, context: int, precision: str) -> LatentCache:
        return LatentCache(self.spec, precision)

    def __call__(self, x: np.ndarray, batch: Batch) -> np.ndarray:  # [T, D] -> [T, D]
        spec, tokens, tap = self.spec, len(x), partial(self.probes.tap, self.layer, start=batch.spans[0].start)
        if tokens > BLOCK:
            return np.concatenate([self(x[t : t + BLOCK], batch.part(t, t + BLOCK)) for t in range(0, tokens, BLOCK)])
        tables, q_latent = batch_tables(spec.rope, batch), rms_norm(self.q_down(x), self.q_norm, EPS)
        q = self.q_up(q_latent).reshape(tokens, spec.heads, -1)  # [T, H, plain + rope dims]
        latent = self.kv_down(x)  # [T, R + rope dims]
        norm_leading(latent, self.kv_norm, EPS)
        rotate_pairs(q, spec.plain_dim, *tables)
        rotate_pairs(latent.reshape(tokens, 1, -1), spec.kv_rank, *tables)
        queries, latent = tap("q", q).reshape(tokens * spec.heads, -1), tap("latent", latent)
        if self.indexer:
            batch.shared["chosen positions"] = self.indexer(x, q_latent, tables, batch)

        absorbed, turned = (
            self.k_up(columns(queries, 0, spec.plain_dim)),
            columns(queries, spec.plain_dim, spec.rope.dims),
        )
        mixes, pieces = [], _pieces(batch, self.layer)
        for (cache, rows, start), chosen in zip(pieces, batch.shared["chosen positions"], strict=True):
            heads = slice(rows.start * spec.heads, rows.stop * spec.heads)
            mixes.append(self._attend(absorbed[heads], turned[heads], latent[rows], cache, chosen, start))
        mixed = mixes[0] if len(mixes) == 1 else np.concatenate(mixes)  # [T * H, R]
        return self.out(self.v_up(mixed).reshape(tokens, -1))

    def _attend(
        self,
        absorbed: np.ndarray,  # [T * H, R]
        turned: np.ndarray,  # [T * H, rope dims]
        latent: np.ndarray,  # [T, R + rope dims]
        cache: LatentCache,
        chosen: np.ndarray,  # [T, K]
        start: int,
    ) -> np.ndarray:
        arrays, first, rank = cache.arrays[:2], position_array(start), self.spec.kv_rank
        store_latents(latent, rank, arrays, first)
        weights = weigh(absorbed, turned, arrays, chosen, first, float(self.spec.scale))  # [T * H, K]
        if self.probes.wants(self.layer, "attention_weights"):
            probed_sparse_weights(self.probes, self.layer, weights, chosen, start)
        return mix_latents(weights, rank, arrays, chosen, first)


def _pieces(batch: Batch, layer: int) -> Iterator[tuple[LatentCache, slice, int]]:
    """A few rows of one sequence at a time: its cache, the rows, and the first one's position."""
    for span, rows in zip(batch.spans, batch.rows, strict=True):
        for first in range(rows.start, rows.stop, QUERIES):
            yield (
                span.state.layers[layer],
                slice(first, min(first + QUERIES, rows.stop)),
                span.start + first - rows.start,
            )
