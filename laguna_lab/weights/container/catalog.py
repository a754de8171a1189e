"""The catalog of the models folder: listing what it holds, finding a model by name, and removing one."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from laguna_lab.errors import LagunaError, user_path
from laguna_lab.system.files import is_link
from laguna_lab.weights.hub.names import hub_id, short_name
from .folder_lock import LOCK, lock_folder
from .journal import Journal
from .library import (
    EXPORT_JOURNAL,
    EXPORT_MANIFEST,
    container_for,
    is_export,
    locate,
    models_folder,
    profile_path,
    stored_spelling,
)
from .manifest import MANIFEST, UNFINISHED, Manifest, is_container


class CatalogEntry(NamedTuple):
    """One container or export in the models folder, finished or not."""

    name: str  # what `load` and `remove` know it by
    folder: Path
    source: str
    state: str  # ready, export, unfinished or damaged
    nbytes: int


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def list_models() -> list[CatalogEntry]:
    entries = []
    for folder in sorted(models_folder().glob("[!.]*/")):
        with suppress(OSError):  # it is being removed
            source, state = _source_and_state(folder)
            if state:
                entries.append(CatalogEntry(_name_of(folder, source), folder, source, state, folder_bytes(folder)))
    return entries


def _name_of(folder: Path, source: str) -> str:
    """The model's short name or hub id; or its folder's name, if those would resolve to a copy in another case."""
    if "/" in source and container_for(source) == folder:
        with suppress(LagunaError):
            names = short_name(source), source
            return next((name for name in names if container_for(stored_spelling(hub_id(name))) == folder), folder.name)
    return folder.name


def _source_and_state(folder: Path) -> tuple[str, str | None]:
    """A folder's source and state. The state is None for a folder that laguna-lab did not write."""
    if is_export(folder):
        return "", "export"
    if is_container(folder):
        try:
            return Manifest.read(folder).name, "ready"
        except LagunaError:
            return "", "damaged"
    if (folder / UNFINISHED).exists() or (folder / EXPORT_JOURNAL).exists():
        journal = Journal.read(folder)
        return journal.source if journal else "", "unfinished"
    return "", None


def find_entry(name: str) -> CatalogEntry:
    """Find a model by its name in the list, or by any name or path that `load` accepts."""
    entries, folders = list_models(), [user_path(name)]
    with suppress(LagunaError, OSError):
        folders.append(container_for(locate(name)))
    for each in entries:
        if name in (each.name, each.folder.name) or os.path.realpath(each.folder) in map(os.path.realpath, folders):
            return each
    raise LagunaError(f"{name} is not in {models_folder()}, and nothing else is removed. See `laguna-lab list`.")


def remove_model(model: CatalogEntry) -> None:
    """Delete a model, and its usage profile unless a copy shares that. A link is removed without its target."""
    folder = model.folder
    profiles = {
        each.folder: profile_path(Manifest.read(each.folder)) for each in list_models() if each.state == "ready"
    }
    try:
        if is_link(folder):
            return folder.unlink()
        with lock_folder(folder, wait=False):
            # In this order, so that after a kill the folder is listed as unfinished, and does not load.
            (folder / UNFINISHED).write_bytes(b"")
            for name in (MANIFEST, EXPORT_MANIFEST):
                (folder / name).unlink(missing_ok=True)
            for path in sorted(folder.iterdir(), reverse=True):
                if path.name != LOCK:
                    shutil.rmtree(path) if path.is_dir() and not is_link(path) else path.unlink()
        folder.rmdir()
        if (profile := profiles.pop(folder, None)) and profile not in profiles.values():
            profile.unlink(missing_ok=True)
    except OSError as error:
        raise LagunaError(f"Cannot remove {error.filename or folder}: {error.strerror or error}.") from error
