"""How models write a tool call. A syntax reads what follows its marker, of which only a part may have arrived."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

OPEN, CLOSE, KEY = "<tool_call>", "</tool_call>", "<arg_key>"

Tools = Mapping[str, Any]  # name -> the JSON schema of its parameters
Calls = list[tuple[str, dict[str, Any]]]


class Found(NamedTuple):
    """The result of reading the text after a tool call's marker."""

    calls: Calls  # none, if the marker was only mentioned
    length: int = 0  # of the text that they took up


class Syntax(NamedTuple):
    """One model family's way of writing tool calls: the markers that open one, its parser, and how one begins."""

    markers: tuple[str, ...]
    read: Callable[[str, Tools, bool], Found | None]  # the text, the tools, and whether the turn is over; None waits
    opening: Callable[[str], str]  # how a call of this tool begins


_NAME = re.compile(r"\s*([^\s<]*)\s*")
_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>")
# A value is raw, so it may hold any tag. It ends only where what follows goes on with the call, or ends it.
_VALUE_END = re.compile(r"</arg_value>\s*(?=<arg_key>|</?tool_call>|\Z)")


def _read_laguna(text: str, tools: Tools, over: bool) -> Found | None:
    """name<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>, with or without line breaks between the parts."""
    match = _NAME.match(text)
    assert match
    name, at, arguments = match[1], match.end(), {}
    if name not in tools:
        may_grow = match.end(1) == len(text) and any(tool.startswith(name) for tool in tools)
        return None if may_grow and not over else Found([])
    while (key := _ARGUMENT.match(text, at)) and (end := _VALUE_END.search(text, key.end())):
        arguments[key[1].strip()] = _typed(text[key.end() : end.start()], tools[name], key[1].strip())
        at = end.end()
    rest = text[at:]
    if rest.startswith(CLOSE):
        return Found([(name, arguments)], at + len(CLOSE))
    if (over and not rest) or (arguments and rest.startswith(OPEN)):  # not closed, but there is no doubt
        return Found([(name, arguments)], at)
    goes_on = rest.startswith(KEY) or any(tag.startswith(rest) for tag in (KEY, CLOSE, OPEN))
    return None if goes_on and not over else Found([])


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)  # models put real line breaks into strings
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def _typed(raw: str, parameters: Any, key: str) -> Any:
    """Strings are written raw and all else as JSON, so only the schema tells the number 5 from the text "5"."""
    try:
        value = _JSON.decode(raw)
    except (ValueError, RecursionError):
        return raw
    allowed = _types(_member(_member(parameters, "properties"), key), parameters, set())
    allowed |= {"integer"} if "number" in allowed else set()
    if isinstance(value, str):
        return raw
    return value if "string" not in allowed or _JSON_TYPES[type(value)] in allowed else raw


def _member(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _types(schema: Any, root: Any, followed: set[str]) -> set[str]:
    def listed(key: str) -> list[Any]:
        value = _member(schema, key)
        return value if isinstance(value, list) else [] if value is None else [value]

    found = {name for name in listed("type") if isinstance(name, str)}
    found |= {_JSON_TYPES.get(type(value), "string") for value in listed("enum") + listed("const")}
    parts = listed("anyOf") + listed("oneOf") + listed("allOf")
    if isinstance(reference := _member(schema, "$ref"), str) and reference not in followed:
        followed.add(reference)
        target = root
        for key in reference.split("/")[1:]:
            target = _member(target, key)
        parts.append(target)
    return found.union(*(_types(part, root, followed) for part in parts))


def _read_granite(text: str, tools: Tools, over: bool) -> Found | None:
    """[{"name": ..., "arguments": {...}}, ...], which usually has no closing tag."""
    start = len(text) - len(text.lstrip())
    try:
        value, end = _JSON.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None if text[start : start + 1] in ("", "[", "{") and not over else Found([])
    rest = text[end:].lstrip()
    if rest.startswith(CLOSE):
        end = len(text) - len(rest) + len(CLOSE)
    elif CLOSE.startswith(rest) and not over:
        return None
    calls = []
    for call in value if isinstance(value, list) else [value]:
        name = _member(call, "name") or _member(call, "label")  # it writes either
        arguments = read_arguments(_member(call, "arguments"))
        if not isinstance(name, str) or name not in tools or arguments is None:
            return Found([])
        calls.append((name, arguments))
    return Found(calls, end if calls else 0)


def read_arguments(arguments: Any) -> dict[str, Any] | None:
    """A call's arguments, from a mapping or from JSON text. None if they are neither."""
    if arguments is None or arguments == "":
        return {}
    try:
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return dict(arguments) if isinstance(arguments, Mapping) else None


def write_granite(calls: Calls) -> str:
    return OPEN + json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls], ensure_ascii=False)


LAGUNA = Syntax((OPEN,), _read_laguna, lambda name: OPEN + name)
# Granite's template names the first marker, and the model writes the second.
GRANITE = Syntax(("<|tool_call|>", OPEN), _read_granite, lambda name: write_granite([(name, {})]).removesuffix(" {}}]"))


def syntax_of(template: str) -> Syntax | None:
    """Models share markers, so it is the template that tells."""
    return LAGUNA if KEY in template else GRANITE if GRANITE.markers[0] in template else None
