"""Tool calls in JSON: <tool_call>{"name": "read", "arguments": {"path": "a.py"}}, or a list of such objects."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from .arguments import read_arguments, read_value, write_value
from .calls import OPEN, CallBuilder, NotACall
from .cursor import Cursor, Parsing
from .grammar import Lark, Schema, quoted

_ATOM = re.compile(r'[^\s,:\[\]{}"<]*')  # a number, true, false or null


def read_calls(calls: CallBuilder) -> Parsing[None]:
    """One call, or a list of them."""
    if (yield from calls.expect("[", "{")) == "{":
        return (yield from _read_call(calls))
    while True:
        yield from calls.expect("{")
        yield from _read_call(calls)
        yield from calls.text.space()
        if (yield from calls.turn_is_over()) or (yield from calls.expect(",", "]")) == "]":
            return None


def _read_call(calls: CallBuilder) -> Parsing[None]:
    """Parse a call, from after its opening brace. The arguments are streamed if the name comes first."""
    text, fields, streamed = calls.text, dict[str, Any](), False
    while True:
        key = str((yield from _value(text)))
        yield from calls.expect(":")
        yield from text.space()
        is_named = fields.get("name") or str(fields.get("label")) in calls.tools  # Granite writes either
        if key == "arguments" and is_named and not streamed and (yield from text.peek("{")):
            calls.begin(fields.get("name") or fields["label"])
            yield from _copy_value(text, calls.write)
            streamed = True
        else:
            fields[key] = yield from _value(text)
        yield from text.space()
        if (streamed and (yield from calls.turn_is_over())) or (yield from calls.expect(",", "}")) == "}":
            break
    if not streamed:
        if (arguments := read_arguments(fields.get("arguments", fields.get("parameters")))) is None:
            raise NotACall
        calls.begin(fields.get("name") or fields.get("label"))
        calls.write(write_value(arguments))
    calls.end()


def _value(text: Cursor) -> Parsing[Any]:
    parts: list[str] = []
    yield from text.space()
    yield from _copy_value(text, parts.append)
    return _read("".join(parts))


def _copy_value(text: Cursor, write: Callable[[str], None]) -> Parsing[None]:
    """Pass one JSON value on as it arrives, with its strings and numbers made valid."""
    depth = 0
    while True:
        if mark := (yield from text.accept(*'"{}[],:')):
            write(mark)
            depth += (mark in "{[") - (mark in "}]")
        else:
            write(write_value(_read((yield from text.span(_ATOM)))))
        while mark == '"':
            yield from text.until(['"', "\\"], lambda piece: write(write_value(piece)[1:-1]))
            if not (ending := (yield from text.character())):
                raise NotACall
            write(ending if ending == '"' else ending + (yield from text.character()))
            mark = "" if ending == '"' else mark
        if depth <= 0:
            return
        write(" " * bool((yield from text.space())))


def _read(text: str) -> Any:
    try:
        return read_value(text)
    except ValueError:
        raise NotACall from None


def write_calls(calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    return OPEN + write_value([{"name": name, "arguments": arguments} for name, arguments in calls])


def call_rule(lark: Lark, name: str, schema: Schema | None) -> str:
    """The grammar of one call of a tool. With no schema, its arguments are any object."""
    arguments = lark.json(Schema({"type": "object"}) if schema is None else schema.with_keywords(type="object"))
    opening = quoted(f'{{"name": {write_value(name)}, "arguments": ')
    return lark.rule(f'{opening} {arguments} "}}"')


def group_rule(call: str) -> str:
    """The grammar of a list of calls."""
    return f'"[" {call} (", " {call})* "]"'
