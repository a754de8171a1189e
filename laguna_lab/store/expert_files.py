"""A container's experts, on one drive or several. Copies of a file share its reads, and stand in for one another."""

import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..errors import LagunaError
from ..system.direct_io import DiskFile
from .container import Container
from .manifest import experts_file

log = logging.getLogger(__name__)


class Copy:
    """One copy of a layer's experts file. No bytes of it are handed on unless it is still the file that was loaded."""

    def __init__(self, path: Path, offset: int, sha256: str | None, direct: bool) -> None:
        self.path, self.drive, self.failed = path, path.parent, False
        self._offset, self._sha256, self._direct = offset, sha256, direct
        self._files = [DiskFile(path, direct)]  # the last is in use; another thread may still be reading an earlier one
        self._trusted = self._files[0].stamp()
        self._rejected: tuple[int, int, int] | None = None
        self._lock = threading.Lock()

    @property
    def direct(self) -> bool:
        return self._files[-1].direct

    def read(self, expert: int, slot: np.ndarray) -> None:
        file, trusted = self._files[-1], self._trusted
        file.read(self._offset + expert * len(slot), slot)
        if file.stamp() != trusted:
            raise self._changed()

    def locate(self, expert: int, size: int) -> tuple[int, int, Callable[[], bool]]:
        file, trusted = self._files[-1], self._trusted
        return file.descriptor, self._offset + expert * size, lambda: file.stamp() == trusted

    def look_again(self) -> None:
        """After a failure. A file that was only touched, or has been put back, is known by its checksum."""
        with self._lock, ExitStack() as cleanup:
            file = DiskFile(self.path, self._direct)
            cleanup.callback(file.close)
            if (stamp := file.stamp()) == self._trusted:
                return
            if stamp[1] < self._trusted[1]:
                raise LagunaError(f"{self.path} is truncated: it was cut short after the model was loaded.")
            if stamp == self._rejected or file.sha256() != self._sha256:
                self._rejected = stamp
                raise self._changed()
            cleanup.pop_all()
            self._files.append(file)
            self._trusted = stamp

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _changed(self) -> LagunaError:
        return LagunaError(f"{self.path} has changed since the model was loaded. Put it back, or load the model again.")


class ExpertFiles:
    """A container's open experts files, from which any thread can read one expert into a slot."""

    def __init__(self, container: Container | None, direct: bool = True) -> None:
        self._copies: dict[int, list[Copy]] = {}
        with ExitStack() as opened:
            for layer in container.manifest.records if container else ():
                assert container
                sha256 = container.manifest.checksum(experts_file(layer))
                for tensor in container.experts(layer):
                    self._copies.setdefault(layer, []).append(copy := Copy(tensor.path, tensor.offset, sha256, direct))
                    opened.callback(copy.close)
            self.close = opened.pop_all().close
        self.most_copies = max(map(len, self._copies.values()), default=1)
        self.direct = all(copy.direct for copies in self._copies.values() for copy in copies)
        self._busy: Counter[Path] = Counter()  # reads in progress, by folder
        self._warned: set[Path] = set()
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def locate(self, key: tuple[int, int], size: int) -> tuple[int, int, Callable[[], bool]]:
        """For one who reads the first copy by itself: a descriptor, an offset, and a test to pass after the read."""
        return self._copies[key[0]][0].locate(key[1], size)

    def read(self, key: tuple[int, int], slot: np.ndarray) -> None:
        """Read from the least busy copy, so that a faster drive does more. If all fail, each gets a second look."""
        layer, expert = key
        copies, errors = self._copies[layer], []
        turn = next(self._turns) % len(copies)
        copies = sorted(copies[turn:] + copies[:turn], key=lambda copy: (copy.failed, self._busy[copy.drive]))
        for attempt, copy in enumerate(copies * 2):
            with self._lock:
                self._busy[copy.drive] += 1
            try:
                if attempt >= len(copies):
                    copy.look_again()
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
                    log.warning("%s Reading the copy in %s instead.", why, copy.drive)
            return
        raise errors[-1][1]
