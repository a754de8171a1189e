"""Writes a container so that, whenever it is stopped, what it leaves does not load as a model.

Every file is flushed to the disk before the manifest appears, by a rename. A folder with no manifest is not a model.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.system.files import (
    atomic_write,
    bypass_page_cache,
    drop_page_cache,
    free_disk_bytes,
    sync_file,
    sync_folder,
)
from .checksums import Advance, FileHasher
from .manifest import DENSE_FILE, MANIFEST, PAGE, Entries, Manifest, block_starts, data_bytes
from .progress import progress_bar

WEIGHTS_VERSION = "2"  # in a weights file's header. Version 3 changed only the manifest, so models keep their identity

Contents = Mapping[str, Iterator[np.ndarray]]  # each weights file's data, piece by piece


class NoRoom(LagunaError):
    """The error for a disk that cannot hold what is about to be written."""


def safetensors_header(entries: Entries, kind: str = "laguna_lab_container") -> bytes:
    """Padded with spaces, so that the data starts on a page. The library can neither do that nor write by pieces."""
    header: dict[str, Any] = {"__metadata__": {kind: WEIGHTS_VERSION}}
    end = 0
    for name, (dtype, shape) in entries.items():
        begin, end = end, end + data_bytes({name: (dtype, shape)})
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)
    return len(text).to_bytes(8, "little") + text


def write_weights(folders: list[Path], manifest: Manifest, contents: Contents) -> None:
    """Write each weights file from its pieces, front to back, and publish."""
    entries = manifest.entries()
    places = place(folders, {name: data_bytes(tensors) for name, tensors in entries.items()})
    with progress_bar("Writing", sum(map(data_bytes, entries.values()))) as advance:
        for name, tensors in entries.items():
            header = safetensors_header(tensors)
            pieces, starts = itertools.chain([header], contents[name]), block_starts(tensors, len(header))
            manifest.files[name] = write_file(places[name] / name, pieces, starts, advance)
    publish_all(folders, manifest)


def place(folders: list[Path], sizes: dict[str, int], download_bytes: int = 0) -> dict[str, Path]:
    """A folder for each file: the first one for the dense weights, then in turns, passing over a full drive."""
    drive = {folder: folder.stat().st_dev for folder in folders}
    free = {drive[folder]: free_disk_bytes(folder) for folder in folders}
    had, places = sum(free.values()), {}
    free[drive[folders[0]]] -= download_bytes
    for turn, (name, size) in enumerate(sizes.items()):
        choices = folders[:1] if name == DENSE_FILE else (folders * 2)[turn % len(folders) :]
        folder = next((folder for folder in choices if free[drive[folder]] >= size), None)
        if folder is None:
            where = f"{', '.join(map(str, folders))} {'has' if len(folders) == 1 else 'have'}"
            more = f" and its download {download_bytes / 1e9:.1f} GB meanwhile" if download_bytes else ""
            raise NoRoom(
                f"The container needs {sum(sizes.values()) / 1e9:.1f} GB{more}, but {where} {had / 1e9:.1f} GB free. "
                "Make room, or choose another drive (LAGUNA_LAB_MODELS moves the models folder)."
            )
        places[name] = folder
        free[drive[folder]] -= size
    return places


def check_room(files: list[tuple[Path, int]]) -> None:
    """For files whose folders are already chosen."""
    for folder in {folder for folder, _ in files}:
        needed = sum(size for other, size in files if other.stat().st_dev == folder.stat().st_dev)
        if needed > (free := free_disk_bytes(folder)):
            raise LagunaError(f"The rest needs {needed / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB free.")


def write_file(
    path: Path, pieces: Iterable[Any], block_starts: Sequence[int] = (), advance: Advance = lambda _: None
) -> dict[str, Any]:
    """Write buffers through to the disk, and out of the page cache. Returns the file's entry for the manifest."""
    digest, flushed = FileHasher(block_starts), 0
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        bypass_page_cache(file)
        hashed = hasher.submit(digest.update, b"")
        for piece in pieces:
            hashed.result()  # so that only two pieces are alive
            hashed = hasher.submit(digest.update, piece)
            advance(file.write(piece))
            if file.tell() - flushed > 32 << 20:
                flushed = file.tell()
                drop_page_cache(file)  # which also sets the disk to work
        hashed.result()
        sync_file(file)
        drop_page_cache(file)
        return digest.entry()


def publish_all(folders: list[Path], manifest: Manifest) -> None:
    """The last step, which makes the first folder a model."""
    manifest = replace(manifest, drives=tuple(str(folder.resolve()) for folder in folders[1:]))
    for folder in reversed(folders):
        sync_folder(folder)  # the other files' names must reach the disk first
        with atomic_write(folder / MANIFEST, sole_writer=True) as file:
            file.write(manifest.to_json().encode())
