"""Which exports stream their experts from a container, and so would stop loading if it were removed.

An export may lie anywhere. So each one that is written or loaded leaves a record in the models folder. The
automatic exports, which `gpu=True` makes, lie there under the name of their container, and are removed with it.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from laguna_lab.errors import LagunaError
from laguna_lab.system.files import atomic_write, is_link
from laguna_lab.system.text_files import read_json
from laguna_lab.weights.container.catalog import CatalogEntry, find_entry
from laguna_lab.weights.container.library import is_export, models_folder
from laguna_lab.weights.container.manifest import Manifest
from .export_folder import Export
from .targets import TARGETS, Target

RECORDS, VERSION = ".exports", 1


def automatic_folder(container: Path, target: Target, experts: str) -> Path:
    """Such as granite+cuda-host. A container outside the models folder is told from others by a hash of its path."""
    name = container.name
    if container.parent.resolve() != models_folder().resolve():
        whole = container.resolve()
        name = f"{whole.name.lstrip('.')[:60]}-{hashlib.sha256(os.fsencode(whole)).hexdigest()[:12]}"
    return models_folder() / f"{name}+{target.name}-{experts}"


def is_automatic(folder: Path) -> bool:
    endings = tuple(f"+{name}-{experts}" for name, target in TARGETS.items() for experts in target.placements)
    return folder.name.endswith(endings) and folder.parent.resolve() == models_folder().resolve()


def users_exports(container: Path) -> list[Path]:
    """The dependent exports that the user made, which would be left broken."""
    return [folder for folder in dependent_exports(container) if not is_automatic(folder)]


def with_automatic_exports(entry: CatalogEntry) -> list[CatalogEntry]:
    """What to remove for this entry: the automatic exports that need it, and then the entry."""
    return [*(find_entry(str(folder)) for folder in dependent_exports(entry.folder) if is_automatic(folder)), entry]


def record_dependency(export: Export, container: Path) -> None:
    """Only models in the models folder can be removed, so other containers need no record. A failure is harmless."""
    with suppress(OSError):
        folder, container = export.folder.resolve(), container.resolve()
        if export.streams and container.parent == models_folder().resolve():
            path = models_folder() / RECORDS / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.json"
            path.parent.mkdir(exist_ok=True)
            record = {"version": VERSION, "export": str(folder), "container": container.name}
            with atomic_write(path, durable=False) as file:
                file.write(json.dumps(record).encode())


def dependent_exports(container: Path) -> list[Path]:
    """The resolved folders of the exports that need this entry of the models folder."""
    if is_link(container):  # exports refer to its target, which is not removed with it
        return []
    recorded = _recorded_exports(container)
    candidates = recorded | {folder.resolve() for folder in models_folder().glob("[!.]*/")}
    return sorted(folder for folder in candidates if _needs(folder, container, folder in recorded))


def _recorded_exports(container: Path) -> set[Path]:
    folders = set()
    for path in (models_folder() / RECORDS).glob("*.json"):
        with suppress(LagunaError):
            match read_json(path):
                case {"version": 1, "export": str(folder), "container": container.name}:
                    folders.add(Path(folder))
    return folders


def _needs(folder: Path, container: Path, recorded: bool) -> bool:
    """A record alone is not enough: the export may since have been deleted or replaced."""
    with suppress(LagunaError, OSError, ValueError):
        if is_export(folder) and (export := Export.read(folder)).streams:
            points_here = any((folder / path).resolve() == container.resolve() for path in export.container_paths)
            same_model = export.model.identity == Manifest.read(container).without_mtp().identity
            return (recorded or points_here) and same_model
    return False


def removal_warning(name: str, exports: list[Path]) -> str:
    which = "this export, which" if len(exports) == 1 else "these exports, which"
    return f"{name} holds the experts of {which} will not load without it: {', '.join(map(str, exports))}."
