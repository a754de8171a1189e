"""A backend and the one sequence that it remembers, so that a conversation that only grew is not prefilled again."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend import Backend
from ..errors import LagunaError


@dataclass
class Work:
    tokens: int = 0
    seconds: float = 0.0
    bytes_read: int = 0
    memory_bytes: int = 0
    stall_seconds: float = 0.0


class Session:
    """Each call names the whole sequence that it is about, and holds the lock only while it runs.

    So generators may be interleaved, interrupted or abandoned: whatever the state holds, the next call puts it right.
    """

    def __init__(self, backend: Backend, meter: Callable[[], tuple[int, int, float]] = lambda: (0, 0, 0)) -> None:
        """`meter` gives the bytes that have come from the disk so far, those from memory, and the seconds stalled."""
        self._meter = meter
        self.prefill, self.decode = Work(), Work()
        self.reused_tokens = 0
        self._backend: Backend | None = backend
        self._state: Any = backend.new_state()
        self._tokens: list[int] = []  # the state holds the first `state.length` of these
        self._snapshot: tuple[int, Any] | None = None  # the state at the end of the last prompt
        self._lock = threading.RLock()

    def idle(self) -> AbstractContextManager[Any]:
        """The lock. It is handed out bare, as Ctrl-C could leave a wrapper holding it."""
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise LagunaError("A hook or a listener cannot use the model that called it.")
        return self._lock

    def prompt_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits [V] that follow a prompt."""
        with self.idle():
            logits, reused = self._run(tokens, len(tokens) - 1, self.prefill)
            self.reused_tokens += reused
            # The next turn may spell this answer in other tokens, or leave out its reasoning. By then a sliding
            # window has moved on, and without a snapshot the whole conversation would be prefilled again.
            self._snapshot = None
            self._snapshot = len(tokens), self._state.save()
            return logits[0]

    def next_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The same, for a sequence whose last token was just generated."""
        with self.idle():
            return self._run(tokens, len(tokens) - 1, self.decode)[0][0]

    def all_logits(self, tokens: Sequence[int]) -> np.ndarray:
        with self.idle():
            return self._run(tokens, 0, self.prefill, all_logits=True)[0]

    def forget(self) -> None:
        """Let the next call reuse nothing."""
        with self.idle():
            self._tokens = []

    def require_open(self) -> Backend:
        if self._backend is None:
            raise LagunaError("This model is closed. Load it again.")
        return self._backend

    def close(self) -> None:
        with self.idle():
            self._backend = self._state = self._snapshot = None

    def _run(
        self, tokens: Sequence[int], reusable: int, work: Work, all_logits: bool = False
    ) -> tuple[np.ndarray, int]:
        backend = self.require_open()
        began, before = time.perf_counter(), self._meter()
        kept = self._rewind(min(_common_length(self._tokens, tokens), self._state.length, reusable))
        self._tokens[kept:] = tokens[kept:]
        logits = backend.forward(tokens[kept:], self._state, all_logits)
        work.tokens += len(tokens) - kept
        work.seconds += time.perf_counter() - began
        after = self._meter()
        work.bytes_read += after[0] - before[0]
        work.memory_bytes += after[1] - before[1]
        work.stall_seconds += after[2] - before[2]
        return logits, kept

    def _rewind(self, length: int) -> int:
        """Bring the state back to `length` tokens, or as close below that as it can go."""
        snapshot = self._snapshot
        if snapshot and length < snapshot[0]:
            self._snapshot = None  # what it stands on is about to be overwritten
        if self._state.cut_back(length):
            return length
        if snapshot:
            self._state.restore(snapshot[1])
            if self._state.cut_back(min(length, snapshot[0])):
                return min(length, snapshot[0])
        self._snapshot = None
        self._state.cut_back(0)
        return 0


def _common_length(a: list[int], b: Sequence[int]) -> int:
    if a == b[: len(a)]:  # the usual case, at C speed
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
