"""Picks tool calls out of text while it streams. Whatever is not a whole call stays text."""

from .calls import CLOSE, CallBuilder, NotACall, Tools
from .cursor import Parsing
from .events import ChatEvent
from .tool_syntax import CallSyntax


class ToolCallParser:
    """A streaming parser that splits text into text and tool calls. It holds back what may become a call.

    With `streamed`, a call's pieces are emitted as they come, so a call that is cut off cannot become text again.
    With `last_only`, calls count only if the model's turn ends with them.
    """

    def __init__(
        self, syntax: CallSyntax, tools: Tools, any_tool: bool = False, streamed: bool = False, last_only: bool = False
    ) -> None:
        self._syntax, self._streamed, self._last_only = syntax, streamed, last_only
        self._calls = CallBuilder(tools, any_tool, streamed)
        self._text, self._events = self._calls.text, list[ChatEvent]()
        self._emitted = False  # a call has been emitted since the last marker
        self._parser = self._parse()

    @property
    def is_holding(self) -> bool:
        """Is a call, or the start of a marker, being held back? White space alone does not count."""
        return bool(self._text.record or self._text.unread.strip())

    @property
    def held(self) -> str:
        return "".join(self._text.record or ()) + self._text.unread

    def add(self, piece: str) -> list[ChatEvent]:
        self._text.add(piece)
        next(self._parser, None)
        if self._streamed:
            self._emit_calls()
        events, self._events = self._events, []
        return events

    def finish(self, model_stopped: bool) -> list[ChatEvent]:
        """An unclosed call counts only if the model chose to stop, since a truncated call may lack arguments."""
        self._text.ended, self._calls.model_stopped = True, model_stopped
        return self.add("")

    def _parse(self) -> Parsing[None]:
        text, calls = self._text, self._calls
        starts = [gap + marker for marker in self._syntax.markers for gap in (self._syntax.gap, "")]
        while (yield from text.until(starts, self._emit_text)):
            text.record, self._emitted = [], False
            try:
                yield from self._read_group()
                while self._last_only and not (yield from calls.turn_is_over()):
                    yield from self._read_group()
            except NotACall:
                if not self._streamed:
                    calls.events.clear()
                if not calls.events and not self._emitted:
                    self._emit_text("".join(text.record))
            self._emit_calls()
            text.record = None

    def _read_group(self) -> Parsing[None]:
        yield from self._calls.expect(*self._syntax.markers)
        yield from self._syntax.read(self._calls)
        if not self._last_only:
            self._emit_calls()
        yield from self._text.space()  # the line break between two calls is not an answer
        while (yield from self._text.accept(CLOSE)):
            yield from self._text.space()

    def _emit_calls(self) -> None:
        self._emitted |= bool(self._calls.events)
        self._events += self._calls.events
        self._calls.events.clear()

    def _emit_text(self, text: str) -> None:
        self._events.append(ChatEvent("text", text))
