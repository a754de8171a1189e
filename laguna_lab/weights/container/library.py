"""The user's cache folder of converted models, and what a name or a path refers to."""

import hashlib
import os
import re
from pathlib import Path

import platformdirs

from laguna_lab.errors import LagunaError, user_path
from laguna_lab.weights.checkpoints.bundled import BUNDLED, base_of, bundled_folder
from laguna_lab.weights.checkpoints.gguf.header import check_magic, parts_of, stem_of
from laguna_lab.weights.checkpoints.gguf.reader import find_gguf
from laguna_lab.weights.hub.names import SHORT_NAMES, HubName, hub_id
from .manifest import UNFINISHED, Manifest, is_container

EXPORT_MANIFEST, EXPORT_JOURNAL = "export.json", ".exporting"
FAST_SUFFIX = "+fast"  # after a model's name, and its folder's. No repository on the hub has a plus


def is_export(folder: Path) -> bool:
    """A checkpoint may have an unrelated export.json, so that file alone does not decide."""
    return (folder / EXPORT_MANIFEST).is_file() and not is_container(folder) and not any(folder.glob("model*"))


def models_folder() -> Path:
    chosen = os.environ.get("LAGUNA_LAB_MODELS")
    return user_path(chosen) if chosen else platformdirs.user_cache_path("laguna-lab", False) / "models"


def profile_path(manifest: Manifest) -> Path:
    """The usage profile's file. It is outside the container, which may be read-only; copies share one profile."""
    return models_folder() / ".profiles" / f"{manifest.identity}.json"


def locate(name_or_path: str | os.PathLike[str]) -> Path | str:
    """The folder of a container, an export or a checkpoint; a GGUF file; or else a hub id. A path wins over a name."""
    if not isinstance(name_or_path, str | os.PathLike) or not os.fspath(name_or_path):
        raise LagunaError(f"A model is named by a folder, a file, a hub id or a short name, not by {name_or_path!r}.")
    path = user_path(name_or_path)
    if isinstance(name_or_path, str) and not os.path.exists(path):
        if name_or_path.lower() in BUNDLED:
            path = bundled_folder(name_or_path.lower())
        elif path.name == name_or_path and os.path.isdir(kept := models_folder() / path):
            path = kept if name_or_path.lower() not in SHORT_NAMES else path
        elif name_or_path.endswith(FAST_SUFFIX) and name_or_path.count(FAST_SUFFIX) == 1:
            if not (fast := fast_folder(name_or_path.removesuffix(FAST_SUFFIX))) or not fast.exists():
                raise LagunaError(f"There is no {name_or_path}. Give the model's own name and --fast, which makes it.")
            path = fast
    if not os.path.exists(path):
        if isinstance(name_or_path, str):
            return stored_spelling(hub_id(name_or_path))
        raise LagunaError(f"There is no folder or file {path}.")
    if not path.is_dir():
        if not path.is_file():
            raise LagunaError(f"{path} is neither a folder nor an ordinary file.")
        check_magic(path)
        return parts_of(path)[0] if parts_of(path)[0].exists() else path
    if not is_container(path) and not is_export(path):
        if (path / EXPORT_JOURNAL).exists():
            raise LagunaError(f"The export into {path} did not finish. The same laguna-export command goes on with it.")
        if (path / UNFINISHED).exists():
            raise LagunaError(f"The conversion into {path} did not finish. Run `laguna-lab convert` again.")
        if not any(path.glob("*.safetensors*")) and (gguf := find_gguf(path)):
            return gguf
        if not (path / "config.json").exists():
            raise LagunaError(f"{path} is not a model: it has no manifest.json, config.json or GGUF file.")
    return path


def stored_spelling(name: str) -> str:
    """A hub id, in the letter case under which the models folder holds that model, if it does.

    The hub ignores letter case, except in a revision. A finished container is preferred, and then the case as given.
    """
    folder_name, revision = container_for(name).name.lower(), HubName.parse(name).revision
    spellings = []
    for folder in sorted(models_folder().glob("[!.]*/")):
        if folder.name.isascii() and folder.name.removesuffix(FAST_SUFFIX).lower() == folder_name:
            spelling = _with_letters_of(folder.name, name)
            if HubName.parse(spelling).revision == revision:
                spellings.append(spelling)
    return max(spellings, key=lambda each: (is_container(container_for(each)), each == name), default=name)


def _with_letters_of(folder_name: str, name: str) -> str:
    """`name` in the letter case of `folder_name`. The two have the same letters, and differ only in punctuation."""
    letters = iter(re.findall("[A-Za-z]", folder_name))
    return re.sub("[A-Za-z]", lambda _: next(letters), name)


def container_for(source: Path | str) -> Path:
    """The container's folder for a result of `locate`, whether or not it is converted yet."""
    if isinstance(source, str):
        return models_folder() / source.replace("/", "--").replace(":", "=")  # Windows allows no colon
    if is_container(source):
        return source
    if is_export(source):
        raise LagunaError(f"{source} is an ONNX export. Give the model that it was exported from.")
    # A checkpoint that has changed since it was converted gets a new container.
    name = source.resolve().name if source.is_dir() else stem_of(source)
    digest = hashlib.sha256(ascii((source.resolve(), stamps(source))).encode()).hexdigest()
    return models_folder() / f"{name.lstrip('.')[:60]}-{digest[:12]}"


def folder_for(name_or_path: str | os.PathLike[str], fast: bool = False) -> Path:
    """The folder that `load` opens: an export, or a container that may not exist yet."""
    if fast and (folder := fast_folder(name_or_path)):
        return folder
    found = locate(name_or_path)
    return found if isinstance(found, Path) and is_export(found) else container_for(found)


def fast_folder(name_or_path: str | os.PathLike[str]) -> Path | None:
    """Where a name's or a checkpoint's fast container is kept, whether or not it is made yet.

    None for what is opened as it is: a container's path, an export, or the name of a container that is fast already.
    """
    try:
        found = locate(name_or_path)
    except LagunaError:  # the name of a folder that was removed from the models folder, but whose fast one was not
        kept = models_folder() / f"{name_or_path}{FAST_SUFFIX}"
        if kept.parent == models_folder() and os.path.isdir(kept):
            return kept
        raise
    if isinstance(found, Path) and is_export(found):
        return None
    folder = container_for(found)
    if folder == found and (os.path.exists(user_path(name_or_path)) or Manifest.read(folder).fast):
        return None
    return folder.with_name(folder.name + FAST_SUFFIX)


def default_beside(fast: Path) -> Path:
    """The folder of the default container that a fast one belongs to."""
    return fast.with_name(fast.name.removesuffix(FAST_SUFFIX))


def stamps(source: Path | str) -> list[tuple[str, int, int]]:
    """Each file's name, size and modification time, which show whether a local checkpoint has changed."""
    files = [] if isinstance(source, str) else source_files(source)
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def source_files(source: Path) -> list[Path]:
    """The files of a checkpoint on disk."""
    files = parts_of(source)
    if source.is_dir():
        files = [path for path in sorted(source.iterdir()) if path.suffix in (".json", ".jinja", ".safetensors")]
    own = [path for path in files if path.exists()]
    return own + source_files(base) if (base := base_of(source)) else own
