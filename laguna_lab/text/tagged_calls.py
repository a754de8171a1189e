"""Parses a tool call whose arguments are in tags (tags.py). Any white space may come between the tags."""

import re
from collections.abc import Callable, Collection

from . import json_calls
from .arguments import properties_of, typed, types_of, write_value
from .calls import CLOSE, OPEN, CallBuilder, NotACall
from .cursor import Parsing
from .tags import Tags

_DIGITS = "-0123456789"
_STARTS = {"integer": _DIGITS, "number": _DIGITS, "array": "[", "object": "{"}  # of JSON, by type


def read_call(tags: Tags, calls: CallBuilder) -> Parsing[None]:
    text = calls.text
    yield from text.space()
    if (yield from text.peek("{", "[")):  # a model may fall back on the JSON syntax of other models
        return (yield from json_calls.read_calls(calls))
    name = yield from _read_name(tags, calls)
    calls.begin(name)
    parameters, separator = calls.tools.get(name), "{"
    missing = dict(properties_of(parameters))
    while (yield from text.accept(tags.key)):
        key = yield from _read_key(tags, calls)
        calls.write(f"{separator}{write_value(key)}: ")
        separator, _ = ", ", missing.pop(key, None)
        types = types_of(properties_of(parameters).get(key), parameters)
        if (yield from _read_value(tags, calls, types, missing)) in (tags.call_end, CLOSE):
            break
    else:  # an unclosed call is still complete if the next call begins here
        closed = yield from text.accept(tags.call_end, CLOSE)
        if not (closed or (yield from text.peek(OPEN)) or (yield from calls.turn_is_over())):
            raise NotACall
    calls.write("{}" if separator == "{" else "}")
    return calls.end()


def _read_name(tags: Tags, calls: CallBuilder) -> Parsing[str]:
    """The tool's name. It counts only if an argument or the call's end comes next."""
    text = calls.text
    if tags.name:
        yield from calls.expect(tags.name)
    if not calls.any_tool and not (yield from text.peek(*calls.tools)):
        raise NotACall
    name = yield from text.span(re.compile(rf"[^\s<{tags.name_end}]*"))
    if tags.name_end:
        yield from calls.expect(tags.name_end)
    yield from text.space()
    goes_on = yield from text.peek(tags.key, tags.call_end, CLOSE)
    if not goes_on and not (name in calls.tools and (yield from calls.turn_is_over())):
        raise NotACall
    return name


def _read_key(tags: Tags, calls: CallBuilder) -> Parsing[str]:
    """Parse a key, up to where its value begins."""
    key = yield from calls.text.span(re.compile(f"[^<{tags.key_end[0]}]*"))
    if tags.value:  # which also ends a key that the model did not close
        yield from calls.text.accept(tags.key_end)
    yield from calls.expect(tags.value or tags.key_end)
    yield from calls.text.accept(tags.pad)
    return key.strip()


def _read_value(tags: Tags, calls: CallBuilder, types: set[str], missing: Collection[str]) -> Parsing[str]:
    """A value that must be a string is streamed. Any other is read to its end, since only then is its type known."""
    by_type = {**_STARTS, "null": tags.words("null"), "boolean": tags.words("boolean")}
    starts = [start for kind in by_type if kind in types or "string" not in types for start in by_type[kind]]
    if starts and (yield from calls.text.peek(*starts, *" \t\r\n")):
        parts: list[str] = []
        ending = yield from _raw_value(tags, calls, missing, parts.append)
        calls.write(write_value(typed("".join(parts), types, tags.spellings)))
    else:
        calls.write('"')
        ending = yield from _raw_value(tags, calls, missing, lambda piece: calls.write(write_value(piece)[1:-1]))
        calls.write('"')
    return ending


def _raw_value(tags: Tags, calls: CallBuilder, missing: Collection[str], write: Callable[[str], None]) -> Parsing[str]:
    """Write a value, and return the tag that ended it. A value may contain tags, so the text after a tag decides.

    If the model left out the closing tag, the value ends at a parameter that is still `missing`, or with the call.
    """
    text, endings = calls.text, {pad + tag: tag for tag in tags.after_value for pad in (tags.pad, "")}
    while ending := (yield from text.until(list(endings), write)):
        tag = endings[ending]
        passed = yield from text.accept(ending.removesuffix(tag))
        if tag == tags.key and (yield from text.peek(*(tag + key + tags.key_end for key in missing))):
            return tag
        passed += (yield from text.accept(tag)) + (yield from text.space())
        if tag == tags.value_end:
            if (yield from text.peek(tags.key, tags.call_end, CLOSE, OPEN)) or (yield from text.at_end()):
                return tag
        elif tag != tags.key:
            if tag != CLOSE:
                passed += (yield from text.accept(CLOSE)) + (yield from text.space())
            openings = (OPEN + tags.pad + tags.name + name + tags.name_end for name in calls.tools)
            others = (opening + after for opening in openings for after in (tags.key, tags.call_end, "\n"))
            if (yield from text.peek(*others)) or (yield from calls.turn_is_over()):
                return tag
        write(passed)
    raise NotACall
