"""The folders of prefixes on the disk, so that a restart does not repeat a long prefill."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.experts.route_bias import RouteBias
from laguna_lab.model.state import Snapshot
from laguna_lab.system.files import TEMP_SUFFIX, atomic_write, free_disk_bytes
from . import prefix_file
from .prefix_file import FileState, Header

log = logging.getLogger(__name__)

CONVERSATIONS, SYSTEM_PROMPTS = ".prefixes", ".system-prompts"  # in the models folder
LEFT_FREE = 1_000_000_000  # bytes of the disk that system prompts never take, since a server saves them unasked


class DiskSpace(NamedTuple):
    """The most bytes in each folder, for all models together. 0 is none."""

    conversations: int
    system_prompts: int


class Match(NamedTuple):
    """Some rows or a snapshot, in a file or in memory, as far as they fit a prompt."""

    source: Any  # a file's path, or a Piece in memory
    is_snapshot: bool
    first: int  # the position of its first row; for a snapshot, the least length that it can be cut back to
    shared: int  # how many tokens, from position 0, it shares with the prompt
    length: int  # how many tokens it ends at


def common_length(a: Sequence[int] | np.ndarray, b: Sequence[int] | np.ndarray) -> int:
    """The length of the prefix that two runs of tokens share."""
    differ = np.not_equal(a[: len(b)], b[: len(a)])
    return int(differ.argmax()) if differ.any() else len(differ)


class SavedPrefixes:
    """One model's files in the two folders, which it shares with other models and processes."""

    def __init__(self, parent: Path, space: DiskSpace, context: int, owner: dict[str, Any]) -> None:
        """`owner` describes all that the keys and values depend on."""
        self.space, self._parent, self._context, self._unbiased_owner = space, parent, context, owner
        self.set_route_bias(RouteBias())
        self._headers: dict[Path, Header | None] = {}
        self.paused = False  # while a hook is in place, which may change what is computed
        self._forgotten: set[Path] = set()

    def set_route_bias(self, route_bias: RouteBias) -> None:
        """The bias is part of the owner, so a saved state is only reused under the same bias."""
        biases = {"route_bias": route_bias.decode, "follow_up_bias": route_bias.follow_up}
        self._owner = self._unbiased_owner | {name: bias for name, bias in biases.items() if bias}
        self._key = hashlib.sha256(json.dumps(self._owner, sort_keys=True).encode()).hexdigest()[:16]

    def find(self, tokens: np.ndarray) -> list[Match]:
        """The files that can supply some of these tokens."""
        paths = [] if self.paused else sorted(self._paths() - self._forgotten)
        self._headers = {path: self._headers.get(path) or self._describe(path) for path in paths}
        matches = []
        for path, header in self._headers.items():
            if header and (shared := common_length(header.tokens, tokens)):
                for is_snapshot, first in (False, header.start), (True, header.earliest):
                    if first is not None and first <= shared:
                        matches.append(Match(path, is_snapshot, first, shared, len(header.tokens)))
        return matches

    def forget(self) -> None:
        """Ignore the files that exist now. They stay on disk for later runs."""
        self._forgotten = self._paths()

    def touch(self, matches: list[Match]) -> None:
        """Mark files as just used. A prefix's start counts as the newest part, since the rest is useless without it."""
        now = time.time_ns()
        for each in matches:
            with suppress(OSError):
                os.utime(each.source, ns=(now - 100 * each.first,) * 2)

    def read(self, match: Match, state: FileState) -> bool:
        """Restore a file's rows or snapshot. Returns False if the file is damaged or cannot be read."""
        path = match.source
        try:
            with path.open("rb") as file:
                if is_sound := prefix_file.matches_checksum(path, file):  # first, so that damage spoils no state
                    file.seek(0)
                    header = prefix_file.read_header(file, self._owner, self._context)
                    if header and prefix_file.read_into(state, file, header, match.is_snapshot):
                        return True
        except OSError as error:
            self._skip(path, error)
            return False
        if is_sound:
            self._forgotten.add(path)
        else:
            self._remove(path, "it does not match its checksum")
        return False

    def write(
        self,
        tokens: np.ndarray,
        start: int | None,
        state: FileState,
        snapshot: Snapshot | None,
        is_system: bool,
        spared: list[Match],
    ) -> Match | None:
        """Save what `prefix_file.contents` describes, and evict none of `spared`. A failure returns None."""
        if self.paused:
            return None
        is_system = is_system and self.space.system_prompts > 0
        folder = self._parent / (SYSTEM_PROMPTS if is_system else CONVERSATIONS)
        most_bytes = self.space.system_prompts if is_system else self.space.conversations
        size, digest = 0, hashlib.sha256()
        for buffer in prefix_file.contents(self._owner, tokens, start, state, snapshot):
            size += memoryview(buffer).nbytes
            digest.update(buffer)
        path = folder / f"{self._key}-{digest.hexdigest()}.prefix"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _make_space(folder, size, most_bytes, {each.source for each in spared}):
                setting = "system_prompt_cache" if is_system else "prefix_cache"
                log.warning("A prefix of %d tokens is not saved whole, as %s is too small.", len(tokens), setting)
                return None
            if is_system and free_disk_bytes(folder) < size + LEFT_FREE:
                log.warning("A system prompt is not saved, as the disk of %s is nearly full.", folder)
                return None
            with atomic_write(path, private=True, durable=False) as file:  # no fsync: the checksum detects a torn file
                file.writelines(prefix_file.contents(self._owner, tokens, start, state, snapshot))
        except OSError as error:
            log.warning("Cannot save a prefix in %s: %s.", folder, error.strerror)
            return None
        self._forgotten.discard(path)
        first = state.for_file(snapshot).earliest if start is None else start
        return Match(path, start is None, first, len(tokens), len(tokens))

    def _paths(self) -> set[Path]:
        folders = [name for name, most in zip((CONVERSATIONS, SYSTEM_PROMPTS), self.space, strict=True) if most]
        return {path for name in folders for path in (self._parent / name).glob(f"{self._key}-*.prefix")}

    def _describe(self, path: Path) -> Header | None:
        try:
            with path.open("rb") as file:
                return prefix_file.read_header(file, self._owner, self._context)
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
        with suppress(OSError):
            path.unlink()


def _make_space(folder: Path, needed: int, most_bytes: int, spared: set[Path]) -> bool:
    """Free `needed` bytes if possible. Abandoned files are deleted first, then the least recently used."""
    files = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            status = path.stat()
            if path in spared:
                needed += status.st_size
            elif path.suffix == TEMP_SUFFIX and time.time() - status.st_mtime > 3600:
                path.unlink()
            elif path.suffix == ".prefix":
                files.append((status.st_mtime_ns, status.st_size, path))
    if needed > most_bytes:
        return False
    for _, size, path in sorted(files, reverse=True):
        if (needed := needed + size) > most_bytes:
            path.unlink(missing_ok=True)
    return True
