"""Tells a model's reasoning from its answer, while both are streaming."""

from .events import ChatEvent
from .streaming import MarkerSearch

OPEN, CLOSE = "<think>", "</think>"


class ReasoningParser:
    """A streaming parser that splits a model's output into reasoning and answer, at <think> and </think>.

    Reasoning is opened by the prompt, or by the first thing that the model says. Later, the tags are just text.
    """

    def __init__(self, prompt: str) -> None:
        self._state = "reasoning" if prompt.rstrip().endswith(OPEN) else "start"
        self._start = ""  # what was said while it could still become <think>
        self._close = MarkerSearch([CLOSE])

    @property
    def thinking(self) -> bool:
        return self._state == "reasoning"

    def add(self, piece: str) -> list[ChatEvent]:
        events = []
        if self._state == "start":
            piece, self._start = self._start + piece, ""
            if piece.lstrip().startswith(OPEN):
                self._state, piece = "reasoning", piece.lstrip().removeprefix(OPEN)
            elif OPEN.startswith(piece.lstrip()):
                self._start = piece
            else:
                self._state = "text"
        if self._state == "reasoning":
            reasoning, after = self._close.add(piece)
            events.append(ChatEvent("reasoning", reasoning))
            if after is not None:
                self._state, piece = "text", after
        if self._state == "text":
            events.append(ChatEvent("text", piece))
        return [event for event in events if event.text]

    def finish(self) -> list[ChatEvent]:
        held = ChatEvent("reasoning", self._close.held), ChatEvent("text", self._start)
        return [event for event in held if event.text]
