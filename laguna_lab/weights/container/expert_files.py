"""Reads a container's experts, from one drive or several. Copies of a file share the load, and replace a bad copy."""

import itertools
import logging
import threading
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from laguna_lab.errors import DamagedFile, LagunaError
from laguna_lab.system.direct_io import DiskFile
from .container import Container
from .manifest import CURE, experts_file

log = logging.getLogger(__name__)


class OpenFile:
    """An open experts file. An expert is hashed on its first read, and on every read once the file has changed."""

    def __init__(self, path: Path, offset: int, checksums: list[str] | None, direct: bool) -> None:
        self.disk, self.offset, self._checksums = DiskFile(path, direct), offset, checksums
        self.stamp = self.disk.stamp()
        self._checked: set[int] = set()

    def is_sound(self, expert: int, slot: np.ndarray) -> bool:
        """Call this after reading an expert into `slot`."""
        if self._checksums is None or (expert in self._checked and self.disk.stamp() == self.stamp):
            return True
        if xxhash.xxh3_64_hexdigest(slot.data) != self._checksums[expert]:
            return False
        self._checked.add(expert)
        return True


class Copy:
    """One copy of a layer's experts file. A read raises if the expert fails its checksum."""

    def __init__(self, path: Path, offset: int, checksums: list[str] | None, direct: bool) -> None:
        self.path, self.drive, self.failed = path, path.parent, False
        self._open = partial(OpenFile, path, offset, checksums, direct)
        self._files = [self._open()]  # the last is current; a thread may still be reading an older one
        self._lock = threading.Lock()

    @property
    def file(self) -> OpenFile:
        return self._files[-1]

    def read(self, expert: int, slot: np.ndarray) -> None:
        file = self.file
        file.disk.read(file.offset + expert * len(slot), slot)
        if not file.is_sound(expert, slot):
            raise DamagedFile(self.path, CURE, f"expert {expert}")

    def reopen_if_replaced(self) -> None:
        """After a failure, reopen the file in case the user has replaced it."""
        with self._lock:
            file = self._open()
            if file.stamp == self.file.stamp:
                file.disk.close()
            else:
                self._files.append(file)

    def close(self) -> None:
        for file in self._files:
            file.disk.close()


class ExpertFiles:
    """A container's open experts files, from which any thread can read one expert into a slot."""

    def __init__(self, container: Container | None, direct: bool = True, check: bool = True) -> None:
        """`check=False` skips the checksums. It is only for timing the disk, where the weights are not used."""
        self._copies: dict[int, list[Copy]] = {}
        with ExitStack() as opened:
            for layer in container.manifest.records if container else ():
                assert container
                checksums = container.checksums()[experts_file(layer)] if check else None
                for tensor in container.experts(layer):
                    copy = Copy(tensor.path, tensor.offset, checksums, direct)
                    self._copies.setdefault(layer, []).append(copy)
                    opened.callback(copy.close)
            self.close = opened.pop_all().close
        self.most_copies = max(map(len, self._copies.values()), default=1)
        self.direct = all(copy.file.disk.direct for copies in self._copies.values() for copy in copies)
        self._busy: Counter[Path] = Counter()  # reads in progress, by folder
        self._warned: set[Path] = set()
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def read(self, key: tuple[int, int], slot: np.ndarray) -> None:
        """Read from the least busy copy, so a faster drive does more. If all fail, each is reopened and tried again."""
        layer, expert = key
        copies, errors = self._copies[layer], []
        if len(copies) == 1:  # the usual case, kept short: it runs for every miss, on the cores that also compute
            try:
                return copies[0].read(expert, slot)
            except LagunaError:
                pass  # tried again below
        turn = next(self._turns) % len(copies)
        copies = sorted(copies[turn:] + copies[:turn], key=lambda copy: (copy.failed, self._busy[copy.drive]))
        for attempt, copy in enumerate(copies * 2):
            with self._lock:
                self._busy[copy.drive] += 1
            try:
                if attempt >= len(copies):
                    copy.reopen_if_replaced()
                copy.read(expert, slot)
            except LagunaError as error:
                copy.failed = True
                errors.append((copy, error))
                continue
            finally:
                with self._lock:
                    self._busy[copy.drive] -= 1
            copy.failed = False
            for other, why in errors:
                if other is not copy and other.drive not in self._warned:
                    self._warned.add(other.drive)
                    log.warning("Using %s instead. %s", copy.path, why)
            return
        raise errors[-1][1]
