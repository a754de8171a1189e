"""The grammar of a call in tags, from a tool's schema. Whatever it allows, `tagged_calls` parses as a valid call."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from .arguments import JSON_TYPES, listed, member, properties_of, referred, types_of, write_value
from .grammar import ANY_TEXT, FORMATS, Lark, Schema, SchemaError, quoted, regex
from .tags import Tags

_JSON_PATTERNS = {"integer": "-?[0-9](?s:.*)", "array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}  # by type
_ANNOTATIONS = {"title", "description", "default", "examples"}
_BREAK = r'"\n"?'
_OBJECT_KEYWORDS = "anyOf oneOf allOf not if enum const dependentRequired dependentSchemas patternProperties "
_OBJECT_KEYWORDS += "propertyNames minProperties maxProperties"
_MOST_KEYS = 64  # llguidance gives a rule this many bits
_MOST_STEPS, _MOST_DEPTH = 1000, 32  # in walking one parameter's schema: references can blow up


def call_rule(tags: Tags, lark: Lark, name: str, schema: Schema | None) -> str:
    """The grammar of one call of a tool. With no schema, it has any arguments."""
    between = quoted(tags.pad) if tags.pad else _BREAK
    opening, closing = f"{quoted(tags.name + name + tags.name_end)} {between}", quoted(tags.call_end)
    before_value = f"{between} {quoted(tags.value)}" if tags.value else between
    not_in_key = "".join(sorted({"<", tags.key_end[0]}))

    def argument(key: str, value: str) -> str:
        return f"{quoted(tags.key)} {key} {quoted(tags.key_end)} {before_value} {value} {between}"

    if schema is None or _takes_any_arguments(schema.root):
        free = argument(regex(f"[^{not_in_key}]{{1,200}}"), _any_value(tags, lark))
        return lark.rule(f"{opening} ({free})* {closing}")
    whole = referred(schema.root, schema.root) or schema.root
    for keyword in _OBJECT_KEYWORDS.split():
        if member(whole, keyword) is not None:
            raise SchemaError(f"{keyword} cannot stand at the top of the parameters")
    if member(whole, "additionalProperties") and not properties_of(schema.root):
        raise SchemaError("additionalProperties cannot stand in place of the parameters")
    required = dict[str, Any].fromkeys(map(str, listed(whole, "required")), True)
    properties = {key: each for key, each in (required | dict(properties_of(schema.root))).items() if each is not False}
    if len(properties) > _MOST_KEYS or any(set(key) & set(not_in_key) or key != key.strip() for key in properties):
        raise SchemaError(f"there may be {_MOST_KEYS} parameters, with no {' or '.join(not_in_key)} in their names")

    # The rule has a bit for each parameter, so they can come in any order, and each only once.
    rule = lark.new_name()
    choices = [closing + (f" %if is_ones([0:{len(required)}])" if required else "")]
    for bit, (key, each) in enumerate(properties.items()):
        value = _value_rule(tags, lark, schema, each)
        choices.append(f"{argument(quoted(key), value)} {rule}::set_bit({bit}) %if bit_clear({bit})")
    if properties:
        lark.lines.append(f"{rule}::_ : {' | '.join(choices)}")
    return lark.rule(f"{opening} {f'{rule}::0x0' if properties else closing}")


def _takes_any_arguments(parameters: Mapping[str, Any]) -> bool:
    """Is this an object with no constraints? If `properties` is given, even empty, only those are allowed."""
    limits = {"properties", "required", "$ref", *_OBJECT_KEYWORDS.split()} & {k for k, v in parameters.items() if v}
    more = parameters.get("additionalProperties", bool(parameters) and "properties" not in parameters)
    return not limits and more in (True, {})


def _no_tag(tags: Tags) -> str:
    """A terminal for the raw strings that contain no tag that could end them."""
    return "~" + regex(f"(?s:.*)({'|'.join(tags.after_value)})(?s:.*)")


def _not_other_types(tags: Tags, types: set[str]) -> str:
    """Excludes raw strings that would be parsed as another type that the parameter allows."""
    patterns = _JSON_PATTERNS | {kind: "|".join(tags.words(kind)) for kind in ("null", "boolean")}
    return "".join(" & ~" + regex(rf"\s*({patterns[kind]})\s*") for kind in sorted(types & set(patterns)))


def _any_value(tags: Tags, lark: Lark) -> str:
    return lark.terminal(f"({ANY_TEXT} & {_no_tag(tags)}) {quoted(tags.pad + tags.value_end)}")


def _value_rule(tags: Tags, lark: Lark, parameters: Schema, schema: Any) -> str:
    """A value and its closing tag: a raw string, or JSON of another type, as far as the schema allows each."""
    end, root = quoted(tags.pad + tags.value_end), parameters.root
    if schema is True or (isinstance(schema, Mapping) and schema.keys() <= _ANNOTATIONS):
        return _any_value(tags, lark)
    types, choices = types_of(schema, root) or {"string", *JSON_TYPES.values()}, []
    if "string" in types and (string := _raw_string(schema, root, (), itertools.count())):
        choices.append(lark.terminal(f"({string} & {_no_tag(tags)}{_not_other_types(tags, types)}) {end}"))
    for value in (None, True, False):  # terminals too: llguidance's lexer would take a rule's word for a string's start
        if JSON_TYPES[type(value)] in types and parameters.part(schema, const=value).can_be_met():
            words = filter(None, (word := write_value(value), tags.spellings.get(word)))
            choices += [lark.terminal(f"{quoted(each)} {end}") for each in words]
    others = sorted(types - {"string", "null", "boolean"})
    if others and (part := parameters.part(schema, type=others)).can_be_met():
        choices.append(f"{lark.json(part)} {end}")
    if not choices:
        raise SchemaError("no value fits one of the parameters")
    return lark.rule(" | ".join(choices))


def _raw_string(schema: Any, root: Any, path: tuple[int, ...], steps: Iterator[int]) -> str | None:
    """A terminal for the strings that a schema allows, without quotes or escapes. None if it allows none."""
    if next(steps) > _MOST_STEPS or len(path) > _MOST_DEPTH:
        raise SchemaError("a parameter has too many alternatives and references")
    if schema is False or "string" not in (listed(schema, "type") or ["string"]) or id(schema) in path:
        return None
    if not isinstance(schema, Mapping):
        return ANY_TEXT

    def inner(each: Any) -> str | None:
        return _raw_string(each, root, (*path, id(schema)), steps)

    def any_of(terminals: list[str | None]) -> str | None:
        return f"({' | '.join(filter(None, terminals))})" if any(terminals) else None

    least, most = (schema.get(keyword, "") for keyword in ("minLength", "maxLength"))
    parts: list[str | None] = [regex(f"(?s:.{{{least or 0},{most}}})")]
    parts += [regex(FORMATS[name]) for name in listed(schema, "format")]
    for pattern in listed(schema, "pattern"):  # it may match anywhere, unless it is anchored
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        parts.append(regex(f"{before}(?:{pattern}){after}"))
    for keyword in {"enum", "const"} & set(schema):
        values = listed(schema, "enum") if keyword == "enum" else [schema["const"]]
        parts.append(any_of([quoted(value) for value in values if isinstance(value, str)]))
    parts += [any_of(list(map(inner, listed(schema, keyword)))) for keyword in {"anyOf", "oneOf"} & set(schema)]
    parts += map(inner, listed(schema, "allOf") + ([referred(schema, root)] if "$ref" in schema else []))
    return f"({' & '.join(filter(None, parts))})" if all(parts) else None
