"""The disk's part of a plan: the download, the final size and the peak, against the room that there is."""

import os
from pathlib import Path
from typing import Any

from laguna_lab.system.files import free_disk_bytes
from laguna_lab.weights.container.footprint import weights_bytes
from laguna_lab.weights.container.library import models_folder
from laguna_lab.weights.container.preview import Preview
from laguna_lab.weights.container.smaller import offer_smaller
from .choices import fits_memory


def nearest_folder(model: Preview, chosen: Path | None) -> Path:
    """One that exists, on the drive where the model is kept or would be."""
    folder = model.container.folder if model.container else (chosen or models_folder()).absolute()
    return next(each for each in (folder, *folder.parents) if os.path.isdir(each))


def disk_room(model: Preview, chosen: Path | None = None) -> int:
    """The bytes that a conversion may use: those that are free, and those that an unfinished one holds."""
    return free_disk_bytes(nearest_folder(model, chosen)) + (0 if chosen else model.had_bytes)


def disk_report(model: Preview, ram: int, chosen: Path | None = None) -> dict[str, Any]:
    """`chosen` is a folder to keep it in, other than the models folder. What is offered must fit `ram` too."""
    manifest, footprint, free = model.manifest, model.footprint, free_disk_bytes(nearest_folder(model, chosen))
    peak, room = footprint.peak_bytes(manifest), disk_room(model, chosen)
    advice = None
    if not model.container and peak > room:
        advice = f"The disk is {(peak - room) / 1e9:.1f} GB short. LAGUNA_LAB_MODELS moves the models folder."
        advice += offer_smaller(manifest, lambda each: footprint.peak_bytes(each) <= room and fits_memory(each, ram))
    return {
        "on_disk": model.container is not None,
        "revision": manifest.source.get("revision"),
        "download_bytes": footprint.download_bytes,
        "disk_bytes": weights_bytes(manifest),
        "peak_disk_bytes": peak,
        "disk_free_bytes": free,
        "disk_advice": advice,
        "estimate": model.estimate,
    }
