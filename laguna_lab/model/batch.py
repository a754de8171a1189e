"""The input of one forward pass: rows of tokens, from one sequence or several."""

from enum import Enum
from typing import Any, NamedTuple, cast

import numpy as np

from laguna_lab.errors import ContextError, LagunaError
from .weights import BLOCK

DECODE_ROWS = BLOCK // 4  # the most decode rows in a batch, drafts included. The plan's scratch holds their logits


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


def check_batch(batch: Batch, vocab_size: int, context: int) -> None:
    """Kernels check no bounds."""
    if not batch.ids or not 0 <= min(batch.ids) <= max(batch.ids) < vocab_size:
        raise LagunaError(f"The decoder needs one or more token ids from 0 to {vocab_size - 1}.")
    for span in batch.spans:
        end = span.start + len(span.ids)
        if end > context:
            raise ContextError(end, context)
        if span.start != span.state.length or end > span.state.kv_capacity:
            raise ValueError(f"Positions {span.start} to {end} neither continue nor fit their state.")
