"""The kernels' machine code on disk, so that only the first run compiles it.

numba's own cache misses a change to a helper in another file. It also numbers a function's versions in an index, and
two processes that add to one index can each take the same number. So here the folder is named after all the kernels'
source, and each version has a file of its own, which is written whole or not at all. It begins with a checksum,
since one wrong bit of machine code can crash, hang or change an answer.
"""

import functools
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
import xxhash
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from laguna_lab.errors import user_path
from laguna_lab.system.files import atomic_write, check_can_write
from .isa import ISA

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 8
CACHE_ROOT = user_path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("laguna-lab", appauthor=False)).absolute()


@functools.cache
def cache_folder() -> Path | None:
    """The folder for this source, compiler and CPU; or None if it cannot be written."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    cpu = cpu_target.target_context.codegen().magic_tuple()
    compiler = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    folder = CACHE_ROOT / "kernels" / f"{ISA}-{_digest(source + repr((cpu, compiler)).encode())}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        check_can_write(folder)
    except OSError as error:
        _cannot_keep(error.strerror, folder)
        return None
    return folder


class CodeCache(NullCache):
    """One kernel's files, behind the methods by which numba loads and saves."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module, self._name = function.__module__, function.__qualname__

    def has(self, arguments: tuple) -> bool:
        return (path := self._path(arguments)) is not None and _read_code(path) is not None

    def _path(self, arguments: tuple) -> Path | None:
        folder, version = cache_folder(), _digest(f"{self._module}{[*map(str, arguments)]}".encode())
        return folder and folder / f"{self._name}-{version}.pickle"

    def load_overload(self, arguments: tuple, context: Any) -> CompileResult | None:
        context.refresh()
        path = self._path(arguments)
        code = _read_code(path) if path else None
        return CompileResult._rebuild(context, *pickle.loads(code)) if code else None

    def save_overload(self, arguments: tuple, result: CompileResult) -> None:
        assert not result.library.has_dynamic_globals, "its code holds an address that only this process knows"
        if path := self._path(arguments):
            try:
                with atomic_write(path) as file:
                    code = serialize.dumps(result._reduce())
                    file.write(_checksum(path, code) + code)
            except OSError as error:
                if not path.exists():  # or another process has saved it, and Windows keeps us from an open file
                    _cannot_keep(error.strerror, path.parent)


def _read_code(path: Path) -> bytes | None:
    """None if the file is absent or damaged. The kernel is then compiled, and saved anew."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, code = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
    if checksum != _checksum(path, code):
        _say_damaged(path)
        return None
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the file's name too, so that one kernel cannot pass for another."""
    return xxhash.xxh3_64_digest(path.name.encode() + code)


@functools.cache  # so that it is logged once
def _say_damaged(path: Path) -> None:
    log.warning("The compiled kernel %s is damaged, and is compiled again.", path)


@functools.cache  # so that it is logged once
def _cannot_keep(why: str, folder: Path) -> None:
    log.warning("Cannot keep compiled kernels in %s (%s), so each run compiles them. Set NUMBA_CACHE_DIR.", folder, why)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
