"""The loop itself: sample a token, turn it into text, decide whether to stop."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..text.streaming import Detokenizer, MarkerSearch
from ..text.tokenizer import Tokenizer
from .sampling import Sampler
from .session import Session
from .settings import Settings
from .speculation import Drafter
from .steering import Steering


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while text is held back, and more than this token's own once it is let out
    finish_reason: str | None = None  # on the last token: "stop", "length" (max_tokens) or "context" (it is full)
    ends_turn: bool = field(default=False, repr=False, compare=False)  # the model stopped; it was not cut off
    logits: np.ndarray | None = field(default=None, repr=False, compare=False)  # that it was drawn from, if asked for


def generate(
    session: Session,
    tokenizer: Tokenizer | None,
    prompt: list[int],
    settings: Settings,
    context: int,
    end_markers: Sequence[str] = (),
    steering: Steering | None = None,
    with_logits: bool = False,
) -> Iterator[Token]:
    """`end_markers` are the model's own ways to stop, as text."""
    if settings.max_tokens == 0:
        return
    tokens = list(prompt)
    sample = Sampler(settings, prompt)
    detokenizer = Detokenizer(tokenizer.decode if tokenizer else lambda ids: "", prompt)
    stops = MarkerSearch([*settings.stop, *end_markers])
    most = min(context, len(prompt) + (settings.max_tokens or context) - 1)  # tokens that the model has to read
    for logits in _logits(session, tokens, most, bool(settings.speculate)):
        token = sample(logits, steering.allowed() if steering else None)
        tokens.append(token)
        finish = None
        if token in settings.stop_ids:
            finish = "stop"
        elif len(tokens) - len(prompt) == settings.max_tokens:
            finish = "length"
        elif len(tokens) > context:
            finish = "context"

        piece = "" if finish == "stop" else detokenizer.add(token)
        if steering:
            steering.consume(token, piece)
        text, after_stop = stops.add(piece + detokenizer.rest() if finish else piece)
        ends_turn = finish == "stop" if after_stop is None else stops.found in end_markers
        if after_stop is not None:
            finish = "stop"
        yield Token(token, text + stops.held if finish else text, finish, ends_turn, logits if with_logits else None)
        if finish:
            return


def _logits(session: Session, tokens: list[int], most: int, speculate: bool) -> Iterator[np.ndarray]:
    """The logits after `tokens`, to which the caller appends one each time.

    A draft only decides which logits are computed early. The sampler never sees it, so the output cannot change.
    """
    yield session.prompt_logits(tokens)
    drafter = Drafter(tokens)
    while True:
        draft = drafter.draft(most - len(tokens)) if speculate and session.may_draft() else []
        began = time.perf_counter()
        rows = session.draft_logits(tokens, draft)
        seconds, accepted = time.perf_counter() - began, 0
        yield rows[0]
        while accepted < len(draft) and tokens[-1] == draft[accepted]:
            accepted += 1
            session.accept()
            yield rows[accepted]
        drafter.learn(len(draft), accepted, seconds)
