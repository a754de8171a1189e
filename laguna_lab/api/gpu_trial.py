"""One run of the GPU check's text on an export, and what its errors mean. docs/onnx.md has the measurements."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from laguna_lab.backends.protocol import Backend
from laguna_lab.errors import DamagedFile, LagunaError
from laguna_lab.kernels.jit import using_threads
from laguna_lab.model.batch import Batch, OnLogits, Phase, Span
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
    """A small context cuts the text short. No later token changes an earlier one's logits, so the reference holds."""
    ids = reference.ids[: backend.context].tolist()
    errors, stopped_by = np.full(len(ids), np.inf), ""

    def compare(start: int, logits: np.ndarray) -> None:
        errors[start : start + len(logits)] = reference.errors(start, logits)

    try:
        with using_threads(backend.threads), np.errstate(all="ignore"), progress_bars() as show:
            size = weights_bytes(memory.plan.manifest)
            for done in _run_text(backend, memory, ids, compare):
                show("Checking the GPU", int(size * done / len(ids)), size)
    except LagunaError as error:
        if isinstance(error, DamagedFile) or isinstance(error.__cause__, OSError):  # the disk's fault, not the GPU's
            raise
        stopped_by = str(error)
    memory.reserve_scratch(0)
    memory.hold_states([0], 0)
    return Trial(errors, error_limit(reference), cuda_graphs, stopped_by)


def _run_text(backend: Backend, memory: MemoryBudget, ids: list[int], on_logits: OnLogits) -> Iterator[float]:
    """As in a chat: a prompt, a follow-up for which the KV cache grows, and decode. Yields the tokens that are done.

    This goes past the scheduler, so that no statistic, usage profile or cached prefix learns of it.
    """
    follow_up, decode, chunk = len(ids) - 2 * PASSAGE, len(ids) - PASSAGE, memory.longest_chunk(backend.chunk)
    state, no_logits = backend.new_state(), np.empty((0, backend.vocab_size), np.float32)
    for start, end in pairwise([*range(0, follow_up, chunk), follow_up, *range(decode, len(ids) + 1)]):
        if end > state.kv_capacity:
            memory.hold_states([capacity := follow_up if start < follow_up else len(ids)], 0)
            state.resize(capacity)
        memory.reserve_scratch(end - start)
        phase = Phase.PREFILL if start < decode else Phase.DECODE
        span = Span(state, start, ids[start:end], phase, end - start, on_logits=on_logits)
        for share in backend.forward(Batch([span], no_logits)):
            yield start + share * (end - start)
        yield end
