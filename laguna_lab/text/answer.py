"""Parses a model's streamed text into events, and finds where the answer ends. The stages:

text -> the model's end markers -> reasoning -> calls that end it
                                -> answer    -> stop strings -> calls
"""

from collections.abc import Callable, Sequence

from .calls import declared
from .events import ChatEvent
from .reasoning import CLOSE, NO_PADDING, Padding, Place, ReasoningParser
from .request import Chat
from .streaming import MarkerSearch, possible_start
from .tool_calls import ToolCallParser
from .tool_syntax import CallSyntax


class TextParser:
    """A streaming parser of plain text, which ends the text before the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.ended = False  # the text itself has ended the answer, so generation can stop
        self.stop: str | None = None  # the stop string that ended it
        self._stops = MarkerSearch(stops)

    def add(self, piece: str) -> list[ChatEvent]:
        text, after = self._stops.add(piece)
        if after is not None:
            self.ended, self.stop = True, self._stops.found
        return [ChatEvent("text", text)] if text else []

    def finish(self, model_stopped: bool) -> list[ChatEvent]:
        """Flush what was held back. `model_stopped` says that the model chose to stop, and was not cut off."""
        return [ChatEvent("text", self._stops.held)] if self._stops.held else []


class AnswerParser(TextParser):
    """Splits an assistant's turn into reasoning, text and tool calls. Stop strings do not apply to the reasoning."""

    def __init__(
        self,
        chat: Chat,
        syntax: CallSyntax | None,
        place: Place,
        stops: Sequence[str] = (),
        end_markers: Sequence[str] = (),
        allows: Callable[[str], bool] | None = None,
        padding: Padding = NO_PADDING,
    ) -> None:
        """`end_markers` are the model's stop tokens, as text. `allows` says whether the grammar accepts a text."""
        super().__init__(stops)
        self.must_close = False  # the model tried to end its turn inside its reasoning
        self.max_thinking = chat.max_thinking
        self._one_call, self._allows, self._stops_at_close = chat.one_call, allows, CLOSE in stops
        padding = padding._replace(start="") if chat.continues else padding  # the reasoning may have begun
        self._ends, self._reasoning = MarkerSearch(end_markers), ReasoningParser(place, padding)
        self._wrote_end_marker, self._events = False, list[ChatEvent]()
        self._got_the_one_call = False
        self._before_end, self._held_breaks = padding.before_end, ""
        self._calls = self._reasoning_calls = None
        if syntax and (tools := declared(chat.tools or ())):
            syntax = syntax._replace(gap=padding.before_calls or syntax.gap)
            self._calls = ToolCallParser(syntax, tools, chat.any_tool, chat.stream_calls)
            self._reasoning_calls = ToolCallParser(syntax, tools, chat.any_tool, last_only=True)

    @property
    def thinking(self) -> bool:
        return self._reasoning.thinking

    @property
    def in_call(self) -> bool:
        """Does the reasoning so far end in a tool call, or in the start of one?"""
        calls = self._reasoning_calls
        return bool(calls and (calls.is_holding or self._reasoning.held.strip() or self._ends.held))

    def add(self, piece: str) -> list[ChatEvent]:
        rest: str | None = piece
        while rest and not self.ended:
            text, rest = self._ends.add(rest)
            self._route(*self._reasoning.add(text))
            if rest is not None and not self.ended and self.may_end():
                self.ended = self._wrote_end_marker = True
        return self._take()

    def may_end(self) -> bool:
        """May the model end its turn now? Inside the reasoning, only after tool calls, which then become the answer.

        Otherwise the model has not answered yet, and `must_close` asks for the reasoning to be closed, once.
        """
        if not self.thinking or self.must_close:
            return True
        if calls := self._reasoning_calls:
            held, events, self._reasoning_calls = calls.held, calls.finish(model_stopped=True), None
            if any(event.tool_call for event in events) and (not self._allows or self._allows(held.lstrip())):
                assert self._calls
                self._emit(self._calls.add(held))
                return True
            self._emit_reasoning(held)
        self.must_close = True
        return False

    def finish(self, model_stopped: bool) -> list[ChatEvent]:
        self._route(*self._reasoning.add(self._ends.held))
        self._route(*self._reasoning.finish())
        self._drop_reasoning_calls()
        ended_turn = (model_stopped or self._wrote_end_marker) and not self.stop
        if self._calls:
            self._emit(self._calls.add(self._stops.held))
            self._emit(self._calls.finish(ended_turn))
        else:
            self._emit(super().finish(model_stopped))
        if self._held_breaks and not ended_turn:
            self._events.append(ChatEvent("text", self._held_breaks))
        return self._take()

    def _route(self, reasoning: str, answer: str) -> None:
        if self._reasoning_calls:  # holds back what may be a call
            reasoning = "".join(event.text for event in self._reasoning_calls.add(reasoning))
        self._emit_reasoning(reasoning)
        if self._reasoning.closed and self._stops_at_close:
            self.ended, self.stop = True, CLOSE
        if self._reasoning.closed or answer:
            self._drop_reasoning_calls()
        if answer and not self.stop:
            for event in super().add(answer):
                self._emit(self._calls.add(event.text) if self._calls else [event])

    def _drop_reasoning_calls(self) -> None:
        """The reasoning was closed or cut off, so a call inside it is only reasoning text."""
        if self._reasoning_calls:
            self._emit_reasoning(self._reasoning_calls.held)
        self._reasoning_calls = None

    def _emit_reasoning(self, text: str) -> None:
        self._emit([ChatEvent("reasoning", text)] if text else [])

    def _emit(self, events: list[ChatEvent]) -> None:
        for event in events:
            if not self._got_the_one_call:
                self._events += self._without_last_breaks(event)
                self._got_the_one_call = self._one_call and event.kind == "tool_call"
        self.ended |= self._got_the_one_call

    def _without_last_breaks(self, event: ChatEvent) -> list[ChatEvent]:
        """Hold back the line breaks that end the text so far. If the turn ends there, they were padding."""
        if event.kind != "text":
            held, self._held_breaks = self._held_breaks, ""
            return [ChatEvent("text", held), event] if held else [event]
        text = self._held_breaks + event.text
        certain = possible_start(text, [self._before_end])
        self._held_breaks = text[certain:]
        return [ChatEvent("text", text[:certain])] if certain else []

    def _take(self) -> list[ChatEvent]:
        self.stop = None if self._got_the_one_call else self.stop  # a stop string after the call does not count
        events, self._events = self._events, []
        return events
