"""A conversion's journal. It never counts more work than has reached the disk."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError, checked
from laguna_lab.system.files import atomic_write
from laguna_lab.system.text_files import read_json
from .manifest import UNFINISHED, Pruning

VERSION = 1


@dataclass
class Journal:
    """The saved progress of a conversion, from which an interrupted one resumes."""

    source: str  # a hub id, or a resolved path
    revision: str | None
    key: str  # a hash of everything that affects the output
    places: dict[str, int]  # by weights file: the index of its folder
    stage: int = 0
    done: int = 0  # how many jobs are finished
    files: dict[str, Any] = field(default_factory=dict)  # the manifest's entries for the finished files
    rounding: dict[str, list[float]] = field(default_factory=dict)  # weights, squared error, squared size
    pruning: Pruning | None = None  # in the source's numbers. It saves ranking the experts again

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        """None if the folder has no journal that this release can resume."""
        with suppress(LagunaError, KeyError, TypeError):
            stored = read_json(folder / UNFINISHED)
            stored["pruning"] = Pruning(**stored["pruning"]) if stored.get("pruning") else None
            if stored["version"] == VERSION:
                return cls(*(checked(each.name, stored[each.name], each.type) for each in fields(cls)))
        return None

    def save(self, folders: list[Path]) -> None:
        text = json.dumps({"version": VERSION, **asdict(self)}).encode()
        for folder in reversed(folders):
            with atomic_write(folder / UNFINISHED, sole_writer=True) as file:
                file.write(text)
