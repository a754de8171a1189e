"""Picks tool calls out of an answer while it streams. Whatever is not a whole call of a declared tool stays text."""

import secrets
from collections.abc import Sequence
from typing import Any

from ..errors import LagunaError
from .events import ChatEvent, ToolCall
from .streaming import MarkerSearch
from .tool_syntax import Syntax, Tools


def declared(tools: Sequence[dict[str, Any]]) -> Tools:
    """A tool is {"type": "function", "function": {"name": ..., "parameters": ...}}, or just the inner part."""
    found = {}
    for number, tool in enumerate(tools, 1):
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name.split() != [name] or "<" in name or name in found:
            raise LagunaError(f"Tool {number} needs a name of its own, with no space or < in it.")
        found[name] = function.get("parameters")
    return found


class ToolCallParser:
    """A streaming parser that splits an answer into text and tool calls. It holds back what may become a call."""

    def __init__(self, syntax: Syntax, tools: Tools) -> None:
        self._syntax, self._tools = syntax, tools
        self._search = MarkerSearch(syntax.markers)
        self._marker = self._body = ""  # of a call that may be under way
        self._after_call = False

    def add(self, piece: str, over: bool = False) -> list[ChatEvent]:
        events = []
        while True:
            if not self._marker:
                if self._after_call:  # the line break between two calls is not an answer
                    piece = piece.lstrip()
                    self._after_call = not piece
                text, after = self._search.add(piece)
                events += [ChatEvent("text", text)] if text else []
                if after is None:
                    return events
                self._marker, piece = self._search.found, after
            self._body += piece
            if (found := self._syntax.read(self._body, self._tools, over)) is None:
                return events
            calls = [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in found.calls]
            events += [ChatEvent("tool_call", tool_call=call) for call in calls] or [ChatEvent("text", self._marker)]
            piece, self._marker, self._body, self._after_call = self._body[found.length :], "", "", bool(calls)

    def finish(self, by_itself: bool) -> list[ChatEvent]:
        """An open call is recovered only if the model chose to stop. One that was cut off may lack arguments."""
        events = self.add("", over=True) if by_itself else []
        held = self._marker + self._body + self._search.held
        return events + ([ChatEvent("text", held)] if held else [])
