"""The models that are on this disk."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from laguna_lab.api import Model
from laguna_lab.backends.onnx.dependents import dependent_exports
from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.bundled import BUNDLED, NANO
from laguna_lab.weights.container.catalog import folder_bytes, list_models
from laguna_lab.weights.container.library import container_for, is_export, locate, models_folder
from laguna_lab.weights.container.manifest import Manifest, is_container
from laguna_lab.weights.hub.names import SHORT_NAMES


class ListedModel(NamedTuple):
    """A row of the Models tab."""

    name: str  # to pass to `load`
    title: str
    backend: str  # or why it does not load
    nbytes: int
    folder: Path  # resolved


def catalog(also: Iterable[str] = ()) -> list[ListedModel]:
    """nano, the models in the models folder, and the models in `also` that are ready to load."""
    found: dict[Path, ListedModel] = {}
    kept = list_models()
    for name in (*BUNDLED, *SHORT_NAMES, *also, *(each.name for each in kept)):  # a model is listed by its first name
        with suppress(LagunaError, OSError):
            source = locate(name)
            if isinstance(source, Path) and is_export(source):
                export = Export.read(folder := source)
                title, backend = folder.name, f"onnx {export.target.name}, {export.experts} experts"
            elif is_container(folder := container_for(source)):
                manifest = Manifest.read(folder)
                title, backend = manifest.name, f"numba ({', '.join(sorted(manifest.formats))})"
                title += " (fast)" * manifest.fast
                if any(title == each.title for each in found.values()):
                    title += f" ({folder.name})"
            elif name == NANO:
                folder, title, backend = Path(source), NANO, "numba"
            else:
                continue
            found.setdefault(
                folder.resolve(), ListedModel(name, title, backend, folder_bytes(folder), folder.resolve())
            )
    rest = (each for each in kept if each.state in ("unfinished", "damaged"))
    return [*found.values(), *(ListedModel(m.name, m.name, m.state, m.nbytes, m.folder.resolve()) for m in rest)]


def folders_in_use(model: Model | None) -> set[Path]:
    """The loaded model's folder, resolved, and that of the container which holds its experts."""
    if not model:
        return set()
    folder = model.folder.resolve()
    containers = models_folder().glob("[!.]*/") if is_export(folder) else ()
    return {folder, *(each.resolve() for each in containers if folder in dependent_exports(each))}
