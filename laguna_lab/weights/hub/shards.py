"""Where a conversion gets its bytes: from files on disk, or from the hub with two shards on disk at a time.

A conversion runs in stages: stage k converts the matrices that shard k completes. A tensor that a later stage
also needs is carried over in a file of its own, so that its shard can be deleted.
"""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path

import numpy as np

from laguna_lab.errors import DamagedFile, LagunaError, reading
from laguna_lab.probes import Report
from laguna_lab.system.files import TEMP_SUFFIX, atomic_write, sync_file
from laguna_lab.weights.checkpoints.tensors import TensorInfo, read_rows
from .repository import Repository

log = logging.getLogger(__name__)

TEMPORARY_SUFFIXES = ".shard", ".carried", TEMP_SUFFIX  # of the files that a conversion deletes as it goes

LastUses = Mapping[TensorInfo, int]  # the tensors that outlive their shard, and the last stage that needs each


class Shards:
    """A checkpoint's weights files, as a conversion reads them in stages.

    This base class is for files that are all on disk: one stage, and nothing to fetch or delete.
    """

    stages = 1

    def __init__(self, files: Collection[Path] = (), downloaded: Collection[Path] = ()) -> None:
        """Create this before reading any of `files`. Files in `downloaded` must match any hash in their names."""
        self._stamps = {path: self.stamp(path) for path in files}
        self._checksums = {path: checksum for path in downloaded if (checksum := checksum_in_name(path))}

    def stage_of(self, tensor: TensorInfo) -> int:
        return 0

    def fetch(self, tensor: TensorInfo, start: int = 0, stop: int | None = None) -> np.ndarray:
        try:
            return read_rows(tensor, start, stop)
        finally:
            self._check_unchanged(tensor.path)

    def to_fetch(self) -> list[int]:
        """For each stage, the size of the shard that has to be downloaded for it."""
        return [0]

    def enter(self, stage: int, carried: LastUses, report: Report) -> None:
        """Wait until the stage's files are on the disk and verified."""
        done, total = 0, sum(path.stat().st_size for path in self._checksums)
        for path, checksum in self._checksums.items():
            if not matches(path, checksum, lambda more, done=done: report("Checking", done + more, total)):  # type: ignore[misc]
                raise DamagedFile(path, f"Delete {path.resolve()}, and download it again.")
            done += path.stat().st_size

    def leave(self, carried: LastUses) -> None:
        """Save the tensors of this stage's shard that later stages need."""
        for path in self._stamps:
            self._check_unchanged(path)

    def close(self) -> None:
        pass

    @staticmethod
    def stamp(path: Path) -> tuple[int, int, int] | None:
        """Includes ctime, since rsync can preserve a file's size and mtime."""
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _check_unchanged(self, path: Path) -> None:
        """Call this after reading, so that what was read is known to be of the original file."""
        if path in self._stamps and self.stamp(path) != self._stamps[path]:
            raise SourceChanged(f"{path} changed during the conversion. Convert again once nothing is writing to it.")


