"""The call that a report names, so that it can be repeated."""

from collections.abc import Mapping
from typing import Any

from laguna_lab.system.user_code import name_of


def python_call(function: str, *arguments: Any, **keywords: Any) -> str:
    """The call, as a user would write it. A class or a function goes by its name."""
    words = [*map(_written, arguments), *(f"{name}={_written(value)}" for name, value in keywords.items())]
    return f"{function}({', '.join(words)})"


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {_written(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    if callable(value):
        return name_of(value)
    return repr(str(value) if hasattr(value, "__fspath__") else value)
