"""The forward pass: embed, run the layers, project to logits. This is the numba backend."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from ..backend import check_ids, check_logits
from ..experts.cache import ExpertCache
from ..kernels.jit import using_threads
from ..kernels.pointwise import rms_norm
from ..probes import Probes
from ..store.manifest import Manifest
from .attention import Attention
from .kv_cache import KVCache, State
from .moe import Mlp, Moe, Router, link_layers
from .weights import BLOCK, Weights


class Layer:
    def __init__(self, manifest: Manifest, index: int, weights: Weights, experts: ExpertCache) -> None:
        spec = manifest.spec.layers[index]
        self.eps, self.scale = float(manifest.spec.norm_eps), np.float32(manifest.spec.residual_scale)
        self.attention_norm, self.mlp_norm = weights.vector("attention_norm"), weights.vector("mlp_norm")
        self.attention = Attention(index, spec.attention, weights.under("attention"), self.eps, experts.probes)
        self.mlp: Callable[[np.ndarray], np.ndarray]
        if spec.moe:
            shared = Mlp(weights.under("mlp")) if spec.mlp_width else None
            self.mlp = Moe(index, Router(spec.moe, weights), manifest.records[index], experts, shared)
        else:
            self.mlp = Mlp(weights.under("mlp"))

    def __call__(self, x: np.ndarray, cache: KVCache, start: int) -> np.ndarray:  # x: [T, D]
        x = x + self.scale * self.attention(rms_norm(x, self.attention_norm, self.eps), cache, start)
        return x + self.scale * self.mlp(rms_norm(x, self.mlp_norm, self.eps))


class Decoder:
    def __init__(
        self,
        manifest: Manifest,
        weights: Weights,
        experts: ExpertCache,
        probes: Probes,
        *,
        make_room: Callable[[int, int], None],
        context: int,
        chunk: int,
        kv: str,
        threads: int,
    ) -> None:
        """`make_room` is told, before each chunk, how many tokens the KV cache and the chunk will hold."""
        self.spec = spec = manifest.spec
        self.vocab_size, self.context, self.chunk, self.threads = spec.vocab_size, context, chunk, threads
        self.kv, self.probes, self.make_room = kv, probes, make_room
        self.token_bytes = manifest.token_bytes
        self.embedding = weights.linear("embedding")
        self.layers = [Layer(manifest, i, weights.under(f"layers.{i}"), experts) for i in range(len(spec.layers))]
        self.norm = weights.vector("norm")
        self.head = self.embedding if spec.tied_head else weights.linear("head")
        link_layers([(cast(Moe, self.layers[i].mlp), self.layers[i].mlp_norm) for i in spec.moe_layers])

    def new_state(self) -> State:
        return State(self.spec, self.context, self.kv)

    def forward(self, ids: Sequence[int], state: State, all_logits: bool = False) -> np.ndarray:
        """Append `ids` to the state. Returns the last token's logits [1, V], or all of them [T, V]."""
        check_ids(self, ids, state)
        logits = np.empty((len(ids) if all_logits else 1, self.vocab_size), np.float32)
        for first in range(0, len(ids), self.chunk):
            with using_threads(self.threads), np.errstate(all="ignore"):  # an overflow is reported once, below
                x = self._run_layers(np.array(ids[first : first + self.chunk]), state)
                if all_logits:
                    for t in range(0, len(x), BLOCK // 8):
                        part = x[t : t + BLOCK // 8]  # a few at a time, as logits are wide
                        logits[first + t :][: len(part)] = self._logits(part)
                elif first + len(x) == len(ids):
                    logits[:] = self._logits(x[-1:])
        return logits

    def _run_layers(self, ids: np.ndarray, state: State) -> np.ndarray:
        room = state.room_for(state.length + len(ids))
        if room < state.room:
            state.resize(room)
        self.make_room(room, len(ids))
        if room > state.room:
            state.resize(room)
        x = self.embedding.rows(ids) * np.float32(self.spec.embedding_scale)  # [T, D]
        probes = self.probes
        probes.start = state.length
        if probes.listeners:
            probes.emit("chunk", ids=ids, start=state.length)
        if probes.hooks:
            x = probes.tap(None, "embedding", x)
        for index, (layer, cache) in enumerate(zip(self.layers, state.layers, strict=True)):
            x = layer(x, cache, state.length)
            if probes.hooks:
                x = probes.tap(index, "residual", x)
        state.length += len(ids)
        probes.memory_bytes += self.token_bytes + state.attended_bytes()
        return x

    def _logits(self, x: np.ndarray) -> np.ndarray:
        logits = self.head(rms_norm(x, self.norm, float(self.spec.norm_eps)))
        logits /= np.float32(self.spec.logit_divisor)
        return check_logits(logits)
