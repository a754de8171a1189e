"""The checks that a conversion fits the disk, before it starts and before it goes on."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from .catalog import folder_bytes
from .folder_lock import WORK
from .footprint import Footprint, weights_bytes
from .jobs import ConversionJob
from .journal import Journal
from .manifest import Manifest, data_bytes
from .output import Output
from .smaller import offer_smaller
from .writer import NoRoom, check_room, place

log = logging.getLogger(__name__)


def can_go_on(
    earlier: Journal, folders: list[Path], manifest: Manifest, jobs: list[ConversionJob], footprint: Footprint
) -> bool:
    """Are the files there that the journal counts on? If so, there must be room for the rest."""
    with closing(output := Output(folders, manifest.entries(), earlier)):
        if not all(map(output.exists, {job.file for job in jobs[: earlier.done]})):
            return False
        rest = [(output.path(name).parent, size) for name, size in output.sizes.items() if not output.exists(name)]
    check_room([*rest, (folders[0], _bytes_beside(folders, manifest, footprint, earlier.stage))])
    log.warning("Going on from %.0f%%.", 100 * earlier.done / len(jobs))
    return True


def place_files(folders: list[Path], manifest: Manifest, footprint: Footprint) -> dict[str, int]:
    """The number of each file's folder. If there is no room, the error offers precisions for which there is."""

    def places(each: Manifest) -> dict[str, Path]:
        sizes = {name: data_bytes(tensors) for name, tensors in each.entries().items()}
        return place(folders, sizes, _bytes_beside(folders, each, footprint))

    def fits(each: Manifest) -> bool:
        with suppress(NoRoom):
            return bool(places(each))
        return False

    try:
        return {name: folders.index(folder) for name, folder in places(manifest).items()}
    except NoRoom as error:
        raise NoRoom(f"{error}{offer_smaller(manifest, fits)}") from None


def _bytes_beside(folders: list[Path], manifest: Manifest, footprint: Footprint, stage: int = 0) -> int:
    """The room that the first folder needs for downloads, beyond the finished container and what it holds of them."""
    if not footprint.download_bytes:
        return 0
    if len(folders) == 1:  # shards may lie where the container's last files will be
        beside = footprint.peak_bytes(manifest, stage) - weights_bytes(manifest)
    else:
        beside = max(footprint.passing_bytes[stage:], default=0)
    return max(beside - folder_bytes(folders[0] / WORK), 0)
