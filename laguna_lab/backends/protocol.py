"""The Backend seam: a batch of tokens in, their logits out. Generation is written against this alone."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from laguna_lab.model.batch import Batch


class State(Protocol):
    """What a backend remembers of one sequence: for attention, its keys and values."""

    kv_capacity: int  # the tokens that its memory can hold now
    length: int  # the tokens that it holds

    @property
    def earliest(self) -> int:
        """The least length, other than 0, that it can be cut back to."""

    def resize(self, kv_capacity: int) -> None: ...

    def cut_back(self, length: int) -> bool:
        """Forget all tokens from `length` on; or return False and change nothing. Cutting back to 0 always works.

        After a pass that was not run to its end, the state is usable only once this has returned True.
        """

    def copy(self, kv_capacity: int) -> "State":
        """A copy of as many tokens as that capacity holds. Cut it back before use."""

    def save(self) -> Any:
        """A snapshot: a copy of what later tokens may overwrite. It has the state's `length` and `earliest`."""

    def blank_snapshot(self, length: int) -> Any:
        """A snapshot of a length that is yet to come. A pass fills it, if it is among its span's `snapshots`."""

    def restore(self, snapshot: Any) -> None:
        """Return to a snapshot of any state that had the same tokens. This state must hold their rows."""

    def save_rows(self, start: int, end: int) -> Any:
        """A copy of some *rows*: the keys and values of the layers that keep every position.

        `start` is a multiple of attention's TILE.
        """

    def restore_rows(self, rows: Any) -> None:
        """Add rows that continue this state's own. Its other layers then need a snapshot."""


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
    cuts_back_snapshots: bool  # a restored snapshot can be cut back by a few tokens: FEW_TOKENS in engine/prefixes
    stages: int  # the batches that it can work on at once, each in other layers

    @property
    def mtp(self) -> DraftModel | None: ...

    @property
    def resets(self) -> int:
        """How often it has lost every state, snapshot and copy of rows, as a cluster does when a stage dies."""

    def check(self) -> None:
        """Called before a sequence gets a state. Repair what has broken since the last pass, or raise."""

    def new_state(self) -> State: ...

    def forward(self, batch: Batch) -> Iterator[float]:
        """Append each span to its state, and call `batch.store_logits`. The caller holds `using_threads`.

        A batch with prefill can take minutes. So it yields after each layer, with the share that is done. Its
        caller may then run other batches, or drop this one.
        """

    def unembed(self, x: np.ndarray) -> np.ndarray:
        """The final norm and the head alone, for a few rows of the residual stream: [T, D] -> logits [T, V]."""
