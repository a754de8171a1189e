"""Writes a container so that, whenever it is stopped, what it leaves does not load as a model.

Every file is flushed to the disk before the manifest appears, by a rename. A folder with no manifest is not a model.
"""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..checkpoints.hub import SIDE_FILES
from ..checkpoints.safetensors_file import ITEM_BYTES
from ..errors import LagunaError
from .manifest import DENSE_FILE, MANIFEST, PAGE, UNFINISHED, VERSION, Entries, Manifest, is_container

log = logging.getLogger(__name__)

_LOCK, _NEW_MANIFEST = ".converting.lock", f"{MANIFEST}.new"


class ContainerExists(LagunaError):
    """The destination already holds a finished container."""


def data_bytes(entries: Entries) -> int:
    return sum(math.prod(shape) * ITEM_BYTES[dtype] for dtype, shape in entries.values())


def safetensors_header(entries: Entries) -> bytes:
    """Padded with spaces, so that the data starts on a page. The library can neither do that nor write by pieces."""
    header: dict[str, Any] = {"__metadata__": {"laguna_lab_container": str(VERSION)}}
    end = 0
    for name, (dtype, shape) in entries.items():
        begin, end = end, end + data_bytes({name: (dtype, shape)})
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)
    return len(text).to_bytes(8, "little") + text


def write_file(path: Path, pieces: Iterable[Any]) -> dict[str, Any]:
    """Write buffers through to the disk; returns the file's entry for the manifest."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            digest.update(piece)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def publish(folder: Path, manifest: Manifest) -> None:
    """The last step, which makes the folder a model."""
    write_file(folder / _NEW_MANIFEST, [manifest.to_json().encode()])
    _sync_folder(folder)
    os.replace(folder / _NEW_MANIFEST, folder / MANIFEST)
    _sync_folder(folder)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold a new, empty or half-converted folder. If no manifest is published in it, what we wrote is removed."""
    try:
        _check_free(folder)
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with _locked(folder):
                _check_free(folder)  # again: another process may have finished while we waited
                try:
                    _remove_our_files(folder)
                    write_file(folder / UNFINISHED, [])
                    _sync_folder(folder)
                    yield
                finally:
                    if not (folder / MANIFEST).exists():
                        _remove_our_files(folder)
                    (folder / UNFINISHED).unlink(missing_ok=True)
        finally:
            if created:
                with suppress(OSError):
                    folder.rmdir()  # only if it is empty
    except OSError as error:
        raise LagunaError(f"Cannot write {error.filename or folder}: {error.strerror or error}.") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.warning("Another process is converting into %s; waiting for it.", folder)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # while we hold it, so that a waiter sees it is gone and makes a new one
            (folder / _LOCK).unlink()
        lock.release()


def _check_free(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise LagunaError(f"{folder} is a file. A container is a folder: give a new or an empty one.")
    names = {path.name for path in folder.iterdir()} - {_LOCK, ".DS_Store", "lost+found"}
    if is_container(folder):
        raise ContainerExists(f"{folder} already holds a model. Delete it first, or give another folder.")
    if names and UNFINISHED not in names:
        raise LagunaError(f"{folder} is not empty. Give a new or an empty folder.")


def _remove_our_files(folder: Path) -> None:
    for path in list(folder.iterdir()):
        if path.name in (DENSE_FILE, _NEW_MANIFEST, *SIDE_FILES) or re.fullmatch(
            r"experts-\d+\.safetensors", path.name
        ):
            path.unlink()


def _sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable. Windows, and some network disks, have no way to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
