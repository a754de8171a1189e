"""The models that are on this disk."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.bundled import BUNDLED, NANO
from ..checkpoints.hub import SHORT_NAMES
from ..errors import LagunaError
from ..onnx_backend.export_folder import Export
from ..store.catalog import folder_bytes, list_models
from ..store.library import container_for, is_export, locate
from ..store.manifest import Manifest, is_container


class ListedModel(NamedTuple):
    """A row of the Models tab."""

    name: str  # what `load` opens it by
    title: str
    backend: str  # or why it does not load
    nbytes: int
    folder: Path  # resolved


def catalog(also: Iterable[str] = ()) -> list[ListedModel]:
    """nano, the models folder, and those of `also` that are ready to load."""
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


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.{0 if nbytes >= 1e7 else 1}f} MB"
