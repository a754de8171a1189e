"""Reads a container's experts, from one drive or several. Copies of a file share the load, and replace a bad copy."""

import itertools
import logging
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import xxhash

from laguna_lab.errors import DamagedFile, LagunaError
from laguna_lab.system.direct_io import DiskFile
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from .container import Container
from .manifest import CURE, experts_file

log = logging.getLogger(__name__)


class Copy:
    """An open copy of a layer's experts. An expert is hashed on its first read, and always once the file changes."""

    def __init__(self, records: TensorInfo, checksums: list[str] | None, direct: bool) -> None:
        self.records, self.checksums, self.drive = records, checksums, records.path.parent
        self.disk = DiskFile(records.path, direct)
        self.stamp, self.failed = self.disk.stamp(), False
        self._checked: set[int] = set()

    def read(self, expert: int, slot: np.ndarray) -> None:
        self.disk.read(self.records.offset + expert * len(slot), slot)
        if self.checksums and (expert not in self._checked or self.disk.stamp() != self.stamp):
            if xxhash.xxh3_64_hexdigest(slot.data) != self.checksums[expert]:
                raise DamagedFile(self.disk.path, CURE, f"expert {expert}")
            self._checked.add(expert)


class ExpertFiles:
    """A container's open experts files, from which any thread can read one expert into a slot."""

    def __init__(self, container: Container | None, direct: bool = True, check: bool = True) -> None:
        """`check=False` skips the checksums. It is only for timing the disk, where the weights are not used."""
        self._copies: dict[int, list[Copy]] = {}
        with ExitStack() as opened:
            for layer in container.manifest.records if container else ():
                assert container
                checksums = container.checksums()[experts_file(layer)] if check else None
                for records in container.experts(layer):
                    self._copies.setdefault(layer, []).append(copy := Copy(records, checksums, direct))
                    opened.callback(copy.disk.close)
            self._opened = opened.pop_all()
        self.close = self._opened.close
        self.most_copies = max(map(len, self._copies.values()), default=1)
        self.direct = all(copy.disk.direct for copies in self._copies.values() for copy in copies)
        self._busy: Counter[Path] = Counter()  # reads in progress, by folder
        self._warned: set[Path] = set()
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def read(self, key: tuple[int, int], slot: np.ndarray) -> None:
        """If every copy fails, they are tried once more, in case the user has replaced one."""
        layer, expert = key
        copies = self._copies[layer]
        try:
            if len(copies) == 1:  # the usual case, kept short: it runs for every miss, on the cores that also compute
                copies[0].read(expert, slot)
            else:
                self._read_least_busy(copies, expert, slot)
        except LagunaError:
            with self._lock:
                copies[:] = map(self._reopened, copies)
            self._read_least_busy(copies, expert, slot)

    def _read_least_busy(self, copies: list[Copy], expert: int, slot: np.ndarray) -> None:
        """So a faster drive does more of the reads. A copy that fails is passed over."""
        turn, errors = next(self._turns) % len(copies), list[tuple[Path, LagunaError]]()
        for copy in sorted(copies[turn:] + copies[:turn], key=lambda copy: (copy.failed, self._busy[copy.drive])):
            with self._lock:
                self._busy[copy.drive] += 1
            try:
                copy.read(expert, slot)
            except LagunaError as error:
                copy.failed = True
                errors.append((copy.drive, error))
                continue
            finally:
                with self._lock:
                    self._busy[copy.drive] -= 1
            copy.failed = False
            for drive, why in errors:
                if drive not in self._warned:
                    self._warned.add(drive)
                    log.warning("Using %s instead. %s", copy.disk.path, why)
            return
        raise errors[-1][1]

    def _reopened(self, old: Copy) -> Copy:
        """A new Copy if the file has changed. The old one stays open, since a thread may still be reading it."""
        with suppress(LagunaError):
            new = Copy(old.records, old.checksums, old.disk.direct)
            if new.stamp != old.stamp:
                self._opened.callback(new.disk.close)
                return new
            new.disk.close()
        return old
