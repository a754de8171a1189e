"""What the commands print."""

import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from laguna_lab.api import Model
from laguna_lab.errors import LagunaError
from laguna_lab.system.process import use_utf8_streams

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, stream: TextIO | None = None) -> None:
    """Print and flush. On a terminal, control characters are escaped, so that a model's text cannot drive it."""
    if (stream or sys.stdout).isatty():
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    print(text, end="", file=stream, flush=True)


def note(text: str) -> None:
    show(text + "\n", sys.stderr)


def note_error(message: object) -> None:
    text, fence, block = str(message).partition("\n```")  # a block for a bug report keeps its lines
    note("Error: " + " ".join(text.splitlines()) + fence + block)


def note_finish(reason: str | None, model: Model) -> None:
    if reason == "length":
        note("[Stopped at the limit of new tokens; --max-tokens sets it.]")
    elif reason == "context":
        note(f"[Stopped: the context of {model.context} tokens is full.]")


def duration_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def report(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        value = ", ".join(value) or "none" if name == "hooks" else value
        show(f"{name:22}{round(value, 4) if isinstance(value, float) else value}\n")


def show_table(table: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        show("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) + "\n")


class OutputError(Exception):
    """Standard output cannot be written. Not a LagunaError, because a chat would go on after one."""


class GuardedStream:
    """Wraps a standard stream, since typer and rich would hide a failed write, or show it as a traceback.

    If `fatal`, a failure is an OutputError. Otherwise it is ignored, as for a log on a full disk.
    """

    def __init__(self, stream: TextIO, fatal: bool) -> None:
        self._stream, self._fatal = stream, fatal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._guarded(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._guarded(self._stream.flush)

    def _guarded(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if self._fatal:
                raise OutputError(f"Cannot write to standard output: {error.strerror or error}.") from error


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn a user's mistake, a full disk or a closed pipe into one line and a non-zero exit, with no traceback."""
    use_utf8_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a character that the code page lacks must not end an answer
    with _guarding("stderr"):
        try:
            with _guarding("stdout"):
                yield
        except (OutputError, LagunaError) as error:
            note_error(error)
            sys.exit(1)


@contextmanager
def _guarding(name: str) -> Iterator[None]:
    stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115  (a program may be started without the stream)
    setattr(sys, name, guarded := GuardedStream(stream, fatal=name == "stdout"))
    try:
        yield
    finally:
        setattr(sys, name, stream)
        try:
            guarded.flush()
        finally:
            _close_if_stuck(stream)


def _close_if_stuck(stream: TextIO) -> None:
    """Close a stream that cannot be flushed, or Python would try again as it exits, and change the exit code."""
    try:
        stream.flush()
    except OSError:
        with suppress(OSError):
            stream.close()
