"""The checksums of stored files.

Each file has a SHA-256, which identifies its contents. That hash is slower than a disk and covers the whole file, so a
weights file also has an XXH3 for each *block*: the bytes that are read together, such as one tensor or one expert.
Before format version 3, files had no block checksums. Those are computed once, and cached in the models folder.
"""

import bisect
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from laguna_lab.errors import DamagedFile, LagunaError
from laguna_lab.probes import Report
from laguna_lab.system.direct_io import DiskFile
from laguna_lab.system.files import atomic_write
from laguna_lab.system.text_files import read_json
from .library import models_folder
from .manifest import json_sha256, with_checksum
from .progress import progress_bar

log = logging.getLogger(__name__)

FORMAT, VERSION = "laguna-lab checksums", 1
DIGITS = 16  # hexadecimal digits of one XXH3. A file's checksums are concatenated into one string
THREADS = 4  # SHA-256 on one core is slower than a fast disk

Advance = Callable[[int], object]  # a progress callback: takes the number of bytes just read
Result = TypeVar("Result")


class FileHasher:
    """Takes a file's bytes in order, in pieces of any size, and gives the file's entry for a manifest."""

    def __init__(self, block_starts: Sequence[int] = ()) -> None:
        """Each block runs from its offset to the next block, or to the end of the file."""
        self._starts, self._blocks = block_starts, [xxhash.xxh3_64() for _ in block_starts]
        self._sha256, self._bytes = hashlib.sha256(), 0

    def update(self, piece: Any) -> None:
        data = memoryview(piece).cast("B") if len(piece) else memoryview(b"")
        self._sha256.update(data)
        while data:
            begun = bisect.bisect_right(self._starts, self._bytes)  # the number of blocks that have started
            count = min(len(data), self._starts[begun] - self._bytes) if begun < len(self._starts) else len(data)
            if begun:  # or else these bytes are the file's header
                self._blocks[begun - 1].update(data[:count])
            data, self._bytes = data[count:], self._bytes + count

    def entry(self) -> dict[str, Any]:
        blocks = {"xxh3": "".join(block.hexdigest() for block in self._blocks)} if self._blocks else {}
        return {"bytes": self._bytes, "sha256": self._sha256.hexdigest(), **blocks}


def hash_file(
    path: Path, block_starts: Sequence[int] = (), advance: Advance = lambda _: None, direct: bool = True
) -> dict[str, Any]:
    """The manifest entry of a file as it is now."""
    hasher = FileHasher(block_starts)
    with closing(DiskFile(path, direct)) as file:
        for piece in file.pieces():
            hasher.update(piece)
            advance(len(piece))
    return hasher.entry()


class WeightsFile(NamedTuple):
    """A weights file as its manifest lists it, and where its copies lie."""

    copies: list[Path]
    entry: dict[str, Any]
    block_starts: Sequence[int]

    @property
    def cache_path(self) -> Path:
        """The cache file for an older file's block checksums. The container itself may be read-only or shared."""
        return models_folder() / ".checksums" / f"{json_sha256([self.entry.get('sha256'), [*self.block_starts]])}.json"

    @property
    def damage_mark(self) -> Path:
        """An empty marker file, which records that a copy of an older file was once found damaged."""
        return self.cache_path.with_suffix(".damaged")

    def known_checksums(self) -> str | None:
        known = self.entry.get("xxh3")
        if known is None:
            with suppress(LagunaError):  # absent or damaged: they are computed again
                fields = read_json(self.cache_path)
                known = fields.get("xxh3") if fields == _cache_entry(fields.get("xxh3")) else None
        return known if isinstance(known, str) and len(known) == DIGITS * len(self.block_starts) else None


def block_checksums(files: Mapping[str, WeightsFile], cure: str, report: Report | None = None) -> dict[str, list[str]]:
    """By file, the XXH3 of each block. Missing checksums are computed from a copy that matches the file's SHA-256."""
    known = {name: checksums for name, file in files.items() if (checksums := file.known_checksums())}
    if missing := {name: file for name, file in files.items() if name not in known}:
        known |= zip(missing, _compute(list(missing.values()), cure, report), strict=True)
    return {name: [each[at : at + DIGITS] for at in range(0, len(each), DIGITS)] for name, each in known.items()}


def _compute(files: list[WeightsFile], cure: str, report: Report | None) -> list[str]:
    log.warning(
        "%s is from an earlier release. Its %.1f GB are checked once, so that later runs can check what they read.",
        files[0].copies[0].parent,
        _total_bytes(files) / 1e9,
    )
    with suppress(OSError):  # if this fails, so does the first write below, with a warning
        files[0].cache_path.parent.mkdir(parents=True, exist_ok=True)
    computed, unsaved = [], None
    with closing(intact_copies(files, cure, report)) as copies:
        for file, (_, entry) in zip(files, copies, strict=True):
            computed.append(entry["xxh3"])
            try:
                with atomic_write(file.cache_path, durable=False) as kept:
                    kept.write(json.dumps(_cache_entry(entry["xxh3"])).encode())
            except OSError as error:
                unsaved = error
    if unsaved:
        log.warning(
            "Cannot keep checksums in %s (%s), so every run checks all files. Set LAGUNA_LAB_MODELS.",
            models_folder(),
            unsaved.strerror,
        )
    return computed


def intact_copies(
    files: list[WeightsFile], cure: str, report: Report | None
) -> Generator[tuple[Path, dict[str, Any]], None, None]:
    """For each file in turn, the first copy that matches its SHA-256, and its entry with the blocks' checksums."""
    stopped = threading.Event()

    def advance_or_stop(nbytes: int) -> None:
        if stopped.is_set():
            raise KeyboardInterrupt
        advance(nbytes)

    def check(file: WeightsFile, path: Path) -> tuple[Path, dict[str, Any]]:
        found = hash_file(path, file.block_starts, advance_or_stop)
        if found["sha256"] != file.entry.get("sha256"):
            with suppress(OSError):
                file.damage_mark.touch()
            raise DamagedFile(path, cure)
        return path, found

    with progress_bar("Checking", _total_bytes(files), report) as advance, ThreadPoolExecutor(THREADS) as pool:
        try:
            yield from pool.map(lambda file: first_intact(file.copies, partial(check, file)), files)
        finally:
            stopped.set()  # after an error or Ctrl-C, the other threads must not finish their files


def _total_bytes(files: list[WeightsFile]) -> int:
    return sum(file.copies[0].stat().st_size for file in files)


def _cache_entry(checksums: object) -> dict[str, Any]:
    return with_checksum({"format": FORMAT, "version": VERSION, "xxh3": checksums})


def first_intact(copies: Sequence[Path], use: Callable[[Path], Result]) -> Result:
    """Return `use(copy)` for the first copy on which it raises no LagunaError. Skipped copies are logged."""
    errors = []
    for copy in copies:
        try:
            result = use(copy)
        except LagunaError as error:
            errors.append(error)
            continue
        for why in errors:
            log.warning("Using %s instead. %s", copy, why)
        return result
    raise errors[0]
