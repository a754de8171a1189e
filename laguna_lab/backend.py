"""The Backend seam: token ids and a sequence's state in, logits out. Generation is written against this alone."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from .errors import ContextError, LagunaError


class State(Protocol):
    """What a backend remembers of one sequence."""

    room: int  # the tokens that its memory can hold now

    @property
    def length(self) -> int: ...

    def cut_back(self, length: int) -> bool:
        """Forget all tokens from `length` on; or return False and change nothing. Cutting back to 0 always works.

        After an interrupted `forward`, the state is usable only once this has returned True.
        """

    def save(self) -> Any:
        """Copy what later tokens may overwrite. The copy is good until the state is cut back to before this point."""

    def restore(self, snapshot: Any) -> None:
        """Return to where `save` was called on this state, or on the one that it is a copy of."""

    def copy(self) -> "State": ...


class Backend(Protocol):
    vocab_size: int
    context: int  # the most tokens that a state can hold
    chunk: int  # how many it likes to prefill at once

    def new_state(self) -> State: ...

    def forward(self, ids: Sequence[int], state: Any, all_logits: bool = False) -> np.ndarray:
        """Append `ids` to the state. Returns float32 [1, vocabulary] for the last, or [len(ids), vocabulary]."""


def common_length(a: list[int], b: Sequence[int]) -> int:
    if a == b[: len(a)]:  # the usual case, at C speed
        return len(a)
    differ = np.flatnonzero(np.not_equal(a[: len(b)], b[: len(a)]))
    return int(differ[0]) if len(differ) else min(len(a), len(b))


def check_ids(backend: Backend, ids: Sequence[int], state: State) -> None:
    if not len(ids) or not 0 <= min(ids) <= max(ids) < backend.vocab_size:
        raise LagunaError(f"The decoder needs one or more token ids from 0 to {backend.vocab_size - 1}.")
    if state.length + len(ids) > backend.context:
        raise ContextError(state.length + len(ids), backend.context)


def check_logits(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise LagunaError(
            "The model gave NaN or infinite logits: its weights are damaged, or its activations overflow. "
            "Convert it again; if that does not help, convert it to f32."
        )
    return logits
