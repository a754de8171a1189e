"""The machine and the call that a report names, so that it can be repeated."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from laguna_lab.experts.lookup import policy_name
from laguna_lab.system.cores import cpu_name, fast_cores


def machine() -> str:
    software = f"{platform.system()}, Python {platform.python_version()}, laguna-lab {version('laguna-lab')}"
    return f"{cpu_name()} with {fast_cores()} cores; {software}"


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
        return getattr(value, "__name__", None) or policy_name(value)
    return repr(str(value) if hasattr(value, "__fspath__") else value)
