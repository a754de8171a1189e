"""The user's cache folder of converted models, and what a name or a path refers to."""

import hashlib
import os
from importlib import resources
from pathlib import Path

import platformdirs

from ..checkpoints.hub import NANO, hub_id
from ..errors import LagunaError
from .manifest import UNFINISHED, Manifest, is_container

EXPORT_MANIFEST, EXPORT_JOURNAL = "export.json", ".exporting"


def is_export(folder: Path) -> bool:
    """As with containers, a checkpoint may have a file of the same name."""
    return (folder / EXPORT_MANIFEST).is_file() and not is_container(folder) and not any(folder.glob("model*"))


def models_folder() -> Path:
    chosen = os.environ.get("LAGUNA_LAB_MODELS")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("laguna-lab", False) / "models"


def profile_path(manifest: Manifest) -> Path:
    """Not in the container, which may be read-only or shared. Copies of a container share one profile."""
    return models_folder() / ".profiles" / f"{manifest.identity}.json"


def prefixes_folder() -> Path:
    return models_folder() / ".prefixes"


def locate(name_or_path: str | os.PathLike[str]) -> Path | str:
    """A folder that holds a container, an export or a checkpoint, or else a hub id. A folder wins over a name."""
    if not isinstance(name_or_path, str | os.PathLike) or not os.fspath(name_or_path):
        raise LagunaError(f"A model is named by a folder, a hub id or a short name, not by {name_or_path!r}.")
    path = Path(os.path.expanduser(name_or_path))
    if isinstance(name_or_path, str) and name_or_path.lower() == NANO and not os.path.exists(path):
        path = Path(str(resources.files("laguna_lab.data"))) / NANO
    if not os.path.exists(path):
        if isinstance(name_or_path, str):
            return hub_id(name_or_path)
        raise LagunaError(f"There is no folder {path}.")
    if not path.is_dir():
        raise LagunaError(f"{path} is a file. Give the folder that holds a model's config.json and safetensors.")
    if not is_container(path) and not is_export(path):
        if (path / EXPORT_JOURNAL).exists():
            raise LagunaError(f"The export into {path} did not finish. The same laguna-export command goes on with it.")
        if (path / UNFINISHED).exists():
            raise LagunaError(f"The conversion into {path} did not finish. Run `laguna-lab convert` again.")
        if not (path / "config.json").exists():
            raise LagunaError(f"{path} is not a model: it has neither a manifest.json nor a config.json.")
    return path


def container_for(source: Path | str) -> Path:
    """Where the container of what `locate` found is, or will be once it is converted."""
    if isinstance(source, str):
        return models_folder() / source.replace("/", "--")
    if is_container(source):
        return source
    if is_export(source):
        raise LagunaError(f"{source} is an ONNX export. Give the model that it was exported from.")
    # A checkpoint that has changed since it was converted gets a new container.
    source = source.resolve()
    files = [path for path in sorted(source.iterdir()) if path.suffix in (".json", ".jinja", ".safetensors")]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    return models_folder() / f"{source.name}-{hashlib.sha256(ascii((source, stamps)).encode()).hexdigest()[:12]}"
