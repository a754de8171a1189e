"""Writing a result so that a failure never destroys an existing file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from laguna_lab.errors import LagunaError
from laguna_lab.system.files import atomic_write, check_can_write


def check_writable(path: Path) -> None:
    """Call this before long work, so that a bad path is reported at once."""
    if os.path.isdir(path):
        raise LagunaError(f"{path} is a folder. Give a file's name.")
    try:
        with suppress(FileNotFoundError):
            path.stat()  # raises if the name is too long, or is a loop of links
        check_can_write(_target(path).parent)
    except OSError as error:
        raise LagunaError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An atomic write to a path that the user gave. A link stays, and what it points to is replaced.

    A new file is private, since traces and reports hold the user's prompts.
    """
    try:
        with atomic_write(_target(path), private=True) as file:
            yield file
    except OSError as error:
        raise LagunaError(f"Cannot write {path}: {error.strerror or error}.") from error


def _target(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not target.is_file():
        raise LagunaError(f"{path} is not an ordinary file. Give another name.")
    return target


def save_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
