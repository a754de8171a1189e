"""What all parts of a spec share: limits, checks, and the way that their fields are stored."""

import dataclasses
import reprlib
from collections.abc import Iterator
from typing import Any, TypeVar

from laguna_lab.errors import LagunaError

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 18
MAX_POSITIONS = 1 << 30

Shapes = Iterator[tuple[str, tuple[int, ...]]]  # tensors, by our names. A matrix is [outputs, inputs]
T = TypeVar("T")


def check_choice(name: str, value: object, choices: tuple) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise LagunaError(f"Unknown {name} {reprlib.repr(value)}; supported: {', '.join(map(str, choices))}.")


def linear(name: str, shape: tuple[int, int], bias: bool) -> Shapes:
    yield name, shape
    if bias:
        yield f"{name}.bias", shape[:1]


def since_version_2(default: T) -> T:
    """A field that version 1 of the container lacks. It is stored only if used, so older specs' hashes hold."""
    return dataclasses.field(default=default, metadata={"version": 2})


def stored_fields(part: Any) -> dict[str, Any]:
    values = ((field, getattr(part, field.name)) for field in dataclasses.fields(part))
    return {field.name: value for field, value in values if not field.metadata or value != field.default}


def stored_repr(part: Any) -> str:
    """A repr of the stored fields. A conversion's journal holds a hash of it, so an unused new field must not show."""
    return f"{type(part).__name__}({', '.join(f'{name}={value!r}' for name, value in stored_fields(part).items())})"
