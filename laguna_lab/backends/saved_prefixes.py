"""Prefixes on the disk, so that a restart does not repeat a long prefill. docs/reuse.md gives the format."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.experts.route_bias import RouteBias
from laguna_lab.model.state import SequenceState
from laguna_lab.system.files import TEMP_SUFFIX, atomic_write

log = logging.getLogger(__name__)

FORMAT, VERSION = "laguna-lab prefix", 1
MAX_HEADER_BYTES = 1 << 20


def common_length(a: list[int], b: Sequence[int]) -> int:
    """The length of the prefix that two lists of tokens share."""
    if a == b[: len(a)]:  # the usual case, at C speed
        return len(a)
    differ = np.flatnonzero(np.not_equal(a[: len(b)], b[: len(a)]))
    return int(differ[0]) if len(differ) else min(len(a), len(b))


class Saved(NamedTuple):
    """The header of one saved prefix."""

    path: Path
    tokens: np.ndarray
    kv_capacity: int
    oldest: list[int]  # by layer: the first position that it still holds
    earliest: int  # the shortest length that it can be cut back to

    @property
    def length(self) -> int:
        return len(self.tokens)


class SavedPrefixes:
    """One model's files in the folder of prefixes, which it shares with other models and processes."""

    def __init__(self, folder: Path, most_bytes: int, context: int, owner: dict[str, Any]) -> None:
        """`owner` describes all that the keys and values depend on. `most_bytes` limits all models' files together."""
        self.folder, self._most_bytes, self._context, self._unbiased_owner = folder, most_bytes, context, owner
        self.set_route_bias(RouteBias())
        self._headers: dict[Path, Saved | None] = {}
        self.paused = False  # while a hook is in place, which may change what is computed
        self._spared: Path | None = None
        self._forgotten: set[Path] = set()

    def set_route_bias(self, route_bias: RouteBias) -> None:
        """The bias is part of the owner, so a saved state is only reused under the same bias."""
        biases = {"route_bias": route_bias.decode, "follow_up_bias": route_bias.follow_up}
        self._owner = self._unbiased_owner | {name: bias for name, bias in biases.items() if bias}
        self._key = hashlib.sha256(json.dumps(self._owner, sort_keys=True).encode()).hexdigest()[:16]

    def find(self, tokens: Sequence[int], beyond: int) -> Saved | None:
        """The file that matches the most of `tokens`, if it matches more than `beyond`."""
        paths = [] if self.paused else sorted(self._paths() - self._forgotten)
        self._headers = {path: self._headers.get(path) or self._describe(path) for path in paths}
        best = None
        for saved in filter(None, self._headers.values()):
            shared = common_length(saved.tokens.tolist(), tokens)
            if shared > beyond and shared >= saved.earliest:
                best, beyond = saved, shared
        return best

    def forget(self) -> None:
        """Ignore the files that exist now. They stay on disk for later runs."""
        self._forgotten = self._paths()

    @contextmanager
    def sparing(self, path: Path | None) -> Iterator[None]:
        """Inside the block, no write evicts this file."""
        self._spared = path
        try:
            yield
        finally:
            self._spared = None

    def read(self, saved: Saved, state: SequenceState) -> bool:
        """Load a file into a new state. Returns False if the file is damaged or cannot be read."""
        state.resize(saved.kv_capacity)
        try:
            with saved.path.open("rb") as file:
                digest = hashlib.sha256(_read_header(file) + file.read(4 * saved.length))
                for array in state.arrays():
                    file.readinto(array.data)
                    digest.update(array.data)
        except OSError as error:
            self._skip(saved.path, error)
            return False
        if not saved.path.stem.endswith(digest.hexdigest()) or len(saved.oldest) != len(state.oldest()):
            self._remove(saved.path, "it does not match its checksum")
            return False
        with suppress(OSError):
            os.utime(saved.path)
        state.resume(saved.length, saved.oldest)
        return True

    def write(self, tokens: list[int], state: SequenceState, replaced: list[Path]) -> Path | None:
        """Save a state, and delete the `replaced` files. A failure is only logged, and returns None."""
        if self.paused:
            return None
        fields = {"format": FORMAT, "version": VERSION, "owner": self._owner, "length": len(tokens)}
        fields |= {"room": state.kv_capacity, "oldest": state.oldest(), "earliest": state.earliest}
        header = json.dumps(fields).encode()
        pieces: list[Any] = [len(header).to_bytes(8, "little") + header, np.array(tokens, "<i4"), *state.arrays()]
        size, digest = sum(memoryview(piece).nbytes for piece in pieces), hashlib.sha256()
        if size > self._most_bytes:
            log.warning("A prefix of %.2f GB is not saved, as prefix_cache is smaller.", size / 1e9)
            return None
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not self._make_space(size, replaced):
                return None
            for piece in pieces:
                digest.update(piece)
            path = self.folder / f"{self._key}-{digest.hexdigest()}.prefix"
            with atomic_write(path, private=True, durable=False) as file:  # no fsync: the checksum detects a torn file
                file.writelines(pieces)
        except OSError as error:
            log.warning("Cannot save a prefix in %s: %s.", self.folder, error.strerror)
            return None
        self._forgotten.discard(path)
        return path

    def _paths(self) -> set[Path]:
        return set(self.folder.glob(f"{self._key}-*.prefix"))

    def _make_space(self, needed: int, replaced: list[Path]) -> bool:
        """Free `needed` bytes if possible. Replaced and abandoned files are deleted first, then the oldest."""
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                if path == self._spared:
                    needed += status.st_size
                elif path in replaced or (path.suffix == TEMP_SUFFIX and time.time() - status.st_mtime > 3600):
                    path.unlink()
                elif path.suffix == ".prefix":
                    files.append((status.st_mtime_ns, status.st_size, path))
        if needed > self._most_bytes:
            return False
        for _, size, path in sorted(files, reverse=True):
            if (needed := needed + size) > self._most_bytes:
                path.unlink(missing_ok=True)
        return True

    def _describe(self, path: Path) -> Saved | None:
        """Parse a file's header. None if the file is of no use to this model."""
        try:
            with path.open("rb") as file:
                fields = json.loads(_read_header(file)[8:])
                if (fields["format"], fields["version"], fields["owner"]) != (FORMAT, VERSION, self._owner):
                    return None
                if (kv_capacity := whole_number("room", fields["room"], 1)) > self._context:
                    return None
                length = whole_number("length", fields["length"], 1, kv_capacity)
                tokens = np.frombuffer(file.read(4 * length), "<i4", length)
            oldest = [whole_number("oldest", each, 0, length) for each in fields["oldest"]]
            return Saved(path, tokens, kv_capacity, oldest, whole_number("earliest", fields["earliest"], 0, length))
        except OSError as error:
            self._skip(path, error)
        except (LagunaError, ValueError, KeyError, TypeError, RecursionError) as error:
            self._remove(path, error)
        return None

    def _skip(self, path: Path, error: OSError) -> None:
        """A failed read does not mean that the file is damaged, so the file stays for the next try."""
        if not isinstance(error, FileNotFoundError):  # another process evicted it
            log.warning("Cannot read the saved prefix %s (%s), so its tokens are prefilled.", path, error.strerror)

    def _remove(self, path: Path, why: object) -> None:
        log.warning("The saved prefix %s is damaged (%s), and is removed.", path, why)
        self._headers[path] = None
        with suppress(OSError):
            path.unlink()


def _read_header(file: BinaryIO) -> bytes:
    size = file.read(8)
    return size + file.read(min(int.from_bytes(size, "little"), MAX_HEADER_BYTES))
