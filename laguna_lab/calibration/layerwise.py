"""Runs the calibration text through a container that is still being written, one layer at a time.

Each layer's experts are rounded for the inputs that the rounded layers before them really give. Only the residual
stream of the text and one layer's dense weights are in memory. Nothing is saved: a conversion that goes on runs the
text through its finished layers again.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from laguna_lab.errors import LagunaError
from laguna_lab.experts.cache import WINDOW, ExpertCache
from laguna_lab.experts.policies import LRU
from laguna_lab.experts.reader import Reader
from laguna_lab.kernels.formats.weight_format import Rounded
from laguna_lab.kernels.jit import default_threads, using_threads
from laguna_lab.kernels.ops.pointwise import rms_norm
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.layer import Layer
from laguna_lab.model.moe import Moe
from laguna_lab.model.state import SequenceState
from laguna_lab.model.weights import Weights
from laguna_lab.plan.budget import RUNTIME_BYTES, activation_bytes
from laguna_lab.probes import Probes
from laguna_lab.spec import LatentSpec, ModelSpec
from laguna_lab.system.memory import return_scratch_memory
from laguna_lab.weights.container.jobs import ExpertMatrix
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.output import Output
from .feedback import round_with_feedback
from .moments import LayerInputs

log = logging.getLogger(__name__)

CHUNK = 2048  # tokens that pass the experts at once
FEW_TOKENS = 32


class LayerwiseCalibrator:
    """The Calibrator that weights/container/running.py asks for."""

    def __init__(self, manifest: Manifest, sequences: list[list[int]], text_name: str, ram: int) -> None:
        self.manifest, self.sequences, self.ids = manifest, sequences, np.concatenate(sequences)
        if self.ids.max() >= manifest.spec.vocab_size:
            raise LagunaError(f"The tokenizer gives the id {self.ids.max()}, which the model's vocabulary lacks.")
        digest = hashlib.sha256(repr(sequences).encode()).hexdigest()
        self.about: dict[str, Any] = {"method": "error feedback", "text": text_name, "tokens": len(self.ids)}
        self.about["tokens_sha256"] = digest
        self.threads = _threads_within(ram, manifest, len(self.ids))
        self._x = np.empty((0, 0), np.float32)  # [N, D]: the residual stream,
        self._halves = 0  # after so many mixers and MLPs
        self._inputs: LayerInputs | None = None
        # Each sequence's inputs are kept, as an indexer hands its choice to later layers in them.
        self._sequence_inputs = [_inputs(ids) for ids in sequences]
        self._counts: dict[int, np.ndarray] = {}  # by layer: the tokens of each expert

    @contextmanager
    def at(self, index: int, output: Output) -> Iterator[None]:
        """Within this, the experts of layer `index` can be rounded. All that comes before them must be in `output`."""
        return_scratch_memory()
        with using_threads(default_threads()), np.errstate(all="ignore"):
            self._inputs = self._run_up_to(index, output)
        self._counts[index] = np.bincount(
            self._inputs.chosen.ravel(), minlength=self.manifest.spec.moe_layers[index].experts
        )
        try:
            with threadpool_limits(1, "blas"):  # each of our threads takes a matrix of its own
                yield
        finally:
            self._inputs = None

    def round(self, which: ExpertMatrix, matrix: np.ndarray, gate_up: np.ndarray | None, precision: str) -> Rounded:
        assert self._inputs
        inputs, expert = self._inputs, which.expert
        with np.errstate(all="ignore"):
            moment = inputs.into_gate_up(expert) if gate_up is None else inputs.into_down(expert, gate_up)
            return round_with_feedback(matrix, moment, precision)

    def report(self) -> None:
        counts = np.concatenate([[], *self._counts.values()])
        if rare := np.count_nonzero(counts < FEW_TOKENS):
            said = "%d of %d experts saw fewer than %d tokens, so they were rounded for their layer's typical input."
            log.warning(said, rare, len(counts), FEW_TOKENS)

    def _run_up_to(self, last: int, output: Output) -> LayerInputs:
        manifest, spec = self.manifest, self.manifest.spec
        if not self._halves:
            self._x = self._embedded(output)
        sizes = {index: record.nbytes for index, record in manifest.records.items()}
        shape = len(spec.stored_layers), max(moe.experts for moe in spec.moe_layers.values())
        with (
            closing(Reader(output.read_expert, 1)) as reader,
            closing(ExpertCache(reader, sizes, shape, max(sizes.values()), LRU, None, Probes())) as experts,
        ):
            for index in range(min(self._halves // 2, last), last + 1):
                weights = Weights(output.read_dense(f"layers.{index}."), manifest.matrices, f"layers.{index}.")
                layer = Layer(manifest, index, weights, experts)
                if self._halves == 2 * index:
                    self._mix(layer, index)
                if index < last:
                    self._feed_forward(layer)
        if not np.isfinite(self._x.sum()):
            raise LagunaError(f"The calibration text gives NaN or infinity by layer {last}. Convert without it.")
        assert isinstance(layer.mlp, Moe)
        x, router = rms_norm(self._x, layer.mlp_norm, layer.eps), layer.mlp.router
        routes = [router(router.logits(x[t : t + CHUNK]), _inputs([0])) for t in range(0, len(x), CHUNK)]
        return LayerInputs(x, *map(np.concatenate, zip(*routes, strict=True)))

    def _embedded(self, output: Output) -> np.ndarray:
        table = Weights(output.read_dense("embedding"), self.manifest.matrices).linear("embedding")
        x = np.empty((len(self.ids), table.layout.columns), np.float32)
        for t in range(0, len(x), CHUNK):
            x[t : t + CHUNK] = table.rows(self.ids[t : t + CHUNK], self.manifest.spec.embedding_scale)
        return x

    def _mix(self, layer: Layer, index: int) -> None:
        """The first half of Layer.__call__, a sequence at a time."""
        ends = np.cumsum([len(ids) for ids in self.sequences])
        for ids, inputs, x in zip(self.sequences, self._sequence_inputs, np.split(self._x, ends[:-1]), strict=True):
            state = SequenceState.new(self.manifest.spec, range(index, index + 1), len(x), "f32")
            state.resize(len(x))
            inputs.prepare(Batch([Span(state, 0, ids, Phase.PREFILL, 0)]), [index])
            x += layer.scale * layer.mixer(rms_norm(x, layer.mixer_norm, layer.eps), inputs)
            inputs.release()
        self._halves += 1

    def _feed_forward(self, layer: Layer) -> None:
        """The second half, which does not tell sequences apart."""
        for t in range(0, len(self._x), CHUNK):
            x, inputs = self._x[t : t + CHUNK], _inputs(self.ids[t : t + CHUNK].tolist())
            x += layer.scale * layer.mlp(rms_norm(x, layer.mlp_norm, layer.eps), inputs)
        self._halves += 1


def _inputs(ids: list[int]) -> Inputs:
    """Those of a prefill that has no state yet."""
    return Inputs(Batch([Span(None, 0, ids, Phase.PREFILL, 0)]), Probes())


def _kept_for_later_layers(spec: ModelSpec) -> int:
    """The values in a sequence's Inputs, for each token: rope's tables, and an indexer's choice."""
    sparse = {layer.attention for layer in spec.layers if isinstance(layer.attention, LatentSpec)}
    ropes = {each.rope for each in spec.attentions} | {each.rope for each in sparse}
    return sum(rope.dims for rope in ropes) + max((each.top_k for each in sparse), default=0)


