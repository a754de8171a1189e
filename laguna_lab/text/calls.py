"""What every syntax of tool calls shares: the declared tools, and a builder that its parser fills in."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from laguna_lab.errors import LagunaError
from .arguments import read_arguments
from .cursor import Cursor, Parsing
from .events import ChatEvent, ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Tools = Mapping[str, Any]  # name -> the JSON schema of its parameters

_NAME = re.compile(r"[\w.:-]{1,128}")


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


class NotACall(Exception):
    """The text after a call's marker is not a call after all, or is cut off."""


class CallBuilder:
    """The text of an answer, and the calls that a syntax's parser has found in it so far."""

    def __init__(self, tools: Tools, any_tool: bool, streamed: bool) -> None:
        """With `any_tool`, a tool that was not declared can be called too."""
        self.text, self.tools, self.any_tool, self._streamed = Cursor(), tools, any_tool, streamed
        self.model_stopped = False  # the text ended because the model chose to stop. It was not cut off
        self.events: list[ChatEvent] = []
        self._call, self._arguments = ToolCall("", "", {}), list[str]()

    def begin(self, name: Any) -> None:
        if not isinstance(name, str) or not (name in self.tools or (self.any_tool and _NAME.fullmatch(name))):
            raise NotACall
        self._call, self._arguments = ToolCall(f"call_{secrets.token_hex(12)}", name, {}), []
        if self._streamed:
            self.events.append(ChatEvent("call_start", tool_call=self._call))

    def write(self, text: str) -> None:
        """Add to the JSON text of the arguments."""
        self._arguments.append(text)
        if self._streamed and text:
            self.events.append(ChatEvent("arguments", text))

    def end(self) -> None:
        if (arguments := read_arguments("".join(self._arguments))) is None:
            raise NotACall
        self.events.append(ChatEvent("tool_call", tool_call=replace(self._call, arguments=arguments)))

    def expect(self, *words: str) -> Parsing[str]:
        """Move past any white space, and then past one of these words."""
        yield from self.text.space()
        if not (word := (yield from self.text.accept(*words))):
            raise NotACall
        return word

    def turn_is_over(self) -> Parsing[bool]:
        """Has the model stopped here? Then a call that lacks only its closing tag is complete."""
        return (yield from self.text.at_end()) and self.model_stopped
