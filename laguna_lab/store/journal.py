"""How far a conversion has come. It never claims more than has reached the disk."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints.files import read_json
from ..errors import LagunaError
from .manifest import UNFINISHED
from .writer import sync_folder, write_file

VERSION = 1
NEW_JOURNAL = f"{UNFINISHED}.new"


@dataclass
class Journal:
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
        try:
            fields = read_json(folder / UNFINISHED)
        except LagunaError:
            return None
        match fields:
            case {
                "version": 1,
                "source": str(source),
                "revision": str() | None as revision,
                "key": str(key),
                "places": dict(places),
                "stage": int(stage),
                "done": int(done),
                "files": dict(files),
                "rounding": dict(rounding),
            }:
                return cls(source, revision, key, places, stage, done, files, rounding)
        return None

    def save(self, folders: list[Path]) -> None:
        text = json.dumps({"version": VERSION, **asdict(self)}).encode()
        for folder in reversed(folders):
            write_file(folder / NEW_JOURNAL, [text])
            os.replace(folder / NEW_JOURNAL, folder / UNFINISHED)
            sync_folder(folder)
