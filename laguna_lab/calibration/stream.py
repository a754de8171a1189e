"""Runs the calibration text through a container, finished or not, half a layer at a time.

Only the residual stream of the text and one layer's dense weights are in memory. Nothing is saved: a conversion that
resumes runs the text through its finished layers again.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.experts.cache import ExpertCache
from laguna_lab.experts.policies import LRU
from laguna_lab.experts.reader import Reader
from laguna_lab.kernels.ops.pointwise import rms_norm
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.layer import Layer
from laguna_lab.model.moe import Moe
from laguna_lab.model.state import SequenceState
from laguna_lab.model.weights import Linear, Weights
from laguna_lab.probes import Probes
from laguna_lab.weights.container.jobs import layer_of
from laguna_lab.weights.container.manifest import Manifest
from .moments import LayerInputs, Moment

log = logging.getLogger(__name__)

CHUNK = 2048  # tokens that pass an MLP or the experts at once
# The matrices whose input is the normed residual stream. For any other, its mixer or MLP has to run.
READ_THE_STREAM = "head", ".qkv", ".gate", ".q_down", ".kv_down", ".indexer.k", ".gate_up"


class StoredLayers(Protocol):
    """The weights that the text passes: a conversion's `Output`, or a finished container's."""

    def read_dense(self, prefix: str) -> dict[str, np.ndarray]: ...

    def read_expert(self, key: tuple[int, int], slot: np.ndarray) -> None: ...


class TextStream:
    """The residual stream of the text. It only moves forwards, to the mixer or MLP whose inputs are asked for."""

    def __init__(self, manifest: Manifest, sequences: list[list[int]], probes: Probes | None = None) -> None:
        """`probes` see the MLPs and the experts."""
        self._probes = probes or Probes()
        self.manifest, self.sequences, self.ids = manifest, sequences, np.concatenate(sequences)
        self._x = np.empty((0, 0), np.float32)  # [N, D]: the residual stream,
        self._halves = 0  # after so many mixers and MLPs
        # Each sequence's inputs are kept, as an indexer hands its choice to later layers in them.
        self._sequence_inputs = [_inputs(ids) for ids in sequences]

    def through_layer(self, index: int, stored: StoredLayers) -> None:
        self._advance(2 * index + 2, stored)

    def into_experts(self, index: int, stored: StoredLayers) -> LayerInputs:
        """What reaches the experts of layer `index`. All that comes before them must be in `stored`."""
        self._advance(2 * index + 1, stored)
        with self._layer(index, stored) as layer:
            assert isinstance(layer.mlp, Moe)
            x, router = rms_norm(self._x, layer.mlp_norm, layer.eps), layer.mlp.router
            routes = [router(router.logits(x[t : t + CHUNK]), _inputs([0])) for t in range(0, len(x), CHUNK)]
        return LayerInputs(x, *map(np.concatenate, zip(*routes, strict=True)))

    def into_dense(self, name: str, stored: StoredLayers) -> np.ndarray:
        """The second moment [columns, columns] of a dense matrix's inputs, under the same condition."""
        spec, in_mlp = self.manifest.spec, ".mlp." in name
        index = min(layer_of(name), len(spec.layers))
        self._advance(2 * index + in_mlp, stored)
        moment = Moment(self.manifest.matrices[name].columns)
        if name.endswith(READ_THE_STREAM):
            norm = "norm" if name == "head" else f"layers.{index}.{'mlp' if in_mlp else 'attention'}_norm"
            weight = stored.read_dense(norm)[norm]
            for x, _ in self._chunks():
                moment.add(rms_norm(x, weight, float(spec.norm_eps)))
            return moment.total()
        with self._layer(index, stored, (name, moment)) as layer:
            if in_mlp:
                mlp = layer.mlp.shared if isinstance(layer.mlp, Moe) else layer.mlp
                assert mlp
                for x, inputs in self._chunks():
                    mlp(rms_norm(x, layer.mlp_norm, layer.eps), inputs)
            else:
                for x, inputs in self._fresh_sequences(index):
                    layer.mixer(rms_norm(x, layer.mixer_norm, layer.eps), inputs)
        return moment.total()

    def _advance(self, halves: int, stored: StoredLayers) -> None:
        """Layer.__call__, in its two halves."""
        if not len(self._x):
            self._x = self._embedded(stored)
            if halves > 4:
                log.warning("The calibration text first passes the %d layers that are finished.", halves // 2)
        while self._halves < halves:
            index, is_mlp = divmod(self._halves, 2)
            with self._layer(index, stored) as layer:
                block, norm = (layer.mlp, layer.mlp_norm) if is_mlp else (layer.mixer, layer.mixer_norm)
                for x, inputs in self._chunks() if is_mlp else self._fresh_sequences(index):
                    x += layer.scale * block(rms_norm(x, norm, layer.eps), inputs)
            if not np.isfinite(self._x.sum()):
                raise LagunaError(f"The calibration text gives NaN or infinity in layer {index}. Convert without it.")
            self._halves += 1

    def _embedded(self, stored: StoredLayers) -> np.ndarray:
        table = Weights(stored.read_dense("embedding"), self.manifest.matrices).linear("embedding")
        x = np.empty((len(self.ids), table.layout.columns), np.float32)
        for t in range(0, len(x), CHUNK):
            x[t : t + CHUNK] = table.rows(self.ids[t : t + CHUNK], self.manifest.spec.embedding_scale)
        return x

    @contextmanager
    def _layer(self, index: int, stored: StoredLayers, watched: tuple[str, Moment] | None = None) -> Iterator[Layer]:
        """The layer as it is written so far."""
        manifest, prefix = self.manifest, f"layers.{index}."
        sizes = {number: record.nbytes for number, record in manifest.records.items()}
        shape, capacity = manifest.spec.experts_shape, max(sizes.values(), default=0)
        weights = WatchedWeights(stored.read_dense(prefix), manifest.matrices, prefix, watched)
        with (
            closing(Reader(stored.read_expert, 1)) as reader,
            closing(ExpertCache(reader, sizes, shape, capacity, LRU, None, self._probes)) as experts,
        ):
            yield Layer(manifest, index, weights, experts)

    def _fresh_sequences(self, index: int) -> Iterator[tuple[np.ndarray, Inputs]]:
        """For the mixer of layer `index`: each sequence's rows of the stream, with an empty state."""
        ends = np.cumsum([len(ids) for ids in self.sequences])
        for ids, inputs, x in zip(self.sequences, self._sequence_inputs, np.split(self._x, ends[:-1]), strict=True):
            state = SequenceState.new(self.manifest.spec, range(index, index + 1), len(x), "f32")
            state.resize(len(x))
            yield x, inputs.prepare(Batch([Span(state, 0, ids, Phase.PREFILL, 0)]), [index])
            inputs.release()

    def _chunks(self) -> Iterator[tuple[np.ndarray, Inputs]]:
        """For an MLP, which does not tell sequences apart."""
        for t in range(0, len(self._x), CHUNK):
            yield self._x[t : t + CHUNK], _inputs(self.ids[t : t + CHUNK].tolist(), self._probes)


class InputRecorder(Linear):
    """Stands in for a matrix that is not written yet: it adds its inputs to a moment, and gives zeros."""

    def __init__(self, matrix: Linear, moment: Moment) -> None:
        super().__init__(matrix.tiles, matrix.layout, None)
        self.moment = moment

    def __call__(self, x: np.ndarray) -> np.ndarray:  # [T, columns] -> [T, rows]
        self.moment.add(x)
        return np.zeros((len(x), self.layout.rows), np.float32)


@dataclass(frozen=True)
class WatchedWeights(Weights):
    """Weights in which one matrix may be an InputRecorder."""

    watched: tuple[str, Moment] | None = None  # that matrix's name, and the moment of its inputs

    def linear(self, name: str) -> Linear:
        if self.watched and self.watched[0] == self.prefix + name:
            return InputRecorder(super().linear(name), self.watched[1])
        return super().linear(name)


def _inputs(ids: list[int], probes: Probes | None = None) -> Inputs:
    """Those of a prefill that has no state yet."""
    return Inputs(Batch([Span(None, 0, ids, Phase.PREFILL, 0)]), probes or Probes())
