"""Users' own Python, such as a cache policy or a hook: loading it from `file.py:name`, and naming it in reports."""

import functools
import reprlib
import sys
import traceback
import types
from pathlib import Path

from laguna_lab.errors import LagunaError, user_path
from .text_files import read_text


def is_in_a_file(reference: str) -> bool:
    """Does it have the form `file.py:name`?"""
    return reference.rpartition(":")[0].lower().endswith(".py")


def load_from_file(reference: str) -> object:
    """Run the file of `file.py:name`, and return its object of that name."""
    file, _, name = reference.rpartition(":")
    path = user_path(file)
    source, module = read_text(path), types.ModuleType(f"laguna_lab_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", "?")
        raise LagunaError(f"{path}, line {line}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise LagunaError(f"{path} defines no {name}.")
    return getattr(module, name)


def name_of(function: object) -> str:
    """A function's or a class's name, with any bound arguments. A lambda is known by where it was written."""
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        bound = [*map(reprlib.repr, function.args), *(f"{k}={reprlib.repr(v)}" for k, v in function.keywords.items())]
        return f"{name_of(function.func)}({', '.join(bound)})"
    if isinstance(function, types.FunctionType) and function.__name__ == "<lambda>":
        return f"lambda at {Path(function.__code__.co_filename).name}:{function.__code__.co_firstlineno}"
    return getattr(function, "__name__", type(function).__name__)


def failure(error: Exception) -> str:
    """What a user's function raised, and on which of its lines. Call this where that function was called."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    own = [f" at {each.filename}, line {each.lineno}" for each in frames if each.filename == frames[0].filename]
    return f"failed{own[-1] if own else ''}: {type(error).__name__}: {error}"
