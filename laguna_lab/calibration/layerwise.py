"""Calibrates a model from its first layer to its head.

Each matrix is rounded for the inputs that the rounded matrices before it really give.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

from laguna_lab.kernels.formats.weight_format import Rounded
from laguna_lab.kernels.jit import default_threads, using_threads
from laguna_lab.system.memory import return_scratch_memory
from laguna_lab.weights.container.jobs import CalibratedMatrix, layer_of
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.output import Output
from laguna_lab.weights.container.running import CALIBRATED
from .cost import threads_within
from .feedback import DAMPING, Feedback, factor, round_with_feedback
from .moments import LayerInputs
from .stream import TextStream
from .text import text_record

log = logging.getLogger(__name__)

FEW_TOKENS = 32
# The fewer tokens a moment has for each column, the noisier it is, and the more damping it needs. An expert has few.
DAMPING_AT_ONE_TOKEN, EXPERT_DAMPING = 0.5, 0.3


class LayerwiseCalibrator:
    """The Calibrator that weights/container/running.py asks for."""

    as_first_released = False

    def __init__(
        self, manifest: Manifest, matrices: Collection[str], sequences: list[list[int]], text_name: str, ram: int
    ) -> None:
        """`matrices` are the names of those that it will be asked to round."""
        self.manifest, self._stream = manifest, TextStream(manifest, sequences)
        self.about = text_record(sequences, text_name)
        self.threads = threads_within(ram, manifest, matrices, len(self._stream.ids))
        self._inputs: LayerInputs | None = None  # while a layer's experts are rounded
        self._feedback: dict[str, Feedback] = {}  # while a dense matrix is rounded: by each section's precision
        self._counts: dict[int, np.ndarray] = {}  # by layer: the tokens of each expert

    @contextmanager
    def at(self, name: str, output: Output) -> Iterator[None]:
        """Within this, a dense matrix or a layer's experts can be rounded. All before them must be in `output`."""
        return_scratch_memory()
        with using_threads(default_threads()), np.errstate(all="ignore"):
            if name in self.manifest.matrices:
                self._feedback = self._factored(name, self._stream.into_dense(name, output))
            else:
                self._inputs = self._stream.into_experts(index := layer_of(name), output)
                experts = self.manifest.spec.moe_layers[index].experts
                self._counts[index] = np.bincount(self._inputs.chosen.ravel(), minlength=experts)
        try:
            with threadpool_limits(1, "blas"):  # each of our threads takes rows of its own
                yield
        finally:
            self._inputs, self._feedback = None, {}

    def round(self, which: CalibratedMatrix, matrix: np.ndarray, gate_up: np.ndarray | None, precision: str) -> Rounded:
        """`matrix` is one of an expert's two, or some rows of a dense matrix."""
        with np.errstate(all="ignore"):
            if which.expert is None:
                return round_with_feedback(matrix, self._feedback[precision])
            assert self._inputs
            inputs, expert = self._inputs, which.expert
            moment = inputs.into_gate_up(expert) if gate_up is None else inputs.into_down(expert, gate_up)
            if self.as_first_released:
                return round_with_feedback(matrix, factor(moment, precision, sort=False))
            return round_with_feedback(matrix, factor(moment, precision, EXPERT_DAMPING))

    def report(self) -> None:
        counts = np.concatenate([[], *self._counts.values()])
        if rare := np.count_nonzero(counts < FEW_TOKENS):
            said = "%d of %d experts saw fewer than %d tokens, so they were rounded for their layer's typical input."
            log.warning(said, rare, len(counts), FEW_TOKENS)

    def _factored(self, name: str, moment: np.ndarray) -> dict[str, Feedback]:
        damping = DAMPING + DAMPING_AT_ONE_TOKEN * len(moment) / len(self._stream.ids)
        precisions = set(self.manifest.precision[name].split(",")) & set(CALIBRATED)
        return {precision: factor(moment, precision, damping) for precision in precisions}