class HubShards(Shards):
    """Shards that are downloaded from the hub one stage ahead of the conversion, and deleted once converted."""

    def __init__(self, repository: Repository, names: list[str], folder: Path) -> None:
        """`names` are the weights files in the repository. They are downloaded into `folder`."""
        self._repository, self._names, self._folder = repository, names, folder
        self.stages, self._stage = len(names), 0
        self._stage_of = {Path(repository.name, name): stage for stage, name in enumerate(names)}
        self._sizes = [repository.files[name].nbytes for name in self._names]
        self._cached = [repository.cached(name) for name in self._names]  # in Hugging Face's cache
        super().__init__([path for path in self._cached if path])
        self._downloads: dict[int, Future[None]] = {}
        self._closed, self._writing = False, threading.Lock()

    def stage_of(self, tensor: TensorInfo) -> int:
        return self._stage_of[tensor.path]

    def fetch(self, tensor: TensorInfo, start: int = 0, stop: int | None = None) -> np.ndarray:
        stage = self.stage_of(tensor)
        if stage < self._stage:
            return read_rows(replace(tensor, path=self._carried(tensor), offset=0), start, stop)
        try:
            return super().fetch(replace(tensor, path=self._cached[stage] or self._shard(stage)), start, stop)
        except SourceChanged as error:  # what is converted so far matched the hub's checksums, so keep it
            raise LagunaError(str(error)) from None

    def to_fetch(self) -> list[int]:
        return [0 if cached else size for cached, size in zip(self._cached, self._sizes, strict=True)]

    def enter(self, stage: int, carried: LastUses, report: Report) -> None:
        self._stage, coming = stage, range(stage, min(stage + 2, self.stages))
        self._delete_unneeded(
            {*map(self._shard, coming), *(self._carried(t) for t, last in carried.items() if last >= stage)}
        )
        for k in coming:
            if k not in self._downloads:
                self._downloads[k] = Future()
                # A daemon, since a connection that has stalled must not hold up Ctrl-C.
                threading.Thread(target=self._download_in_turn, args=[k, report], daemon=True).start()
        while wait([self._downloads[stage]], 0.2).not_done:  # Windows delivers Ctrl-C only between waits
            pass
        self._downloads[stage].result()

    def leave(self, carried: LastUses) -> None:
        for tensor in carried:
            if self.stage_of(tensor) == self._stage:
                rows, step = tensor.shape[0], max((16 << 20) * tensor.shape[0] // tensor.nbytes, 1)
                pieces = (self.fetch(tensor, row, min(row + step, rows)).tobytes() for row in range(0, rows, step))
                write_whole(self._carried(tensor), pieces)

    def close(self) -> None:
        self._repository.retry_policy.close()
        with self._writing:
            self._closed = True

    def _shard(self, stage: int) -> Path:
        return self._folder / f"{stage}.shard"

    def _carried(self, tensor: TensorInfo) -> Path:
        return self._folder / f"{self.stage_of(tensor)}-{tensor.offset}.carried"

    def _delete_unneeded(self, needed: Collection[Path]) -> None:
        for path in self._folder.iterdir():
            if path.suffix in TEMPORARY_SUFFIXES and path not in needed:
                path.unlink()

    def _download_in_turn(self, stage: int, report: Report) -> None:
        def progress(done: int) -> None:
            self._check_open()
            report("Downloading", sum(self._sizes[:stage]) + done, sum(self._sizes))

        try:
            if earlier := self._downloads.get(stage - 1):
                earlier.result()
            cached, sha256 = self._cached[stage], self._repository.files[self._names[stage]].sha256
            if cached and sha256 and not matches(cached, sha256, progress):
                log.warning("%s is damaged: it does not match its checksum. It is downloaded again.", cached)
                self._cached[stage] = None
            # Bytes from before a power cut may be wrong, so a failed checksum gets a second try.
            tries = (self._download(stage, progress) for _ in range(2))
            if not self._cached[stage] and not any(tries):
                raise LagunaError(
                    f"{self._repository.name}/{self._names[stage]} does not match its checksum on the hub."
                )
            self._downloads[stage].set_result(None)
        except BaseException as error:  # raised on the converter's thread
            self._downloads[stage].set_exception(error)

    def _download(self, stage: int, progress: Callable[[int], None]) -> bool:
        """Download the rest of a shard. Returns whether it matches its checksum."""
        listed = self._repository.files[name := self._names[stage]]
        with self._writing:
            self._check_open()
            file = self._shard(stage).open("a+b")
        with file:
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256")  # of what an earlier attempt left
            progress(file.tell())
            for piece in self._repository.stream(name, file.tell(), listed.nbytes):
                digest.update(piece)
                with self._writing:
                    self._check_open()
                    file.write(piece)
                    file.flush()
                    progress(file.tell())
            sync_file(file)
            sound = file.tell() == listed.nbytes and listed.sha256 in (None, digest.hexdigest())
            if not sound:
                file.truncate(0)
            return sound

    def _check_open(self) -> None:
        if self._closed:
            raise LagunaError("The conversion has ended.")


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    with atomic_write(path, sole_writer=True) as file:
        file.writelines(pieces)


class SourceChanged(LagunaError):
    """A file was written to or replaced during its conversion, so the result could mix two models."""


def checksum_in_name(path: Path) -> str | None:
    """Download caches name a file after its hash: Ollama's directly, and Hugging Face's through a link."""
    blob = Path(os.readlink(path)) if path.is_symlink() else path
    found = re.fullmatch(r"(?:sha256-)?([0-9a-f]{64}|[0-9a-f]{40})", blob.name)
    return found[1] if found and blob.parent.name == "blobs" else None


def matches(path: Path, checksum: str, progress: Callable[[int], object]) -> bool:
    """`checksum` is a SHA-256, or Git's SHA-1 of a small file. `progress` is told how many bytes are done."""
    with reading(path), path.open("rb") as file:
        digest = hashlib.sha256() if len(checksum) == 64 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        while piece := file.read(8 << 20):
            digest.update(piece)
            progress(file.tell())
    return digest.hexdigest() == checksum
