"""The Backend seam: a batch of tokens in, their logits out. Generation is written against this alone."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from .errors import ContextError, LagunaError


class State(Protocol):
    """What a backend remembers of one sequence: for attention, its keys and values."""

    kv_capacity: int  # the tokens that its memory can hold now
    length: int  # the tokens that it holds

    def resize(self, kv_capacity: int) -> None: ...

    def cut_back(self, length: int) -> bool:
        """Forget all tokens from `length` on; or return False and change nothing. Cutting back to 0 always works.

        After a pass that was not run to its end, the state is usable only once this has returned True.
        """

    def save(self) -> Any:
        """Copy what later tokens may overwrite. The copy is good until the state is cut back to before this point."""

    def restore(self, snapshot: Any) -> None:
        """Return to where `save` was called on this state, or on the one that it is a copy of."""

    def copy(self) -> "State": ...


class Phase(Enum):
    """Why tokens pass the model. The expert cache admits and prefetches by this, and the counts go by it."""

    PREFILL = "prefill"  # they are of a prompt
    DECODE = "decode"  # one was just sampled, and any others are a draft of what follows it


class Span(NamedTuple):
    """One sequence's rows in a batch."""

    state: Any
    start: int  # the position of the first
    ids: list[int]
    phase: Phase
    outputs: int  # how many of them, from the end, need logits


class Batch:
    """The rows of one forward pass: a span from each of several sequences, laid end to end. Decode comes first."""

    def __init__(self, spans: list[Span], logits: np.ndarray) -> None:
        self.spans = spans
        self.logits = logits  # float32 [len(outputs), V], for the backend to fill
        self.ids: list[int] = []  # [T]
        self.rows: list[slice] = []  # of each span
        self.outputs: list[int] = []  # the rows that need logits
        self.decode_rows = 0
        for span in spans:
            first = len(self.ids)
            self.ids += span.ids
            self.rows.append(slice(first, len(self.ids)))
            self.outputs += range(len(self.ids) - span.outputs, len(self.ids))
            self.decode_rows += len(span.ids) if span.phase is Phase.DECODE else 0
        self.has_prefill = self.decode_rows < len(self.ids)
        # Each layer with experts adds its number, and chosen [T, K]. A single row's may come as one: [L, 1] and [L, K].
        self.routes: list[tuple[Any, np.ndarray]] = []
        self.shared: dict[Any, Any] = {}  # what several layers need and the first computes, such as rope's tables

    def part(self, first: int, end: int) -> "Batch":
        """These rows, as a batch that asks for no logits. Each layer gets the same one, with its `shared`."""
        if (first, end) not in self.shared:
            spans = []
            for span, rows in zip(self.spans, self.rows, strict=True):
                skipped = max(first - rows.start, 0)
                if ids := span.ids[skipped : max(end - rows.start, 0)]:
                    spans.append(Span(span.state, span.start + skipped, ids, span.phase, 0))
            self.shared[first, end] = Batch(spans, self.logits[:0])
        return cast(Batch, self.shared[first, end])


class DraftModel(Protocol):
    """Weights of the model's own that guess its next tokens: an MTP layer."""

    def draft(self, state: Any, token: int, count: int) -> list[int]:
        """The tokens after `token`, which follows those in the state. The caller holds `using_threads`."""


class Backend(Protocol):
    """Runs the model's layers: on numba, on onnxruntime, or on a cluster."""

    vocab_size: int
    context: int  # the most tokens that a state can hold
    chunk: int  # the most rows that it likes in a batch
    threads: int  # for its kernels
    batch_invariant: bool  # a row's logits have the same bits, whichever rows share its batch
    stages: int  # the batches that it can work on at once, each in other layers

    @property
    def mtp(self) -> DraftModel | None: ...

    def check(self) -> None:
        """Before a sequence gets a state: mend what has broken since the last pass, or raise."""

    def new_state(self) -> State: ...

    def forward(self, batch: Batch) -> Iterator[float]:
        """Append each span to its state, and fill `batch.logits`. The caller holds `using_threads`.

        A batch with prefill can take minutes. So it pauses after each layer, and yields the share that is done. Its
        caller may then run other batches, or drop this one.
        """

    def unembed(self, x: np.ndarray) -> np.ndarray:
        """The final norm and the head alone, for a few rows of the residual stream: [T, D] -> logits [T, V]."""


def check_batch(backend: Backend, batch: Batch) -> None:
    """Kernels check no bounds."""
    if not batch.ids or not 0 <= min(batch.ids) <= max(batch.ids) < backend.vocab_size:
        raise LagunaError(f"The decoder needs one or more token ids from 0 to {backend.vocab_size - 1}.")
    for span in batch.spans:
        end = span.start + len(span.ids)
        if end > backend.context:
            raise ContextError(end, backend.context)
        if span.start != span.state.length or end > span.state.kv_capacity:
            raise ValueError(f"Positions {span.start} to {end} neither continue nor fit their state.")
