"""Placeholders for the images and files in a history.

An agent sends its history with every request, so refusing one image there would end the conversation.
"""

from typing import Any

from laguna_lab.apps.server.request import Json
from laguna_lab.text.arguments import listed, member
from laguna_lab.text.messages import media_in

PLACEHOLDER = "[An image or a file was left out here: this model reads only text.]"


class MediaFilter:
    """Replaces the media in one request's messages, in any protocol's form, and counts them."""

    def __init__(self) -> None:
        self.omitted = 0

    def history(self, messages: list[Json], roles: list[Any], continues: bool = False) -> list[Json]:
        """Media stay, and so are refused, in instructions and in the user's message that is to be answered.

        A user's message straight after a tool's counts as the tool's: that is where agents put a tool's images.
        """
        roles = roles[:-1] if continues else roles
        turns = [at for at, role in enumerate(roles) if role not in ("system", "developer")]
        latest = [roles[at] for at in turns[-2:]]
        replaced = set(turns[:-1] if latest[-1:] == ["user"] and latest[0] != "tool" else turns)
        return [self._message(message) if at in replaced else message for at, message in enumerate(messages)]

    def _message(self, message: Json) -> Json:
        """A message or a tool's result. Ollama's clients put images beside its content, and the others inside."""
        key = "output" if str(message.get("type")).endswith("_output") else "content"
        beside = [name for name, value in message.items() if name != "type" and media_in({name: value})]
        if not isinstance(content := message.get(key), list | dict) and not beside:
            return message
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else listed(message, key)
        parts = [*map(self._part, parts), *(self._placeholder() for _ in beside)]
        return {name: value for name, value in message.items() if name not in beside} | {key: parts}

    def _part(self, part: Any) -> Any:
        kind = member(part, "type")
        if kind == "tool_result":
            return self._message(part)
        if media_in(part) or (kind == "document" and member(part.get("source"), "type") != "text"):
            return self._placeholder(part.get("text"))
        return part

    def _placeholder(self, text: Any = None) -> Json:
        self.omitted += 1
        return {"type": "text", "text": f"{text or ''}{PLACEHOLDER}"}
