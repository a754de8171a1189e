"""One run of the GPU check's text on an export, and what its errors mean. docs/onnx.md has the measurements."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from laguna_lab.backends.protocol import Backend
from laguna_lab.errors import DamagedFile, LagunaError
from laguna_lab.kernels.jit import using_threads
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.plan.memory_budget import MemoryBudget
from laguna_lab.weights.container.manifest import weights_bytes
from laguna_lab.weights.container.progress import progress_bars
from .gpu_reference import PASSAGE, Reference, worst_median

FEWEST_TOKENS = 2 * PASSAGE  # a passage of prefill, and one of decode
# A sound export is about as far from the engine as the engine is from itself, and that differs tenfold between models.
NOISE_FACTOR, LOWEST_LIMIT, HIGHEST_LIMIT = 4, 0.2, 0.8  # flat or unrelated logits have an error of 1 or more


def error_limit(reference: Reference) -> float:
    """Raises for a model whose noise could reach the limit. Deep models with random weights may be that noisy."""
    if not (noise := worst_median(reference.noise)) <= HIGHEST_LIMIT / 2:
        raise LagunaError(f"Rounding alone moves this model's logits by {noise:.0%}, which would hide a fault.")
    return min(max(NOISE_FACTOR * noise, LOWEST_LIMIT), HIGHEST_LIMIT)


@dataclass(frozen=True)
class Trial:
    """The errors of one run."""

    errors: np.ndarray  # [T]: the last PASSAGE were decoded. Infinite where the run did not get to
    limit: float
    cuda_graphs: bool  # was decode to be captured and replayed? Prefill never is
    stopped_by: str  # the message of an exception that ended it, if any

    @property
    def prefill_error(self) -> float:
        return worst_median(self.errors[:-PASSAGE])

    @property
    def decode_error(self) -> float:
        return worst_median(self.errors[-PASSAGE:])

    @property
    def passed(self) -> bool:
        return max(self.prefill_error, self.decode_error) < self.limit

    @property
    def graph_is_suspect(self) -> bool:
        return self.cuda_graphs and self.prefill_error < self.limit and not self.passed

    def __str__(self) -> str:
        errors = f"prefill error {self.prefill_error:.3f}, decode error {self.decode_error:.3f}"
        graph = f"{'with' if self.cuda_graphs else 'without'} a CUDA graph"
        ending = "; stopped by an exception" if self.stopped_by else ""
        return f"{errors}, limit {self.limit:.3f}; {len(self.errors)} tokens, {graph}{ending}"


def run_trial(backend: Backend, memory: MemoryBudget, reference: Reference, cuda_graphs: bool) -> Trial:
    """Prefill the text, with a last chunk of one passage, and decode its last passage. A small context cuts it short.

    This goes past the scheduler, so that no statistic, usage profile or cached prefix learns of it.
    """
    ids, size = reference.ids[: backend.context].tolist(), weights_bytes(memory.plan.manifest)
    decoded, chunk = len(ids) - PASSAGE, memory.longest_chunk(backend.chunk)
    starts = sorted({*range(0, decoded, chunk), decoded - PASSAGE, *range(decoded, len(ids))})
    errors, stopped_by = np.full(len(ids), np.inf), ""

    def compare(start: int, logits: np.ndarray) -> None:
        errors[start : start + len(logits)] = reference.errors(start, logits)

    state = backend.new_state()
    try:
        memory.hold_states([len(ids)], 0)
        state.resize(len(ids))
        with using_threads(backend.threads), np.errstate(all="ignore"), progress_bars() as show:
            for start, end in pairwise([*starts, len(ids)]):
                phase = Phase.PREFILL if start < decoded else Phase.DECODE
                span = Span(state, start, ids[start:end], phase, end - start, on_logits=compare)
                memory.reserve_scratch(end - start)
                for share in backend.forward(Batch([span], np.empty((0, backend.vocab_size), np.float32))):
                    show("Checking the GPU", int(size * (start + share * (end - start)) / len(ids)), size)
            show("Checking the GPU", size, size)
    except LagunaError as error:
        if isinstance(error, DamagedFile) or isinstance(error.__cause__, OSError):  # the disk's fault, not the GPU's
            raise
        stopped_by = str(error)
    finally:
        del state
        memory.reserve_scratch(0)
        memory.hold_states([0], 0)
    return Trial(errors, error_limit(reference), cuda_graphs, stopped_by)
