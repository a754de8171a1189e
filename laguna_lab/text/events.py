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
    """One item of a chat's stream: a piece of reasoning or of text, a whole tool call, or the end."""

    kind: Literal["reasoning", "text", "tool_call", "done"]
    text: str = ""
    finish_reason: str | None = None  # of the "done" event, which is always the last
    tool_call: ToolCall | None = None
