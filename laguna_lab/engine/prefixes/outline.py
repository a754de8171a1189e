"""Finds where a chat's messages lie in its prompt, whatever the template, by rendering it again with marks."""

import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from laguna_lab.errors import LagunaError
from .points import Outline

Messages = list[dict[str, Any]]


def outline_of(
    messages: Messages, render: Callable[[Messages], str], prompt: str, token_ends: Sequence[int]
) -> Outline:
    """`token_ends` says at which character of `prompt` each token ends."""
    mark = secrets.token_hex(8)
    try:
        marked = render([_marked(message, f"{mark}{number}") for number, message in enumerate(messages)])
    except LagunaError:  # the template inspects a text, and refuses it with marks
        return Outline()
    before, *marks = re.split(f"{mark}([0-9]+)([<>])", marked)
    found, at = dict[tuple[int, str], int](), 0  # (the message's number, "<" or ">") -> tokens before that mark
    for number, side, following in zip(marks[::3], marks[1::3], marks[2::3], strict=True):
        if not prompt.startswith(before, at):  # the marks have changed what the template does, from here on
            break
        at, before = at + len(before), following
        found.setdefault((int(number), side), bisect_right(token_ends, at))
    spans = {n: (start, found.get((n, ">"), start)) for (n, side), start in found.items() if side == "<"}
    has_answers = any(message["role"] == "assistant" for message in messages[:-1])
    return Outline(tuple(sorted(spans.values())), _system_length(messages, spans), has_answers)


def _marked(message: dict[str, Any], mark: str) -> dict[str, Any]:
    """The marks stand inside any white space, which a template may trim. An answer, which it may parse, gets none."""
    content = message["content"]
    if message["role"] == "assistant" or not (text := content.strip()):
        return message
    return message | {"content": content.replace(text, f"{mark}<{text}{mark}>", 1)}


def _system_length(messages: Messages, spans: dict[int, tuple[int, int]]) -> int:
    """Up to the text of the first message that is not the system's, since a template may put the tools last.

    If that text was not found, up to the end of the system's own text. It must never take in a word of the user's.
    """
    first = next((number for number, each in enumerate(messages) if each["role"] != "system"), len(messages))
    others = [start for number, (start, _) in spans.items() if number >= first]
    if first in spans:
        return min(others)
    return min([spans[0][1] if first and 0 in spans else 0, *others])
