"""OpenAI's custom tools, whose input is free text. To a model, each is a function with one string, `input`."""

import re

from laguna_lab.apps.server.request import Json
from laguna_lab.text.arguments import member, read_value, valid_text, write_value

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_HEX, _HIGH = "[0-9a-f]{4}", "d[89ab]"  # a high surrogate waits for the other half of its character
_CHARACTERS = re.compile(rf'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!{_HIGH}){_HEX})|\\u(?i:{_HEX})\\u(?i:{_HEX}))*')


def grammar_of(tool: Json) -> str | None:
    """The grammar of a custom tool's input, in words for the model."""
    form = tool.get("format")
    if member(form, "type") != "grammar":
        return None
    return f"It must match this {member(form, 'syntax')} grammar:\n{member(form, 'definition')}"


def parameters_of(tool: Json) -> Json:
    description = " ".join(filter(None, ["The tool's whole input, as plain text.", grammar_of(tool)]))
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def input_of(arguments: Json) -> str:
    """A model may give its one argument another name. Anything else goes to the tool as JSON, for it to complain."""
    if not arguments:
        return ""
    value = arguments.get("input", next(iter(arguments.values())) if len(arguments) == 1 else arguments)
    return value if isinstance(value, str) else write_value(value)


class InputStream:
    """Decodes the input from the JSON of a call's arguments, as that streams."""

    def __init__(self) -> None:
        self._unread, self._is_open, self._sent = "", False, 0

    def add(self, piece: str) -> str:
        self._unread += piece
        if not self._is_open and (opening := _OPENING.match(self._unread)):
            self._unread, self._is_open = self._unread[opening.end() :], True
        if not self._is_open or not (whole := _CHARACTERS.match(self._unread)):
            return ""
        self._unread, text = self._unread[whole.end() :], valid_text(read_value(f'"{whole[0]}"'))
        self._sent += len(text)
        return text

    def rest(self, whole_input: str) -> str:
        """What could not be streamed, as when the argument had another name."""
        return whole_input[self._sent :]
