"""A model as it is on disk, or as it would be once converted. No weights are fetched or read for this."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from laguna_lab.errors import LagunaError, reading, user_path
from laguna_lab.spec import ModelSpec
from laguna_lab.weights.checkpoints.gguf.header import is_gguf
from laguna_lab.weights.checkpoints.safetensors_folder import read_shape
from laguna_lab.weights.checkpoints.shapes import SHAPES, SHARD_BYTES, UNROUNDED_LAYERS, published_bytes, shape_spec
from laguna_lab.weights.hub.names import HubName
from laguna_lab.weights.hub.repository import cached_snapshot
from laguna_lab.weights.hub.retries import Unreachable
from .catalog import folder_bytes
from .container import Container
from .footprint import Footprint
from .jobs import list_jobs
from .library import container_for, locate
from .manifest import Manifest, is_container
from .precision import AS_FOUND, Choice, choose_precision
from .sources import open_source


@dataclass(frozen=True)
class Preview:
    """All that is known of a model without its weights."""

    manifest: Manifest
    footprint: Footprint  # of its conversion; empty for a container
    container: Container | None = None
    texts: Path | None = None  # the folder with its tokenizer, chat template and generation defaults
    folder: Path | None = None  # where `load` keeps its container
    estimate: str | None = None  # if the real files were unreachable: what the sizes are estimated from, and why

    @property
    def had_bytes(self) -> int:
        """The bytes that an unfinished conversion has already written."""
        return folder_bytes(self.folder) if self.folder and not is_container(self.folder) else 0


@contextmanager
def preview(name: str, choice: Choice = AS_FOUND, drives: Sequence[Path] = ()) -> Iterator[Preview]:
    """`name` may also be a config.json. `texts` lasts only until the block ends."""
    with tempfile.TemporaryDirectory() as work:
        with reading(name):
            seen = _preview(name, choice, drives, Path(work))
        yield seen


@contextmanager
def preview_if_reachable(name: str, choice: Choice = AS_FOUND) -> Iterator[Preview | None]:
    """For checks before a download. None if the model's files are unreachable now; the download may still succeed."""
    with ExitStack() as stack:
        try:
            seen = stack.enter_context(preview(name, choice))
        except Unreachable:
            seen = None
        yield seen if seen and not seen.estimate else None


def _preview(name: str, choice: Choice, drives: Sequence[Path], work: Path) -> Preview:
    if (path := user_path(name)).is_file() and not is_gguf(path):
        return _from_config(name, path, choice)
    folder = container_for(found := locate(name))
    if is_container(folder) and choice == AS_FOUND:
        container = Container(folder, drives)
        return Preview(container.manifest, Footprint(), container, folder, folder)
    if folder == found:
        raise LagunaError(f"{folder} is a container, whose precision is fixed. Leave out --experts and the like.")
    if isinstance(found, Path):
        if found.is_dir() and not any(found.glob("*.safetensors")):
            return _from_config(name, found / "config.json", choice)
        return replace(_from_files(name, found, choice, work), folder=folder)
    try:
        return replace(_from_files(name, found, choice, work), folder=folder)
    except LagunaError as error:
        snapshot = cached_snapshot(HubName.parse(found))
        if name.lower() in SHAPES:
            seen = _from_shape(name, choice)
        elif isinstance(error, Unreachable) and snapshot and (snapshot / "config.json").exists():
            seen = _from_config(name, snapshot / "config.json", choice)
        else:
            raise
        return replace(seen, folder=folder, estimate=f"{seen.estimate} Its files could not be seen: {error}")


def _from_files(name: str, found: Path | str, choice: Choice, work: Path) -> Preview:
    source = open_source(found, work, patient=False)
    with closing(source.shards):
        checkpoint, origin = source.checkpoint, {"name": name, "revision": source.revision}
        manifest = Manifest(checkpoint.spec, choose_precision(checkpoint.spec, choice, checkpoint.parts), origin, {})
        jobs = list_jobs(checkpoint, manifest, source.shards.stage_of) if source.shards.stages > 1 else []
        return Preview(manifest, Footprint.of(jobs, source, work), texts=source.texts)


def _from_config(name: str, config: Path, choice: Choice) -> Preview:
    estimate = "These sizes are estimated from the config alone, as if nothing were quantized, and omit any download."
    return Preview(
        unquantized_manifest(name, read_shape(config), choice), Footprint(), texts=config.parent, estimate=estimate
    )


def _from_shape(name: str, choice: Choice) -> Preview:
    if not choice.experts:  # a conversion gives int8 to experts that the publisher left unquantized
        spared = {f"layers.{layer}.experts": "int8" for layer in UNROUNDED_LAYERS.get(name.lower(), ())}
        choice = replace(choice, patterns={**spared, **choice.patterns})
    footprint = Footprint(published_bytes(name), [2 * SHARD_BYTES])
    return Preview(shape_manifest(name, choice), footprint, estimate="These sizes are estimated from its shape.")


def shape_manifest(name: str, choice: Choice = AS_FOUND) -> Manifest:
    """The manifest of a known large model, such as "laguna-s", from its shape alone. The hub is not asked."""
    return unquantized_manifest(name, shape_spec(name), choice)


def unquantized_manifest(name: str, spec: ModelSpec, choice: Choice) -> Manifest:
    """The manifest that an unquantized checkpoint with this spec would get."""
    return Manifest(spec, choose_precision(spec, choice), {"name": name}, {})
