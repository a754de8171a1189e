"""A tool call's arguments: JSON as models and clients really write it, and the types that a tool's schema gives."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

_SURROGATE = re.compile("[\ud800-\udfff]")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _finite(number: str) -> float | str:
    """1e999 would be written back as Infinity, which is not JSON. So it stays text."""
    return value if math.isfinite(value := float(number)) else number


# Not strict, as models put real line breaks into strings.
_JSON = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite, strict=False)


def read_value(text: str) -> Any:
    """Parse JSON text. Raises ValueError if it is not valid."""
    try:
        return _JSON.decode(text)
    except RecursionError as error:
        raise ValueError("It is nested too deep") from error


def write_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def valid_text(text: str) -> str:
    """Replace each lone surrogate by U+FFFD. JavaScript clients make those when they cut a string inside an emoji."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def read_arguments(arguments: Any) -> dict[str, Any] | None:
    """A call's arguments, from a mapping or from JSON text. None if they are neither."""
    if arguments is None or arguments == "":
        return {}
    with suppress(ValueError, RecursionError):
        arguments = read_value(valid_text(write_value(read_value(arguments)))) if type(arguments) is str else arguments
    return dict(arguments) if isinstance(arguments, Mapping) else None


def recover_arguments(text: str) -> dict[str, Any]:
    """Parse what is left of truncated arguments. A client sends those back with every later message."""
    from pydantic_core import from_json

    with suppress(ValueError):
        if found := from_json(valid_text(text), allow_inf_nan=False, allow_partial="trailing-strings"):
            return found if isinstance(found, dict) else {"arguments": text}
    return {"arguments": text}


def typed(raw: str, types: set[str], spellings: Mapping[str, str]) -> Any:
    """A tagged argument's value. Strings have no quotes there, so only the schema tells the number 5 from "5"."""
    try:
        value = read_value(next((word for word, other in spellings.items() if other == raw.strip()), raw))
    except ValueError:
        return raw
    return value if type(value) is not str and ("string" not in types or JSON_TYPES[type(value)] in types) else raw


def member(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def listed(schema: Any, key: str) -> list[Any]:
    value = member(schema, key)
    return value if isinstance(value, list) else [] if value is None else [value]


def referred(schema: Any, root: Any) -> Any:
    """What the schema's $ref points to, or None."""
    if not isinstance(reference := member(schema, "$ref"), str):
        return None
    for key in reference.split("/")[1:]:
        root = member(root, key)
    return root


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema names. Empty, if it names none."""
    found, parts, seen = set[str](), [schema], set[int]()
    while parts:
        if id(part := parts.pop()) not in seen:
            seen.add(id(part))
            found |= {name for name in listed(part, "type") if isinstance(name, str)}
            found |= {JSON_TYPES.get(type(value), "string") for value in listed(part, "enum") + listed(part, "const")}
            parts += [*listed(part, "anyOf"), *listed(part, "oneOf"), *listed(part, "allOf"), referred(part, root)]
    return found | ({"integer"} if "number" in found else set())


def properties_of(parameters: Any) -> Mapping[str, Any]:
    """Each parameter's schema. Pydantic puts those of a recursive model behind a $ref."""
    properties = member(referred(parameters, parameters) or parameters, "properties")
    return properties if isinstance(properties, Mapping) else {}
