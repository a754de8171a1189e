"""One generation, from its prompt to its last token."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.text.answer import TextParser
from laguna_lab.text.events import ChatEvent
from laguna_lab.text.streaming import Detokenizer
from laguna_lab.text.tokenizer import Tokenizer
from .constraints import Constraints
from .drafter import Drafter
from .prefix_cache import Prefix
from .sampling import Sampler
from .settings import Settings


@dataclass(frozen=True)
class Token:
    """A generated token, with the text that it adds."""

    id: int
    text: str  # empty while text is held back, and more than this token's own once it is let out
    finish_reason: str | None = None  # on the last token: "stop", "length" (max_tokens) or "context" (it is full)
    events: tuple[ChatEvent, ...] = field(default=(), repr=False, compare=False)  # that its text completes
    logits: np.ndarray | None = field(default=None, repr=False, compare=False)  # that it was drawn from, if asked for


class Cancelled(LagunaError):
    """What the reader of a cancelled sequence gets in place of its next token."""


class Status(Enum):
    """Where a sequence stands. It can go back from running to waiting, when it has to give up its state."""

    WAITING = "waiting"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass
class TokenCounts:
    """The work that was done for one sequence, or for all. docs/api.md explains these under `stats`."""

    prefill_tokens: int = 0
    reused_tokens: int = 0
    decode_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Sequence:
    """A prompt and the tokens that follow it, with all that decides them. The scheduler feeds it logits."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        context: int,
        tokenizer: Tokenizer | None = None,
        *,
        parser: TextParser | None = None,
        constraints: Constraints | None = None,
        forced: Iterable[int] = (),
        with_logits: bool = False,
        prompt_logits: np.ndarray | None = None,
    ) -> None:
        """`parser` reads its text, and can end it. `forced` tokens are said in place of sampled ones.

        `prompt_logits` [len(prompt), V] is to be filled with the logits after each token of the prompt.
        """
        self.tokens, self.prompt_length, self.settings = list(prompt), len(prompt), settings
        self.most_tokens = min(context, len(prompt) + (settings.max_tokens or context) - 1)  # that pass the model
        self.prompt_logits = prompt_logits
        self.parser, self.counts = parser or TextParser(settings.stop), TokenCounts()
        self.outbox: deque[Token | BaseException] = deque()  # what its reader has not yet taken
        self.ending: Status | None = Status.FINISHED if settings.max_tokens == 0 else None

        # These belong to the scheduler.
        self.prefix: Prefix | None = None  # its state, while it is running
        self.drafter: Drafter | None = None  # likewise, if it speculates
        self.prefilled = 0.0  # how far into the prompt it has come. A chunk counts in part while it passes the layers
        self.snapshot_at: set[int] = set()  # lengths at which other prompts branch off this one
        self.started = False  # it has had a state before
        self.logits_filled = 0  # rows of `prompt_logits`
        self.last_pass = 0  # the number of the latest that it was in
        self.alone = prompt_logits is not None  # it shares its next batch with no other

        self._sampler, self._forced, self._constraints = Sampler(settings, prompt), iter(forced), constraints
        self._detokenizer = Detokenizer(tokenizer.decode, prompt) if tokenizer else None
        self._with_logits = with_logits

    @property
    def status(self) -> Status:
        return self.ending or (Status.RUNNING if self.prefix else Status.WAITING)

    @property
    def to_prefill(self) -> int:
        """The tokens that its state lacks; or 0 in decode, when it lacks only the one that was just sampled."""
        length = self.prefix.state.length if self.prefix else 0
        return 0 if length == len(self.tokens) - 1 >= self.prompt_length else len(self.tokens) - length

    def cancel(self) -> None:
        """Any thread may call this, at any time. The scheduler lets go of the sequence at its next step."""
        self.ending = self.ending or Status.CANCELLED

    def fail(self, error: BaseException) -> None:
        """Its reader gets the tokens so far, and then this error."""
        if not self.ending:
            self.outbox.append(error)
            self.ending = Status.FAILED

    def extend(self, logits: np.ndarray, draft: list[int]) -> int:
        """Add the tokens that follow from logits [1 + len(draft), V]. Returns how many of the draft were right.

        A draft only decides which logits were computed early. The sampler never sees it, so it changes no output.
        """
        assert self.prefix
        said = [self._next_token(logits[0], len(self.tokens) + 1)]
        while len(said) <= len(draft) and said[-1].id == draft[len(said) - 1] and not said[-1].finish_reason:
            said.append(self._next_token(logits[len(said)], len(self.tokens) + len(said) + 1))
        accepted = len(said) - 1
        if accepted < len(draft):  # before `tokens` grows, so that the state never disagrees with it
            self.prefix.rewind(len(self.tokens) + accepted)
        for token in said:
            self.tokens.append(token.id)
            self.outbox.append(token)
        if said[-1].finish_reason:
            self.ending = Status.FINISHED
        return accepted

    def _next_token(self, logits: np.ndarray, length: int) -> Token:
        """Choose the token that brings the sequence to `length`, turn it into text, and decide whether to stop."""
        check_logits(logits)
        token = next(self._forced, None)
        if token is None:
            constraints = self._constraints
            token = constraints.choose(partial(self._sampler, logits)) if constraints else self._sampler(logits)
        finish = None
        if token in self.settings.stop_ids:
            finish = "stop"
        elif length - self.prompt_length == self.settings.max_tokens:
            finish = "length"
        elif length > self.most_tokens:
            finish = "context"

        piece = self._detokenizer.add(token) if self._detokenizer and finish != "stop" else ""
        events = self.parser.add(piece + self._detokenizer.rest() if finish and self._detokenizer else piece)
        if finish or self.parser.ended:
            events += self.parser.finish(by_itself=finish == "stop")
            finish = "stop" if self.parser.ended else finish
        text = "".join([event.text for event in events if event.kind == "text"])
        kept = logits.copy() if self._with_logits else None  # a view would keep the whole batch's alive
        return Token(token, text, finish, tuple(events), kept)


def check_logits(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise LagunaError(
            "The model gave NaN or infinite logits: its weights are damaged, or its activations overflow. "
            "Convert it again; if that does not help, convert it to f32."
        )
