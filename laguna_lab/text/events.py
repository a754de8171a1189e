"""What a chat streams."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ChatEvent:
    kind: Literal["reasoning", "text", "tool_call", "done"]
    text: str = ""
    finish_reason: str | None = None  # of the "done" event, which is always the last
    tool_call: ToolCall | None = None
