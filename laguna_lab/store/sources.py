"""Opens whatever `locate` found, for a conversion or a plan. Headers are read and checked; weights are not."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.gguf.header import read_header
from ..checkpoints.gguf.reader import open_gguf
from ..checkpoints.gguf.text import write_text_files
from ..checkpoints.hub import Repository, Unreachable, cached_snapshot
from ..checkpoints.safetensors_folder import open_folder
from ..checkpoints.shards import HubShards, Shards
from ..errors import LagunaError, reading

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    """A model that is open for conversion: its checkpoint, its text files, and the shards that hold its bytes."""

    checkpoint: Checkpoint
    texts: Path  # the folder with its tokenizer, chat template and generation defaults
    revision: str | None = None
    shards: Shards = field(default_factory=Shards)


def open_source(found: Path | str, work: Path, revision: str | None = None) -> ModelSource:
    """`work` is a folder of our own, for what is downloaded or rebuilt."""
    if isinstance(found, Path):
        with reading(found):
            if found.is_dir():
                return ModelSource(open_folder(found), found)
            checkpoint = open_gguf(header := read_header(found))
        write_text_files(header, work)
        return ModelSource(checkpoint, work)
    try:
        repository = Repository(found, revision)
    except Unreachable:
        if snapshot := cached_snapshot(found):
            with suppress(LagunaError, OSError):  # it may hold the config alone
                checkpoint = replace(open_folder(snapshot), name=found)
                log.warning("The hub cannot be reached, so %s is taken from %s.", found, snapshot)
                return ModelSource(checkpoint, snapshot, snapshot.name)
        raise
    shards = HubShards(repository, work)
    return ModelSource(shards.checkpoint, work, repository.revision, shards)
