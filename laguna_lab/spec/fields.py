"""The field types that all specs share, with their limits, and the check of a spec against its annotations."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar, get_args, get_origin

from annotated_types import Interval

from laguna_lab.errors import checked

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 18
MAX_POSITIONS = 1 << 30

Heads = Annotated[int, Interval(ge=1, le=1024)]
HeadDim = Annotated[int, Interval(ge=1, le=4096)]
Width = Annotated[int, Interval(ge=1, le=MAX_WIDTH)]
Positions = Annotated[int, Interval(ge=1, le=MAX_POSITIONS)]
Scale = Annotated[float, Interval(ge=0, le=1e30)]
Factor = Annotated[float, Interval(ge=1e-9, le=1e9)]
SoftCap = Annotated[float, Interval(ge=0, le=1e9)]  # x becomes cap * tanh(x / cap). 0 is no cap
Shapes = Iterator[tuple[str, tuple[int, ...]]]  # tensors, by our names. A matrix is [outputs, inputs]
T = TypeVar("T")


def check_fields(spec: Any) -> None:
    """Check each `Annotated` field. The annotation ends with the name for error messages, usually config.json's key."""
    for field in dataclasses.fields(spec):
        if get_origin(field.type) is Annotated:
            checked(get_args(field.type)[-1], getattr(spec, field.name), field.type)


def linear(name: str, shape: tuple[int, int], bias: bool) -> Shapes:
    yield name, shape
    if bias:
        yield f"{name}.bias", shape[:1]


def since_version_2(default: T) -> T:
    """A field that version 1 of the container lacks. See `stable_repr`."""
    return dataclasses.field(default=default, metadata={"version": 2})


def stable_repr(spec: Any) -> str:
    """Leaves out newer fields that have their default, since a stored conversion journal holds a hash of the repr."""
    shown = [each for each in dataclasses.fields(spec) if not each.metadata or getattr(spec, each.name) != each.default]
    return f"{type(spec).__name__}({', '.join(f'{each.name}={getattr(spec, each.name)!r}' for each in shown)})"
