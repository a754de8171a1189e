"""Writing a result so that a failure never costs the file that was there."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import LagunaError


def check_writable(path: Path) -> None:
    """Before long work, whose result would otherwise have nowhere to go."""
    if os.path.isdir(path):
        raise LagunaError(f"{path} is a folder. Give a file's name.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise LagunaError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not target.is_file():
        raise LagunaError(f"{path} is not an ordinary file. Give another name.")
    draft = target.parent / f".laguna-lab-{secrets.token_hex(6)}"
    try:
        with draft.open("xb") as file:
            yield file
        os.replace(draft, target)
    except OSError as error:
        raise LagunaError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
