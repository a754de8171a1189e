"""Writes a container so that, whenever it is stopped, what it leaves does not load as a model.

Every file is flushed to the disk before the manifest appears, by a rename. A folder with no manifest is not a model.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ..checkpoints.hub import SIDE_FILES
from ..errors import LagunaError
from ..probes import Report
from .manifest import DENSE_FILE, MANIFEST, PAGE, UNFINISHED, VERSION, Entries, Manifest, data_bytes, is_container

log = logging.getLogger(__name__)

_LOCK, _NEW_MANIFEST = ".converting.lock", f"{MANIFEST}.new"

Contents = Mapping[str, Iterator[np.ndarray]]  # each weights file's data, piece by piece


class ContainerExists(LagunaError):
    """The destination already holds a finished container."""


def safetensors_header(entries: Entries, kind: str = "laguna_lab_container") -> bytes:
    """Padded with spaces, so that the data starts on a page. The library can neither do that nor write by pieces."""
    header: dict[str, Any] = {"__metadata__": {kind: str(VERSION)}}
    end = 0
    for name, (dtype, shape) in entries.items():
        begin, end = end, end + data_bytes({name: (dtype, shape)})
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)
    return len(text).to_bytes(8, "little") + text


def write_weights(
    folders: list[Path], manifest: Manifest, contents: Contents, verb: str, report: Report | None = None
) -> None:
    """Write each weights file from its pieces, and publish. The experts go to the folders in turn."""
    entries = manifest.entries()
    places = _place(folders, {name: data_bytes(tensors) for name, tensors in entries.items()})
    with progress_bar(verb, sum(map(data_bytes, entries.values())), report) as advance:

        def with_header(name: str) -> Iterator[Any]:
            yield safetensors_header(entries[name])
            for piece in contents[name]:
                yield piece
                advance(piece.nbytes)

        for name in entries:
            manifest.files[name] = write_file(places[name] / name, with_header(name))
    manifest = replace(manifest, drives=tuple(str(folder.resolve()) for folder in folders[1:]))
    for folder in reversed(folders):  # the container's own comes last
        publish(folder, manifest)


def _place(folders: list[Path], sizes: dict[str, int]) -> dict[str, Path]:
    """A folder for each file: the first one for the dense weights, then in turns, passing over a full drive."""
    drive = {folder: folder.stat().st_dev for folder in folders}
    free = {drive[folder]: shutil.disk_usage(folder).free for folder in folders}
    had, places = sum(free.values()), {}
    for turn, (name, size) in enumerate(sizes.items()):
        choices = folders[:1] if name == DENSE_FILE else (folders * 2)[turn % len(folders) :]
        folder = next((folder for folder in choices if free[drive[folder]] >= size), None)
        if folder is None:
            where = f"{', '.join(map(str, folders))} {'has' if len(folders) == 1 else 'have'}"
            raise LagunaError(
                f"The container needs {sum(sizes.values()) / 1e9:.1f} GB, but {where} {had / 1e9:.1f} GB free."
            )
        places[name] = folder
        free[drive[folder]] -= size
    return places


@contextmanager
def progress_bar(verb: str, total_bytes: int, report: Report | None = None) -> Iterator[Callable[[int], None]]:
    columns = verb, BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("", total=total_bytes)

        def advance(nbytes: int) -> None:
            progress.advance(task, nbytes)
            if report:
                report(verb, int(progress.tasks[0].completed), total_bytes)

        yield advance


def write_file(path: Path, pieces: Iterable[Any]) -> dict[str, Any]:
    """Write buffers through to the disk, and out of the page cache. Returns the file's entry for the manifest."""
    digest, flushed = hashlib.sha256(), 0
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        hashed = hasher.submit(digest.update, b"")
        for piece in pieces:
            hashed.result()  # so that only two pieces are alive
            hashed = hasher.submit(digest.update, piece)
            file.write(piece)
            if file.tell() - flushed > 32 << 20:
                flushed = file.tell()
                _leave_page_cache(file)  # which also sets the disk to work
        hashed.result()
        file.flush()
        os.fsync(file.fileno())
        _leave_page_cache(file)
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def _leave_page_cache(file: BinaryIO) -> None:
    with suppress(AttributeError, OSError):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def publish(folder: Path, manifest: Manifest) -> None:
    """The last step, which makes the folder a model."""
    write_file(folder / _NEW_MANIFEST, [manifest.to_json().encode()])
    sync_folder(folder)
    os.replace(folder / _NEW_MANIFEST, folder / MANIFEST)
    sync_folder(folder)


@contextmanager
def claim_all(folders: list[Path]) -> Iterator[None]:
    if len({os.path.realpath(folder) for folder in folders}) < len(folders):
        raise LagunaError("A folder is given twice. Each drive needs one of its own.")
    with ExitStack() as claims:
        for folder in folders:
            claims.enter_context(claim(folder))
        yield


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold a new, empty or half-converted folder. If no manifest is published in it, what we wrote is removed."""
    try:
        _check_free(folder)
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with locked(folder):
                _check_free(folder)  # again: another process may have finished while we waited
                try:
                    _remove_our_files(folder)
                    write_file(folder / UNFINISHED, [])
                    sync_folder(folder)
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
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.warning("Another process is writing into %s; waiting for it.", folder)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # while we hold it, so that a waiter sees it is gone and makes a new one
            (folder / _LOCK).unlink()
        lock.release()


def remove_unfinished(folder: Path) -> None:
    """Clear away what a killed conversion left, unless another one has taken the folder over."""
    if (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists():
        with suppress(OSError):  # a Timeout is one
            with FileLock(folder / _LOCK, timeout=0):
                _remove_our_files(folder)
                (folder / UNFINISHED).unlink()
                (folder / _LOCK).unlink()
            folder.rmdir()


def occupants(folder: Path) -> set[str]:
    """The names that keep a folder from counting as empty."""
    return {path.name for path in folder.iterdir()} - {_LOCK, ".DS_Store", "lost+found"}


def _check_free(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise LagunaError(f"{folder} is a file. A container is a folder: give a new or an empty one.")
    names = occupants(folder)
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


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable. Windows, and some network disks, have no way to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
