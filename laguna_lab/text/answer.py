"""From a model's text to events, and to the reason that it ends.

text -> the model's end markers -> reasoning -> calls that end it
                                -> answer    -> stop strings -> calls
"""

from collections.abc import Callable, Sequence

from .calls import declared
from .events import ChatEvent
from .reasoning import CLOSE, NO_PADDING, Padding, Place, ReasoningParser
from .request import Chat
from .streaming import MarkerSearch
from .tool_calls import ToolCallParser
from .tool_syntax import Syntax


class TextParser:
    """A streaming parser of plain text, which ends it before the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.ended = False  # by what the text holds. No more is wanted
        self.stop: str | None = None  # the stop string that ended it
        self._stops = MarkerSearch(stops)

    def add(self, piece: str) -> list[ChatEvent]:
        text, after = self._stops.add(piece)
        if after is not None:
            self.ended, self.stop = True, self._stops.found
        return [ChatEvent("text", text)] if text else []

    def finish(self, by_itself: bool) -> list[ChatEvent]:
        """What was held back. `by_itself` says that the model chose to stop, and was not cut off."""
        return [ChatEvent("text", self._stops.held)] if self._stops.held else []


class AnswerParser(TextParser):
    """A streaming parser of an assistant's turn, into reasoning, text and tool calls. Stops spare the reasoning."""

    def __init__(
        self,
        chat: Chat,
        syntax: Syntax | None,
        place: Place,
        stops: Sequence[str] = (),
        end_markers: Sequence[str] = (),
        allows: Callable[[str], bool] | None = None,
        padding: Padding = NO_PADDING,
    ) -> None:
        """`end_markers` are the model's own ways to stop, as text. `allows` says whether a text may be the answer."""
        super().__init__(stops)
        self.must_close = False  # the model tried to end its turn inside its reasoning
        self._one_call, self._allows, self._stops_at_close = chat.one_call, allows, CLOSE in stops
        padding = padding._replace(start="") if chat.continues else padding  # the reasoning may have begun
        self._ends, self._reasoning = MarkerSearch(end_markers), ReasoningParser(place, padding)
        self._by_itself, self._events = False, list[ChatEvent]()
        self._had_its_call = False
        self._calls = self._drafts = None
        if syntax and (tools := declared(chat.tools or ())):
            self._calls = ToolCallParser(syntax, tools, chat.any_tool, chat.stream_calls)
            self._drafts = ToolCallParser(syntax, tools, chat.any_tool, last_only=True)  # those in the reasoning

    @property
    def thinking(self) -> bool:
        return self._reasoning.thinking

    @property
    def in_call(self) -> bool:
        """Does the reasoning so far end in a call, or in what may become one?"""
        return bool(self._drafts and (self._drafts.is_holding or self._reasoning.held.strip() or self._ends.held))

    def add(self, piece: str) -> list[ChatEvent]:
        rest: str | None = piece
        while rest and not self.ended:
            text, rest = self._ends.add(rest)
            self._route(self._reasoning.add(text))
            if rest is not None and not self.ended and self.may_end():
                self.ended = self._by_itself = True
        return self._take()

    def may_end(self) -> bool:
        """The model wants to end its turn. Inside its reasoning it may, if that ends in calls: they are its answer.

        Otherwise it has not answered, and `must_close` asks for the reasoning to be closed, once.
        """
        if not self.thinking or self.must_close:
            return True
        if drafts := self._drafts:
            held, events, self._drafts = drafts.held, drafts.finish(by_itself=True), None
            if any(event.tool_call for event in events) and (not self._allows or self._allows(held.lstrip())):
                assert self._calls
                self._emit(self._calls.add(held))
                return True
            self._emit([ChatEvent("reasoning", held)] if held else [])
        self.must_close = True
        return False

    def finish(self, by_itself: bool) -> list[ChatEvent]:
        self._route(self._reasoning.add(self._ends.held) + self._reasoning.finish())
        self._close_drafts()
        if self._calls:
            self._emit(self._calls.add(self._stops.held))
            self._emit(self._calls.finish((by_itself or self._by_itself) and not self.stop))
        else:
            self._emit(super().finish(by_itself))
        return self._take()

    def _route(self, events: list[ChatEvent]) -> None:
        for event in events:
            if event.kind == "reasoning":
                pieces = self._drafts.add(event.text) if self._drafts else [event]
                self._emit([ChatEvent("reasoning", piece.text) for piece in pieces])
        if self._reasoning.closed and self._stops_at_close:
            self.ended, self.stop = True, CLOSE
        if self._reasoning.closed or any(event.kind == "text" for event in events):
            self._close_drafts()
        for event in events:
            for text in super().add(event.text) if event.kind == "text" and not self.stop else ():
                self._emit(self._calls.add(text.text) if self._calls else [text])

    def _close_drafts(self) -> None:
        """A call in reasoning that was closed, or cut off, was only a thought."""
        if self._drafts and self._drafts.held:
            self._emit([ChatEvent("reasoning", self._drafts.held)])
        self._drafts = None

    def _emit(self, events: list[ChatEvent]) -> None:
        for event in events:
            if not self._had_its_call:
                self._events.append(event)
                self._had_its_call = self._one_call and event.kind == "tool_call"
        self.ended |= self._had_its_call

    def _take(self) -> list[ChatEvent]:
        self.stop = None if self._had_its_call else self.stop  # one that came after the call ended nothing
        events, self._events = self._events, []
        return events
