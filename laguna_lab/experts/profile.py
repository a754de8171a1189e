"""The usage profile: how often each expert has been chosen, kept between runs to warm the cache.

It is only a hint, so an error in reading or writing it never stops a model.
"""

import json
import logging
import time
from pathlib import Path

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.system.files import atomic_write, rename
from laguna_lab.system.locks import file_lock
from laguna_lab.system.text_files import read_json

log = logging.getLogger(__name__)

FORMAT, VERSION = "laguna-lab usage profile", 1
SAVE_SECONDS = 60  # between saves, so that a killed server loses little
MAX_USES = 1_000_000  # a layer's counts are scaled down to this total, so that old usage fades


class NewerProfile(Exception):
    """A later release wrote the file, so this one neither reads nor replaces it."""


class Profile:
    """Counts how many tokens choose each expert, and adds that to a file."""

    def __init__(self, path: Path | None, shape: tuple[int, int]) -> None:
        """`shape` is [layers, E]. With no `path`, it only counts."""
        self.path, self.shape = path, shape
        self.uses = np.zeros(shape, np.int64)  # since the model was loaded
        self._saved, self._saved_at = self.uses.copy(), time.monotonic()
        self._warned = False

    def count(self, routes: list[tuple[np.ndarray, np.ndarray]], rejected: list[int]) -> None:
        """Count one pass, from its `Batch.routes`. The rows of `rejected` draft tokens are left out."""
        for layers, chosen in routes:  # [L], [L, T, K]
            kept = chosen[:, [t for t in range(chosen.shape[1]) if t not in rejected]] if rejected else chosen
            np.add.at(self.uses, (layers[:, None, None], kept), 1)
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def read(self) -> np.ndarray:
        """The stored counts [layers, E]; zeros if there is no profile."""
        try:
            return self._read(self.path) if self.path else np.zeros(self.shape)
        except (OSError, NewerProfile) as error:
            self._warn(error)
            return np.zeros(self.shape)

    def save(self) -> None:
        """Add to the file what `uses` has gained since the last save. Other processes may do the same."""
        uses, self._saved_at = self.uses.copy(), time.monotonic()
        if not self.path or (uses == self._saved).all():
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with file_lock(self.path.with_suffix(".lock"), 2):
                total = self._read(self.path) + (uses - self._saved)
                total *= MAX_USES / np.maximum(total.sum(axis=1, keepdims=True), MAX_USES)
                with atomic_write(self.path, sole_writer=True, durable=False) as file:
                    file.write(
                        json.dumps({"format": FORMAT, "version": VERSION, "uses": total.round(2).tolist()}).encode()
                    )
            self._saved = uses
        except (OSError, NewerProfile) as error:
            self._warn(error)

    def _read(self, path: Path) -> np.ndarray:
        if not path.exists():
            return np.zeros(self.shape)
        try:
            fields = read_json(path)
            if fields["format"] == FORMAT and fields["version"] > VERSION:
                raise NewerProfile("a later release of laguna-lab wrote it")
            uses = np.array(fields["uses"], np.float64)
            if (fields["format"], fields["version"], uses.shape) != (FORMAT, VERSION, self.shape):
                raise ValueError("it is not a profile of this model")
            if not ((uses >= 0) & (uses <= 2 * MAX_USES)).all():
                raise ValueError("a count is out of range")
            return uses
        except (LagunaError, KeyError, TypeError, ValueError, OverflowError) as error:
            if isinstance(error.__cause__, OSError):  # a file that cannot be read may still be sound
                raise error.__cause__ from None
            aside = path.with_suffix(".damaged")
            rename(path, aside)
            log.warning("The usage profile is damaged (%s). It is set aside as %s, and a new one begins.", error, aside)
            return np.zeros(self.shape)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            log.warning("Going on without the usage profile %s: %s.", self.path, error)
