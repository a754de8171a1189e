"""The ways in which models write a tool call, and which of them a template uses."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import json_calls, tagged_calls, tagged_grammar
from .calls import CLOSE, OPEN, CallBuilder
from .cursor import Parsing
from .grammar import Lark, Schema, quoted
from .tags import ARG, PARAMETER, Tags

_SHOWS_JSON = re.compile(OPEN + r'(\\+n|\s)*\{\\*"name')  # in a template's source, where a string may have escapes


class CallSyntax(NamedTuple):
    """One way of writing tool calls: its parser, and the grammar that enforces it."""

    markers: tuple[str, ...]  # that open a call, or a group of them
    read: Callable[[CallBuilder], Parsing[None]]  # parses what follows a marker
    call_rule: Callable[[Lark, str, Schema | None], str]
    group_rule: Callable[[str], str]  # from the grammar of a call to that of what follows a marker
    tags: tuple[str, ...] = (CLOSE,)  # the rest of its markup, which a tokenizer may have as added tokens
    gap: str = ""  # what is usual between an answer's text and its calls. It is no part of the text


def _tagged(tags: Tags, group_rule: Callable[[str], str], gap: str = "") -> CallSyntax:
    read, call_rule = partial(tagged_calls.read_call, tags), partial(tagged_grammar.call_rule, tags)
    markup = tuple(filter(None, (tags.name, tags.key_end, tags.value, *tags.after_value)))
    return CallSyntax((OPEN,), read, call_rule, group_rule, markup, gap)


def _on_its_own_lines(call: str) -> str:
    return rf'"\n" {call} "\n" {quoted(CLOSE)}'


LAGUNA = _tagged(ARG, lambda call: call)
FUNCTION_TAGS = _tagged(PARAMETER, _on_its_own_lines, gap="\n\n")
JSON_OBJECT = CallSyntax((OPEN,), json_calls.read_calls, json_calls.call_rule, _on_its_own_lines, gap="\n")
# Granite's template names the first marker, and the model writes the second.
GRANITE = CallSyntax(("<|tool_call|>", OPEN), json_calls.read_calls, json_calls.call_rule, json_calls.group_rule)


def syntax_of(template: str) -> CallSyntax | None:
    """Detect the syntax from a template's source. The markers alone do not tell, since models share them."""
    if ARG.key in template:
        return LAGUNA
    if GRANITE.markers[0] in template:
        return GRANITE
    if OPEN in template and PARAMETER.name in template and PARAMETER.key in template:
        return FUNCTION_TAGS
    return JSON_OBJECT if _SHOWS_JSON.search(template) else None