def _threads_within(ram: int, manifest: Manifest, tokens: int) -> int:
    """How many experts can be rounded at once."""
    spec, size = manifest.spec, manifest.spec.hidden_size
    by_layer = [
        sum(layout.nbytes for name, layout in manifest.matrices.items() if name.startswith(f"layers.{index}."))
        for index in range(len(spec.layers))
    ]
    slots = (WINDOW + 8) * max(record.nbytes for record in manifest.records.values())
    running = max(2 * max(by_layer), manifest.matrices["embedding"].nbytes) + slots + activation_bytes(spec, CHUNK)
    held = RUNTIME_BYTES + 4 * (2 * tokens * size + 2 * size * size)  # the stream, its norm, and the prior
    held += 4 * tokens * _kept_for_later_layers(spec)
    width = max(moe.width for moe in spec.moe_layers.values())
    # Two moments and some copies of the matrix; and at worst, every token goes to this one expert.
    each = 4 * (2 * max(size, width) ** 2 + 12 * size * width + tokens * (size + 4 * width))
    if ram < (least := held + max(running, each)):
        raise LagunaError(
            f"{ram / 1e9:.2f}GB of memory is too little to calibrate on {tokens:,} tokens. "
            f"Set ram to {-(-least // 10**7) / 100:.2f}GB, or give a shorter text."
        )
    return min((ram - held) // each, default_threads())
