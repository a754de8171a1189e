"""The download size and the disk space of a conversion, and the checks that it fits before it starts or resumes.

The disk holds the container's files that have been begun, each at its full size; the shard that is being converted and
the next one; and any tensors that are carried over from earlier shards.
"""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from laguna_lab.errors import LagunaError
from laguna_lab.system.files import free_disk_bytes
from laguna_lab.weights.checkpoints.checkpoint import SIDE_FILES
from laguna_lab.weights.hub.shards import TEMPORARY_SUFFIXES, LastUses, Shards
from .catalog import folder_bytes
from .folder_lock import WORK
from .jobs import ConversionJob
from .journal import Journal
from .manifest import DENSE_FILE, Manifest, data_bytes, weights_bytes
from .output import Output
from .precision import offer_smaller
from .sources import ModelSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Footprint:
    """The sizes of a conversion that do not depend on the precisions. With a manifest, they give its peak on disk."""

    download_bytes: int = 0
    temporary_bytes: list[int] = field(default_factory=lambda: [0])  # [stages]: shards and carried tensors
    first_stage: dict[str, int] = field(default_factory=dict)  # by file: the stage that creates it, by default 0
    text_bytes: int = 0  # the tokenizer and other text files, which are written last

    @classmethod
    def of(cls, jobs: list[ConversionJob], source: ModelSource, work: Path) -> "Footprint":
        """`work` is the folder that the source was opened with. Its small files stay there until the end."""
        shards, sizes = source.shards, source.shards.to_fetch()
        text_bytes = sum(path.stat().st_size for name in SIDE_FILES if (path := source.texts / name).exists())
        small = sum(path.stat().st_size for path in work.iterdir() if path.suffix not in TEMPORARY_SUFFIXES)
        temporary = [small + sum(sizes[stage : stage + 2]) for stage in range(shards.stages)]
        for tensor, last in carried_tensors(jobs, shards).items():
            for stage in range(shards.stage_of(tensor), last + 1):
                temporary[stage] += tensor.nbytes
        return cls(sum(sizes), temporary, {job.file: job.stage for job in reversed(jobs)}, text_bytes)

    def peak_bytes(self, manifest: Manifest, start: int = 0) -> int:
        """The most disk space used from stage `start` on, assuming that downloads run a whole shard ahead."""
        sizes = [(self.first_stage.get(name, 0), data_bytes(each)) for name, each in manifest.entries().items()]
        at_stage = [
            temporary + sum(size for first, size in sizes if first <= stage)
            for stage, temporary in enumerate(self.temporary_bytes)
        ]
        return max([*at_stage[start:], at_stage[-1] + self.text_bytes])


def carried_tensors(jobs: list[ConversionJob], shards: Shards) -> LastUses:
    tensors = ((tensor, job.stage) for job in jobs for tensor in job.tensors)
    return {tensor: stage for tensor, stage in tensors if shards.stage_of(tensor) < stage}


def can_resume(
    earlier: Journal, folders: list[Path], manifest: Manifest, jobs: list[ConversionJob], footprint: Footprint
) -> bool:
    """Do the files that the journal counts as written exist? If so, raise unless the rest fits the disk."""
    with closing(output := Output(folders, manifest.entries(), earlier)):
        if not all(map(output.exists, {job.file for job in jobs[: earlier.done]})):
            return False
        rest = [(output.path(name).parent, size) for name, size in output.sizes.items() if not output.exists(name)]
    rest.append((folders[0], _download_space(folders, manifest, footprint, earlier.stage)))
    for folder in folders:
        needed = sum(size for other, size in rest if other.stat().st_dev == folder.stat().st_dev)
        if needed > (free := free_disk_bytes(folder)):
            raise LagunaError(f"The rest needs {needed / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB free.")
    log.warning("Going on from %.0f%%.", 100 * earlier.done / len(jobs))
    return True


def place_files(folders: list[Path], manifest: Manifest, footprint: Footprint) -> dict[str, int]:
    """For each file, its index in `folders`. If there is no room, the error offers precisions that would fit."""

    def places(each: Manifest) -> dict[str, Path]:
        sizes = {name: data_bytes(tensors) for name, tensors in each.entries().items()}
        return place(folders, sizes, _download_space(folders, each, footprint))

    def fits(each: Manifest) -> bool:
        with suppress(NoRoom):
            return bool(places(each))
        return False

    try:
        return {name: folders.index(folder) for name, folder in places(manifest).items()}
    except NoRoom as error:
        raise NoRoom(f"{error}{offer_smaller(manifest, fits)}") from None


def _download_space(folders: list[Path], manifest: Manifest, footprint: Footprint, stage: int = 0) -> int:
    """The space that downloads still need in the first folder, beyond that of the finished container."""
    if not footprint.download_bytes:
        return 0
    if len(folders) == 1:  # shards can use the space of container files that do not exist yet
        beside = footprint.peak_bytes(manifest, stage) - weights_bytes(manifest)
    else:
        beside = max(footprint.temporary_bytes[stage:], default=0)
    return max(beside - folder_bytes(folders[0] / WORK), 0)


class NoRoom(LagunaError):
    """The error for a disk that cannot hold what is about to be written."""


def place(folders: list[Path], sizes: dict[str, int], download_bytes: int = 0) -> dict[str, Path]:
    """Choose a folder for each file: the first for the dense weights, then round-robin, skipping full drives."""
    drive = {folder: folder.stat().st_dev for folder in folders}
    free = {drive[folder]: free_disk_bytes(folder) for folder in folders}
    had, places = sum(free.values()), {}
    free[drive[folders[0]]] -= download_bytes
    for turn, (name, size) in enumerate(sizes.items()):
        choices = folders[:1] if name == DENSE_FILE else (folders * 2)[turn % len(folders) :]
        folder = next((folder for folder in choices if free[drive[folder]] >= size), None)
        if folder is None:
            where = f"{', '.join(map(str, folders))} {'has' if len(folders) == 1 else 'have'}"
            more = f" and its download {download_bytes / 1e9:.1f} GB meanwhile" if download_bytes else ""
            raise NoRoom(
                f"The container needs {sum(sizes.values()) / 1e9:.1f} GB{more}, but {where} {had / 1e9:.1f} GB free. "
                "Make room, or choose another drive (LAGUNA_LAB_MODELS moves the models folder)."
            )
        places[name] = folder
        free[drive[folder]] -= size
    return places
