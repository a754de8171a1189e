"""The loop itself: sample a token, turn it into text, decide whether to stop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ..text.streaming import Detokenizer, MarkerSearch
from ..text.tokenizer import Tokenizer
from .sampling import Sampler
from .session import Session
from .settings import Settings


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while text is held back, and more than this token's own once it is let out
    finish_reason: str | None = None  # on the last token: "stop", "length" (max_tokens) or "context" (it is full)
    ends_turn: bool = field(default=False, repr=False, compare=False)  # the model stopped; it was not cut off


def generate(
    session: Session,
    tokenizer: Tokenizer | None,
    prompt: list[int],
    settings: Settings,
    context: int,
    end_markers: Sequence[str] = (),
    forced: Callable[[str], int | None] = lambda said: None,
) -> Iterator[Token]:
    """`end_markers` are the model's own ways to stop, as text. `forced` hears each token, and may dictate the next."""
    if settings.max_tokens == 0:
        return
    tokens = list(prompt)
    sample = Sampler(settings, prompt)
    detokenizer = Detokenizer(tokenizer.decode if tokenizer else lambda ids: "", prompt)
    stops = MarkerSearch([*settings.stop, *end_markers])
    logits, piece = session.prompt_logits(tokens), ""
    while True:
        token = sample(logits, forced(piece))
        tokens.append(token)
        finish = None
        if token in settings.stop_ids:
            finish = "stop"
        elif len(tokens) - len(prompt) == settings.max_tokens:
            finish = "length"
        elif len(tokens) > context:
            finish = "context"

        piece = "" if finish == "stop" else detokenizer.add(token)
        text, after_stop = stops.add(piece + detokenizer.rest() if finish else piece)
        ends_turn = finish == "stop" if after_stop is None else stops.found in end_markers
        if after_stop is not None:
            finish = "stop"
        yield Token(token, text + stops.held if finish else text, finish, ends_turn)
        if finish:
            return
        logits = session.next_logits(tokens)
