"""The forward pass: embed, run the layers, project to logits. This is the numba backend."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.ops.nonlinear import cap_softly
from laguna_lab.kernels.ops.pointwise import add, divide, rms_norm
from laguna_lab.weights.container.manifest import Manifest
from .batch import Batch, check_batch
from .mixer import MIXERS, Mixer, MixerState
from .moe import Mlp, Moe, Router, link_layers
from .mtp import Mtp, Recent
from .replay import Replays
from .state import SequenceState, attended_bytes
from .weights import BLOCK, Linear, Weights

HEAD_ROWS = BLOCK // 8  # that pass the head at once, as logits are wide


class Normed:
    """A mixer or an MLP whose output passes a norm of its own."""

    def __init__(self, block: Any, weight: np.ndarray, eps: float) -> None:
        self.block, self.weight, self.eps = block, weight, eps

    def new_state(self, context: int, precision: str) -> MixerState:
        return cast(Mixer, self.block).new_state(context, precision)

    def __call__(self, x: np.ndarray, batch: Batch) -> np.ndarray:
        return rms_norm(self.block(x, batch), self.weight, self.eps)


class Layer:
    """One transformer block: a mixer, then an MLP or experts. Each adds to the residual stream."""

    def __init__(self, manifest: Manifest, index: int, weights: Weights, experts: ExpertCache) -> None:
        spec = manifest.spec.stored_layers[index]
        self.eps, self.scale = float(manifest.spec.norm_eps), float(manifest.spec.residual_scale)
        self.mixer_norm, self.mlp_norm = weights.vector("attention_norm"), weights.vector("mlp_norm")
        new_mixer = MIXERS[type(spec.attention)]
        self.mixer: Mixer = new_mixer(index, spec.attention, weights.under("attention"), self.eps, experts.probes)
        self.mlp: Mlp | Moe | Normed
        if spec.moe:
            shared = Mlp(weights.under("mlp"), shared_gate=spec.shared_gate) if spec.mlp_width else None
            self.mlp = Moe(index, Router(spec.moe, weights), manifest.records[index], experts, shared)
        else:
            self.mlp = Mlp(weights.under("mlp"), spec.activation)
        if spec.post_norms:
            self.mixer = Normed(self.mixer, weights.vector("attention_post_norm"), self.eps)
            self.mlp = Normed(self.mlp, weights.vector("mlp_post_norm"), self.eps)

    def __call__(self, x: np.ndarray, batch: Batch) -> np.ndarray:  # [T, D] -> [T, D]
        x = add(x, self.mixer(rms_norm(x, self.mixer_norm, self.eps), batch), self.scale)
        return add(x, self.mlp(rms_norm(x, self.mlp_norm, self.eps), batch), self.scale)


class Decoder:
    """The whole model, on the CPU. It is a backend.Backend."""

    batch_invariant, stages = True, 1

    def __init__(
        self,
        manifest: Manifest,
        weights: Weights,
        experts: ExpertCache,
        *,
        context: int,
        chunk: int,
        kv: str,
        threads: int,
    ) -> None:
        self.spec = spec = manifest.spec
        self.vocab_size, self.context, self.chunk, self.threads = spec.vocab_size, context, chunk, threads
        self.kv, self.probes, self.weights = kv, experts.probes, weights
        numbers = [index for index in manifest.layers if index < len(spec.layers)]
        self.token_bytes, self.attended_bytes = manifest.token_bytes, attended_bytes(spec, kv, numbers)
        self.layers = [Layer(manifest, i, weights.under(f"layers.{i}"), experts) for i in numbers]
        self.replays = Replays(experts, self.stages)
        link_layers([(layer.mlp, layer.mlp_norm) for layer in self.layers if isinstance(layer.mlp, Moe)])
        self.mtp: Mtp | None = None
        if (index := len(spec.layers)) in manifest.layers:
            own = weights.under(f"layers.{index}")
            self.mtp = Mtp(self, Layer(manifest, index, own, experts), own.under("mtp"))

    @cached_property
    def embedding(self) -> Linear:
        return self.weights.linear("embedding")

    @cached_property
    def norm(self) -> np.ndarray:
        return self.weights.vector("norm")

    @cached_property
    def head(self) -> Linear:
        return self.embedding if self.spec.tied_head else self.weights.linear("head")

    def check(self) -> None:
        """Nothing of it can break while it is idle."""

    def new_state(self) -> SequenceState:
        states = [layer.mixer.new_state(self.context, self.kv) for layer in self.layers]
        if self.mtp:
            states += [self.mtp.layer.mixer.new_state(self.context, self.kv), Recent(self.spec.hidden_size)]
        return SequenceState(states)

    def forward(self, batch: Batch) -> Iterator[float]:
        """Append each span to its state, and fill `batch.logits`. With prefill, it pauses after each layer."""
        check_batch(batch, self.vocab_size, self.context)
        if replay := self.replays.of(self._one_token, batch):
            replay(batch)
        else:
            yield from self._layer_by_layer(batch)
        self.probes.memory_bytes += self.token_bytes
        for span, rows in zip(batch.spans, batch.rows, strict=True):
            if self.mtp:
                self.mtp.follow(span, batch.shared["residual"][rows])
            span.state.length += len(span.ids)
            self.probes.memory_bytes += self.attended_bytes(span.state.length)

    def _one_token(self, ids: np.ndarray, batch: Batch) -> np.ndarray:  # [1] -> [1, V]
        """The whole model. It runs once for a sequence, to be recorded, and replay.py repeats it for each token."""
        x = self.embed(ids, batch)  # [1, D]
        for layer in self.layers:
            x = layer(x, batch)
        batch.shared["residual"] = x
        return self.unembed(x)

    def _layer_by_layer(self, batch: Batch) -> Iterator[float]:
        """The same for any rows, with hooks and pauses on the way."""
        probes = self.probes
        x = self.embed(np.array(batch.ids), batch)  # [T, D]
        if probes.hooks:
            x = probes.tap(None, "embedding", x)
        for index, layer in enumerate(self.layers):
            if batch.has_prefill and index:
                yield index / len(self.layers)
            x = layer(x, batch)
            if probes.hooks:
                x = probes.tap(index, "residual", x)
        batch.shared["residual"] = x
        for t in range(0, len(batch.outputs), HEAD_ROWS):
            batch.logits[t : t + HEAD_ROWS] = self.unembed(x[batch.outputs[t : t + HEAD_ROWS]])

    def embed(self, ids: np.ndarray, batch: Batch) -> np.ndarray:  # [T] -> [T, D]
        return self.embedding.rows(ids, self.spec.embedding_scale)

    def unembed(self, x: np.ndarray) -> np.ndarray:  # [T, D] -> [T, V]
        logits = self.head(rms_norm(x, self.norm, float(self.spec.norm_eps)))
        if self.spec.logit_divisor != 1:
            divide(logits, self.spec.logit_divisor)
        if self.spec.logit_cap:
            cap_softly(logits, self.spec.logit_cap)
        return logits
