"""Separates a model's reasoning from its answer, as the text streams."""

from typing import Literal, NamedTuple

from .cursor import Cursor, Parsing

OPEN, CLOSE = "<think>", "</think>"
EFFORT_LEVELS = "none", "minimal", "low", "medium", "high", "xhigh", "max"

Place = Literal["start", "reasoning", "answer"]  # where the prompt ends. At "start", either may follow


class Padding(NamedTuple):
    """The line breaks that a template writes around reasoning and text. A model writes them too; they are dropped."""

    start: str = ""  # after <think>
    end: str = ""  # before </think>
    after: str = ""  # before the answer
    before_calls: str = ""  # between the answer's text and its calls
    before_end: str = ""  # between the answer's text and the end of the turn


NO_PADDING = Padding()


class ReasoningParser:
    """A streaming parser that splits a model's output into reasoning and answer, at <think> and </think>.

    Reasoning is opened by the prompt, or by the first thing that the model says. Once the answer has begun, the tags
    are just text.
    """

    def __init__(self, place: Place, padding: Padding = NO_PADDING) -> None:
        self.thinking, self.closed = place == "reasoning", False
        self._text, self._reasoning, self._answer = Cursor(), list[str](), list[str]()
        self._padding, self._parser = padding, self._parse(place, padding)

    @property
    def held(self) -> str:
        """Text that is held back, as it may be the start of a tag."""
        return self._text.unread

    def add(self, piece: str) -> tuple[str, str]:
        """The reasoning and the answer's text that have become certain. Either may be empty."""
        self._reasoning.clear()
        self._answer.clear()
        self._text.add(piece)
        next(self._parser, None)
        return "".join(self._reasoning), "".join(self._answer)

    def finish(self) -> tuple[str, str]:
        self._text.ended = True
        return ("", "") if self.thinking and self.held == self._padding.end else self.add("")

    def _parse(self, place: Place, padding: Padding) -> Parsing[None]:
        text, space = self._text, ""
        if place == "start":
            space = yield from text.space()
            self.thinking = bool((yield from text.accept(OPEN)))
        if self.thinking:
            space = ""
            yield from text.accept(padding.start)
            yield from text.until([padding.end + CLOSE, CLOSE], self._reasoning.append)
            yield from text.accept(padding.end)
        while place != "answer" and (yield from text.accept(CLOSE)):  # models repeat it
            self.thinking, self.closed = False, True
            space = yield from text.space()
        self._answer.append(space.removeprefix(padding.after))
        yield from text.until([], self._answer.append)
