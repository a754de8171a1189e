"""The loop itself: sample a token, turn it into text, decide whether to stop."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..text.reasoning import ChatEvent, ReasoningParser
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


def generate(
    session: Session, tokenizer: Tokenizer | None, prompt: list[int], settings: Settings, context: int
) -> Iterator[Token]:
    if settings.max_tokens == 0:
        return
    tokens = list(prompt)
    sample = Sampler(settings, prompt)
    detokenizer = Detokenizer(tokenizer.decode if tokenizer else lambda ids: "", prompt)
    stops = MarkerSearch(settings.stop)
    logits = session.prompt_logits(tokens)
    while True:
        token = sample(logits)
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
        if after_stop is not None:
            finish = "stop"
        yield Token(token, text + stops.held if finish else text, finish)
        if finish:
            return
        logits = session.next_logits(tokens)


def chat_events(tokens: Iterator[Token], prompt: str) -> Iterator[ChatEvent]:
    parser = ReasoningParser(prompt)
    finish: str | None = "length"
    for token in tokens:
        yield from parser.add(token.text)
        finish = token.finish_reason
    yield from parser.finish()
    yield ChatEvent("done", finish_reason=finish)
