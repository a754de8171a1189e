"""Opens whatever `locate` found, for a conversion or a plan. Headers are read and checked; weights are not."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from laguna_lab.errors import LagunaError, reading
from laguna_lab.weights.checkpoints.bundled import base_of
from laguna_lab.weights.checkpoints.checkpoint import Checkpoint
from laguna_lab.weights.checkpoints.gguf.header import read_header
from laguna_lab.weights.checkpoints.gguf.reader import open_gguf
from laguna_lab.weights.checkpoints.gguf.text import write_text_files
from laguna_lab.weights.checkpoints.safetensors_folder import open_folder
from laguna_lab.weights.hub import retries
from laguna_lab.weights.hub.checkpoint import open_on_hub
from laguna_lab.weights.hub.names import HubName, choose_gguf
from laguna_lab.weights.hub.repository import Repository, cached_snapshot
from laguna_lab.weights.hub.shards import HubShards, Shards
from .as_checkpoint import ContainerShards, checkpoint_of
from .container import Container
from .library import source_files
from .manifest import CURE, is_container
from .verify import sound_text_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model that is open for conversion: its checkpoint, its text files, and the shards that hold its bytes."""

    checkpoint: Checkpoint
    texts: Path  # the folder with its tokenizer, chat template and generation defaults
    revision: str | None
    shards: Shards
    parent: ContainerShards | None = None  # the same object as `shards`, if the source is a container


def open_source(
    found: Path | str, work: Path, commit: str | None = None, *, patient: bool = True, drives: Sequence[Path] = ()
) -> ModelSource:
    """`work` takes downloads and rebuilt text files. If `patient`, an outage of the hub is waited out for hours.

    `drives` may hold files of a source that is a container.
    """
    if isinstance(found, Path):
        return _open_container(found, drives) if is_container(found) else _open_path(found, work)
    name = HubName.parse(found)
    seconds = retries.DOWNLOAD_RETRY_SECONDS if patient else retries.QUERY_RETRY_SECONDS
    snapshot = cached_snapshot(name._replace(revision=commit or name.revision))
    try:
        repository = Repository(
            name, retries.RetryPolicy(retries.OFFLINE_RETRY_SECONDS if snapshot else seconds), commit
        )
    except retries.Unreachable:
        if not snapshot:
            raise
        with suppress(LagunaError, OSError):  # the cache may hold only the config
            source = _open_snapshot(name, snapshot, work)
            log.warning("The hub cannot be reached, so %s is taken from %s.", found, snapshot)
            return source
        repository = Repository(name, retries.RetryPolicy(seconds), commit)
    repository.retry_policy.seconds = seconds
    checkpoint, files = open_on_hub(name, repository, work)
    return ModelSource(checkpoint, work, repository.revision, HubShards(repository, files, work))


def _open_container(folder: Path, drives: Sequence[Path]) -> ModelSource:
    with reading(folder):
        manifest = (container := Container(folder, drives)).manifest
        texts = sound_text_folder(container.folders, manifest.files, CURE)
    revision = manifest.source.get("revision")
    revision = revision if isinstance(revision, str) else None
    return ModelSource(checkpoint_of(manifest, folder), texts, revision, shards := ContainerShards(container), shards)


def _open_path(path: Path, work: Path, is_snapshot: bool = False) -> ModelSource:
    """Text files are verified only in a hub snapshot, since people edit the ones in their own folders."""
    with reading(path):
        files = source_files(path)
        weights = [file for file in files if file.suffix not in (".json", ".jinja")]
        shards = Shards(files, downloaded=files if is_snapshot else weights)
        if path.is_dir():
            return ModelSource(open_folder(path), base_of(path) or path, None, shards)
        checkpoint = open_gguf(header := read_header(path))
    write_text_files(header, work)
    return ModelSource(checkpoint, work, None, shards)


def _open_snapshot(name: HubName, snapshot: Path, work: Path) -> ModelSource:
    """Open from Hugging Face's cache. That has only the GGUF files that were fetched, so a quant must be named."""
    path = snapshot
    if name.quant:
        sizes = {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in snapshot.rglob("*.gguf")}
        path = snapshot / choose_gguf(name, sizes)
    source = _open_path(path, work, is_snapshot=True)
    return replace(source, checkpoint=replace(source.checkpoint, name=str(name)), revision=snapshot.name)
