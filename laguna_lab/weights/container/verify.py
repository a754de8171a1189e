"""Checks every byte of a container against the checksums in its manifest."""

import os
from collections.abc import Sequence
from pathlib import Path

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.checkpoint import SIDE_FILES
from .checksums import hash_file
from .container import all_folders
from .manifest import Manifest
from .progress import progress_bar


def verify(folder: Path, drives: Sequence[Path] = ()) -> int:
    """Returns the number of files checked, copies included. The error names every damaged or missing file."""
    manifest = Manifest.read(folder)
    folders, paths, faults = all_folders(folder, manifest, drives), [], []
    for name in [*manifest.entries(), *(name for name in SIDE_FILES if name in manifest.files)]:
        found = [place / name for place in folders if os.path.isfile(place / name)]
        paths += found
        if not found:
            faults.append(f"{name} is missing from {', '.join(map(str, folders))}.")
    faults += [f"{drive} is not a folder." for drive in drives if not os.path.isdir(drive)]

    with progress_bar("Verifying", sum(path.stat().st_size for path in paths)) as advance:
        for path in paths:
            try:
                if hash_file(path, advance=advance)["sha256"] != manifest.checksum(path.name):
                    faults.append(f"{path} is damaged: it does not match its checksum.")
            except LagunaError as error:
                faults.append(str(error))
    if faults:
        raise LagunaError(" ".join([*faults, "Restore from a copy, or convert the model again."]))
    return len(paths) + 1
