"""Checks every byte of a container against the checksums in its manifest."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ..checkpoints.files import SIDE_FILES
from ..errors import LagunaError
from ..system.direct_io import DiskFile
from .container import all_folders
from .manifest import DENSE_FILE, MANIFEST, Manifest
from .progress import progress_bar


def verify(folder: Path, drives: Sequence[Path] = ()) -> int:
    """Returns how many files are sound, copies included, or raises an error that names each one that is not."""
    manifest = Manifest.read(folder)
    faults = [] if Manifest.is_intact(folder) else [f"{folder / MANIFEST} is damaged, or was edited."]
    folders, paths = all_folders(folder, manifest, drives), []
    for name in [*manifest.entries(), *(name for name in SIDE_FILES if name in manifest.files)]:
        places = [folder] if name in (DENSE_FILE, *SIDE_FILES) else folders
        found = [place / name for place in places if os.path.isfile(place / name)]
        paths += found
        if not found:
            faults.append(f"{name} is missing from {', '.join(map(str, places))}.")
    faults += [f"{drive} is not a folder." for drive in drives if not os.path.isdir(drive)]

    with progress_bar("Verifying", sum(path.stat().st_size for path in paths)) as advance:
        for path in paths:
            try:
                with closing(DiskFile(path)) as file:
                    if file.sha256(advance) != manifest.checksum(path.name):
                        faults.append(f"{path} is damaged: it does not match its checksum.")
            except LagunaError as error:
                faults.append(str(error))
    if faults:
        raise LagunaError(" ".join([*faults, "Restore from a copy, or convert the model again."]))
    return len(paths) + 1
