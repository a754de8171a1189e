"""A backend and the conversations that it remembers, so that no prefix is computed twice."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from ..backend import Backend
from ..errors import LagunaError
from .prefixes import Budget, Prefix, Prefixes
from .saved_prefixes import SavedPrefixes

FORK_TOKENS = 256  # where a prompt leaves a known one this far beyond the last snapshot, another is taken


@dataclass
class Work:
    tokens: int = 0
    seconds: float = 0.0
    bytes_read: int = 0
    memory_bytes: int = 0
    stall_seconds: float = 0.0


class Session:
    """Each call names the whole sequence that it is about, and holds the lock only while it runs.

    So generators may be interleaved, interrupted or abandoned: whatever the states hold, the next call puts it right.
    """

    def __init__(
        self,
        backend: Backend,
        meter: Callable[[], tuple[int, int, float]] = lambda: (0, 0, 0),
        budget: Budget | None = None,
        saved: SavedPrefixes | None = None,
        may_draft: Callable[[], bool] = lambda: False,
    ) -> None:
        """`meter` gives the bytes that have come from the disk so far, those from memory, and the seconds stalled."""
        self._meter, self.may_draft = meter, may_draft
        self.prefill, self.decode = Work(), Work()
        self.reused_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self._backend: Backend | None = backend
        self.prefixes = Prefixes(backend, budget, saved)
        self._lock = threading.RLock()

    def idle(self) -> AbstractContextManager[object]:
        """The lock. It is handed out bare, as Ctrl-C could leave a wrapper holding it."""
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise LagunaError("A hook or a listener cannot use the model that called it.")
        return self._lock

    def prompt_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits [V] that follow a prompt."""
        with self.idle(), self._counting(self.prefill):
            backend = self.require_open()
            prefix, shared = self.prefixes.choose(tokens, len(tokens) - 1, new_prompt=True)
            kept = prefix.state.length
            # A sliding window cannot go far back, so snapshots are taken where a later prompt may branch off: at the
            # end of this one, since the answer may come back spelled otherwise; and where this one itself did.
            ends = [shared, len(tokens)] if shared - kept >= FORK_TOKENS else [len(tokens)]
            piece = backend.chunk * max(FORK_TOKENS // backend.chunk, 1)  # a tiny chunk is not worth a snapshot
            for end in ends:
                while prefix.state.length < end:
                    logits = backend.forward(tokens[prefix.state.length : end][:piece], prefix.state)
                    prefix.snapshot(passing=prefix.state.length < end)  # an interrupted prefill goes on from here
                    self.prefixes.save(prefix, whole=prefix.state.length == len(tokens))
            self.reused_tokens += kept
            self.prefill.tokens += len(tokens) - kept
            return logits[0]

    def next_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The same, for a sequence whose last token was just generated."""
        return self.draft_logits(tokens, [])[0]

    def draft_logits(self, tokens: Sequence[int], draft: list[int]) -> np.ndarray:
        """Also the logits after each token of a guess at what follows: [1 + len(draft), V], from one pass."""
        with self.idle(), self._counting(self.decode):
            backend, whole = self.require_open(), [*tokens, *draft] if draft else tokens
            state = self.prefixes.choose(whole, len(tokens) - 1)[0].state
            self.decode.tokens += len(tokens) - state.length
            self.drafted_tokens += len(draft)
            if draft and state.length < len(tokens) - 1:
                backend.forward(tokens[state.length : -1], state)
            return backend.forward(whole[state.length :], state, bool(draft))

    def accept(self) -> None:
        """One token of a draft was right."""
        self.accepted_tokens += 1
        self.decode.tokens += 1

    def all_logits(self, tokens: Sequence[int]) -> np.ndarray:
        with self.idle(), self._counting(self.prefill):
            backend = self.require_open()
            logits = backend.forward(tokens, self.prefixes.choose(tokens, 0)[0].state, True)
            self.prefill.tokens += len(tokens)
            return logits

    @property
    def latest(self) -> Prefix:
        return self.prefixes.kept[-1]

    def forget(self) -> None:
        """Let the next call reuse nothing that is in memory."""
        with self.idle():
            self.prefixes.forget()

    def require_open(self) -> Backend:
        if self._backend is None:
            raise LagunaError("This model is closed. Load it again.")
        return self._backend

    def close(self) -> None:
        with self.idle():
            self._backend = None
            self.prefixes.close()

    @contextmanager
    def _counting(self, work: Work) -> Iterator[None]:
        began, before = time.perf_counter(), self._meter()
        yield
        work.seconds += time.perf_counter() - began
        after = self._meter()
        work.bytes_read += after[0] - before[0]
        work.memory_bytes += after[1] - before[1]
        work.stall_seconds += after[2] - before[2]
