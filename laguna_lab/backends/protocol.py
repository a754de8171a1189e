"""The Backend seam: a batch of tokens in, their logits out. Generation is written against this alone."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from laguna_lab.model.batch import Batch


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


class DraftModel(Protocol):
    """A part of the model that guesses its next tokens: an MTP layer."""

    def draft(self, state: Any, token: int, count: int) -> list[int]:
        """The tokens after `token`, which follows those in the state. The caller holds `using_threads`."""


class Backend(Protocol):
    """Runs the model's layers: on numba, on onnxruntime, or on a cluster."""

    vocab_size: int
    context: int  # the most tokens that a state can hold
    chunk: int  # the most rows that a batch should have
    threads: int  # for its kernels
    batch_invariant: bool  # a row's logits have the same bits, whichever rows share its batch
    stages: int  # the batches that it can work on at once, each in other layers

    @property
    def mtp(self) -> DraftModel | None: ...

    def check(self) -> None:
        """Called before a sequence gets a state. Repair what has broken since the last pass, or raise."""

    def new_state(self) -> State: ...

    def forward(self, batch: Batch) -> Iterator[float]:
        """Append each span to its state, and fill `batch.logits`. The caller holds `using_threads`.

        A batch with prefill can take minutes. So it yields after each layer, with the share that is done. Its
        caller may then run other batches, or drop this one.
        """

    def unembed(self, x: np.ndarray) -> np.ndarray:
        """The final norm and the head alone, for a few rows of the residual stream: [T, D] -> logits [T, V]."""
