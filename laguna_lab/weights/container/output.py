"""The weights files of a conversion. They are written in any order, and flushed by a background thread."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.errors import DamagedFile
from laguna_lab.system.direct_io import DiskFile
from laguna_lab.system.files import hard_link, preallocate, sync_file, sync_folder
from laguna_lab.weights.checkpoints.safetensors_file import read_header
from laguna_lab.weights.checkpoints.tensors import as_array, read_rows
from .checksums import Advance, WeightsFile, block_checksums, hash_file
from .journal import Journal
from .manifest import CURE, DENSE_FILE, Entries, block_starts, data_bytes, experts_file
from .writer import safetensors_header, write_file

SAVE_BYTES = 256 << 20  # the most work that a kill or a power cut loses is about twice this


class Output:
    """Writes a conversion's weights files. The journal is saved only after the bytes that it counts are on the disk."""

    def __init__(self, folders: list[Path], entries: dict[str, Entries], journal: Journal) -> None:
        self._folders, self._entries, self.journal = folders, entries, journal
        self._headers = {name: safetensors_header(tensors) for name, tensors in entries.items()}
        self.sizes = {name: len(self._headers[name]) + data_bytes(tensors) for name, tensors in entries.items()}
        self._touched: set[str] = set()
        self._finished: list[str] = []
        self._unsaved = 0
        self._flusher = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def path(self, name: str) -> Path:
        return self._folders[self.journal.places[name]] / name

    def exists(self, name: str) -> bool:
        return self.path(name).is_file() and self.path(name).stat().st_size == self.sizes[name]

    def create(self, name: str) -> None:
        """Make a file of its full size, with all zeros after the header."""
        self.path(name).unlink(missing_ok=True)  # it may be a hard link to another container's file
        with self.path(name).open("xb") as file:
            file.write(self._headers[name])
            preallocate(file, self.sizes[name])

    def share(self, name: str, original: Path, entry: dict[str, Any], advance: Advance) -> None:
        """Take over another container's file by a hard link, or else as a copy. It is never written to afterwards."""
        if name in self.journal.files and self.exists(name):
            advance(self.sizes[name])
            return
        self.path(name).unlink(missing_ok=True)
        if hard_link(original, self.path(name)):
            advance(self.sizes[name])
        else:
            with closing(DiskFile(original)) as file:
                copied = write_file(self.path(name), map(bytes, file.pieces()), advance=advance)
            if copied["sha256"] != entry["sha256"]:
                raise DamagedFile(original, CURE)
        self.journal.files[name] = entry
        self.save(now=True)

    def write(self, name: str, offset: int, data: np.ndarray, is_last: bool) -> None:
        with self.path(name).open("r+b") as file:
            file.seek(len(self._headers[name]) + offset)
            file.write(data.data)
        self._touched.add(name)
        self._finished += [name] * is_last
        self._unsaved += data.nbytes

    def read_dense(self, prefix: str) -> dict[str, np.ndarray]:
        """Read back the dense tensors whose names start with `prefix`."""
        tensors = {name: each for name, each in read_header(self.path(DENSE_FILE)).items() if name.startswith(prefix)}
        return {name: as_array(tensor, read_rows(tensor)) for name, tensor in tensors.items()}

    def read_expert(self, key: tuple[int, int], slot: np.ndarray) -> None:
        """Read back one expert's record. `key` is (layer, expert)."""
        with self.path(name := experts_file(key[0])).open("rb") as file:
            file.seek(len(self._headers[name]) + key[1] * len(slot))
            file.readinto(slot.data)

    def save(self, now: bool = False) -> None:
        """Flush the files and then save the journal, once enough is unsaved. With `now`, do so at once, and wait."""
        if now or self._unsaved >= SAVE_BYTES:
            if self._saving:
                self._saving.result()
            self._saving = self._flusher.submit(self._save, copy.deepcopy(self.journal), self._touched, self._finished)
            self._touched, self._finished, self._unsaved = set(), [], 0
            if now:
                self._saving.result()

    def manifest_files(self) -> dict[str, Any]:
        """The manifest's `files`, once all are complete. A journal from before version 3 lacks xxh3, which is added."""
        files = {name: self.journal.files[name] for name in self._entries}
        blocks = {name: WeightsFile([self.path(name)], entry, self._starts(name)) for name, entry in files.items()}
        checksums = block_checksums(blocks, CURE)
        return {name: entry | {"xxh3": "".join(checksums[name])} for name, entry in files.items()}

    def close(self) -> None:
        self._flusher.shutdown()

    def _save(self, journal: Journal, touched: set[str], finished: list[str]) -> None:
        for name in touched:
            with self.path(name).open("r+b") as file:
                sync_file(file)
        for folder in self._folders:
            sync_folder(folder)
        for name in finished:  # most of the file is still in the page cache
            self.journal.files[name] = hash_file(self.path(name), self._starts(name), direct=False)
        journal.files = self.journal.files
        journal.save(self._folders)

    def _starts(self, name: str) -> list[int]:
        return block_starts(self._entries[name], len(self._headers[name]))
