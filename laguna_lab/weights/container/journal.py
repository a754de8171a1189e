"""How far a conversion has come. It never claims more than has reached the disk."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError, checked
from laguna_lab.system.files import atomic_write
from laguna_lab.system.text_files import read_json
from .manifest import UNFINISHED

VERSION = 1


@dataclass
class Journal:
    """The saved progress of a conversion, from which an interrupted one goes on."""

    source: str  # a hub id, or a resolved path
    revision: str | None
    key: str  # a hash of all that the bytes depend on
    places: dict[str, int]  # each weights file's folder, by its number
    stage: int = 0
    done: int = 0  # jobs
    files: dict[str, Any] = field(default_factory=dict)  # the manifest's entries of those that are whole
    rounding: dict[str, list[float]] = field(default_factory=dict)  # weights, squared error, squared size

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        """None if there is nothing that this release can go on with."""
        with suppress(LagunaError, KeyError):
            stored = read_json(folder / UNFINISHED)
            if stored["version"] == VERSION:
                return cls(*(checked(each.name, stored[each.name], each.type) for each in fields(cls)))
        return None

    def save(self, folders: list[Path]) -> None:
        text = json.dumps({"version": VERSION, **asdict(self)}).encode()
        for folder in reversed(folders):
            with atomic_write(folder / UNFINISHED, sole_writer=True) as file:
                file.write(text)
