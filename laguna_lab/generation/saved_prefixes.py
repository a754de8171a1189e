"""Prefixes on the disk, so that a restart does not repeat a long prefill. docs/reuse.md gives the format."""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..backend import common_length
from ..errors import whole_number
from ..model.kv_cache import State

log = logging.getLogger(__name__)

FORMAT, VERSION = "laguna-lab prefix", 1
MAX_HEADER_BYTES = 1 << 20


class Saved(NamedTuple):
    path: Path
    tokens: np.ndarray
    room: int
    oldest: list[int]  # by layer
    earliest: int  # the least length that it can be cut back to

    @property
    def length(self) -> int:
        return len(self.tokens)


class SavedPrefixes:
    def __init__(self, folder: Path, most_bytes: int, context: int, owner: dict[str, Any]) -> None:
        """`owner` is all that the keys and values depend on. `most_bytes` is for all models' files together."""
        self.folder, self._most_bytes, self._context, self._owner = folder, most_bytes, context, owner
        self._key = hashlib.sha256(json.dumps(owner, sort_keys=True).encode()).hexdigest()[:16]
        self._known: dict[Path, Saved | None] = {}
        self.paused = 0  # hooks that are in place, which may change what is computed

    def find(self, tokens: Sequence[int], beyond: int) -> Saved | None:
        """The file that holds the most of `tokens`, if that is more than `beyond`."""
        paths = [] if self.paused else self.folder.glob(f"{self._key}-*.prefix")
        self._known = {path: self._known[path] if path in self._known else self._describe(path) for path in paths}
        best = None
        for saved in filter(None, self._known.values()):
            shared = common_length(saved.tokens.tolist(), tokens)
            if shared > beyond and shared >= saved.earliest:
                best, beyond = saved, shared
        return best

    def read(self, saved: Saved, state: State) -> bool:
        """Fill a new state, or return False."""
        try:
            state.resize(saved.room)
            with saved.path.open("rb") as file:
                digest = hashlib.sha256(_read_header(file) + file.read(4 * saved.length))
                for array in state.arrays():
                    file.readinto(array.data)
                    digest.update(array.data)
            if not saved.path.stem.endswith(digest.hexdigest()) or len(saved.oldest) != len(state.layers):
                raise ValueError("it does not match its checksum")
            with suppress(OSError):
                os.utime(saved.path)
        except (OSError, ValueError) as error:
            self._reject(saved.path, error)
            return False
        for cache, oldest in zip(state.layers, saved.oldest, strict=True):
            cache.oldest = oldest
        state.length = saved.length
        return True

    def write(self, tokens: list[int], state: State, replaced: list[Path]) -> Path | None:
        """A failure costs only the saving, never the answer."""
        if self.paused:
            return None
        fields = {"format": FORMAT, "version": VERSION, "owner": self._owner, "length": len(tokens), "room": state.room}
        fields |= {"oldest": [cache.oldest for cache in state.layers], "earliest": state.earliest}
        header = json.dumps(fields).encode()
        pieces: list[Any] = [len(header).to_bytes(8, "little") + header, np.array(tokens, "<i4"), *state.arrays()]
        size, digest, partial = sum(memoryview(piece).nbytes for piece in pieces), hashlib.sha256(), None
        if size > self._most_bytes:
            log.warning("A prefix of %.2f GB is not saved, as prefix_cache is smaller.", size / 1e9)
            return None
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._clear(size, replaced)
            with tempfile.NamedTemporaryFile(suffix=".new", dir=self.folder, delete=False) as file:  # mode 600
                partial = Path(file.name)
                for piece in pieces:
                    file.write(piece)
                    digest.update(piece)
            return partial.replace(self.folder / f"{self._key}-{digest.hexdigest()}.prefix")
        except OSError as error:
            log.warning("Cannot save a prefix in %s: %s.", self.folder, error.strerror)
            return None
        finally:
            if partial:
                partial.unlink(missing_ok=True)

    def _clear(self, needed: int, replaced: list[Path]) -> None:
        """Remove what is replaced, what a killed process left, and then the least recently used."""
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                if path in replaced or (path.suffix == ".new" and time.time() - status.st_mtime > 3600):
                    path.unlink()
                elif path.suffix == ".prefix":
                    files.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (needed := needed + size) > self._most_bytes:
                path.unlink(missing_ok=True)

    def _describe(self, path: Path) -> Saved | None:
        try:
            with path.open("rb") as file:
                fields = json.loads(_read_header(file)[8:])
                if (fields["format"], fields["version"], fields["owner"]) != (FORMAT, VERSION, self._owner):
                    return None
                length = whole_number("length", fields["length"], 1, whole_number("room", fields["room"], 1))
                if length > self._context:
                    return None
                tokens = np.frombuffer(file.read(4 * length), "<i4", length)
            oldest = [whole_number("oldest", each, 0, length) for each in fields["oldest"]]
            earliest = whole_number("earliest", fields["earliest"], 0, length)
            return Saved(path, tokens, fields["room"], oldest, earliest) if fields["room"] <= self._context else None
        except Exception as error:
            self._reject(path, error)
            return None

    def _reject(self, path: Path, why: Exception) -> None:
        log.warning("The saved prefix %s is damaged (%s), and is removed.", path, why)
        self._known[path] = None
        with suppress(OSError):
            path.unlink()


def _read_header(file: BinaryIO) -> bytes:
    size = file.read(8)
    return size + file.read(min(int.from_bytes(size, "little"), MAX_HEADER_BYTES))
