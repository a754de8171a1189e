"""The errors that a user can cause, and the checks on arguments that raise them."""

import functools
import numbers
import os
import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class LagunaError(Exception):
    """The base of every error that a user can cause. Its message names the cause and, if there is one, the remedy."""


class ContextError(LagunaError):
    """A prompt does not fit the context."""

    def __init__(self, tokens: int | str, context: int) -> None:
        super().__init__(tokens, context)

    def __str__(self) -> str:
        tokens, context = self.args
        return (
            f"The prompt has {tokens} tokens, but the maximum context length is {context} tokens. "
            "Shorten it, or load the model with a larger context."
        )


class DamagedFile(LagunaError):
    """A stored file, or one part of it, does not match its checksum."""

    def __init__(self, path: object, cure: str, part: str = "it") -> None:
        super().__init__(path, cure, part)

    def __str__(self) -> str:
        path, cure, part = self.args
        return f"{path} is damaged: {part} does not match its checksum. {cure}"


class GpuCheckFailed(LagunaError):
    """An export does not give the numba engine's results on this GPU."""


class NonFiniteLogits(LagunaError):
    """A model gave NaN or infinite logits."""


class StageLost(LagunaError):
    """A stage of a cluster has died, and with it a part of every sequence's state."""


def cannot_read(path: object, error: OSError) -> LagunaError:
    return LagunaError(f"Cannot read {error.filename or path}: {error.strerror or error}.")


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn a failure to read `path`, or a file under it, into a LagunaError."""
    try:
        yield
    except OSError as error:
        raise cannot_read(path, error) from error


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failure to write `path`, or a file under it, into a LagunaError."""
    try:
        yield
    except OSError as error:
        raise LagunaError(f"Cannot write {error.filename or path}: {error.strerror or error}.") from error


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except LagunaError as error:
        raise LagunaError(f"{path}: {error}") from error


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` unchanged, or raise if it does not have the type and the constraints of `annotation`."""
    try:
        _validator(annotation).validate_python(value, strict=True)
    except ValueError as error:
        fault = error.errors()[0]  # type: ignore[attr-defined]
        where, rule = "".join(f"[{step!r}]" for step in fault["loc"]), re.sub(r"^\w+ ", "", fault["msg"])
        raise LagunaError(f"{name}{where} {rule}, not {reprlib.repr(fault['input'])}.") from None
    return value


@functools.cache
def _validator(annotation: Any) -> Any:
    from pydantic import TypeAdapter  # takes a tenth of a second, which `import laguna_lab` should not pay

    return TypeAdapter(annotation)


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an int, or raise if it is not a whole number from `low` to `high`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise LagunaError(f"{name} must be a whole number {wanted}, not {reprlib.repr(value)}.")


def real_number(name: str, value: object, low: float, high: float = 1e30) -> float:
    """Return `value` as a float, or raise if it is not a number from `low` to `high`. NaN never is."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value <= high and not value < low:
        return float(value)
    raise LagunaError(f"{name} must be a number from {low:g} to {high:g}, not {reprlib.repr(value)}.")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` in lower case, or raise if that is not among `choices`."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise LagunaError(f"{name} must be one of {', '.join(choices)}, not {reprlib.repr(value)}.")


def user_path(path: str | os.PathLike[str]) -> Path:
    """A user's path with `~` expanded, which a shell does not do in quotes or after `=`.

    `Path.expanduser` would raise for a name such as `~draft.txt`.
    """
    return Path(os.path.expanduser(path))
