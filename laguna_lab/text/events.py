"""What a chat streams."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool, with its arguments parsed."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ChatEvent:
    """One item of a chat's stream: a piece of reasoning or of text, a whole tool call, or the end.

    Where calls are streamed, a "call_start" names the tool, and pieces of "arguments" add up to a JSON object. The
    "tool_call" event follows, unless the call is cut off.
    """

    kind: Literal["reasoning", "text", "call_start", "arguments", "tool_call", "done"]
    text: str = ""
    finish_reason: str | None = None  # of the "done" event, which is always the last
    tool_call: ToolCall | None = None
