"""Opens a container, and checks every file against the manifest before a kernel can see any of it."""

import logging
import os
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.files import SIDE_FILES
from ..checkpoints.safetensors_file import read_header
from ..checkpoints.tensors import TensorInfo
from ..errors import LagunaError, user_path
from ..kernels.tiles import round_up
from ..system.direct_io import DiskFile
from ..system.memory import mapped_zeros
from .manifest import DENSE_FILE, MANIFEST, PAGE, Entries, Manifest, Part, experts_file

log = logging.getLogger(__name__)


def folder_list(drives: Any) -> list[Path]:
    """What a user gave as `drives`: one folder, or several."""
    folders = [drives] if isinstance(drives, str | os.PathLike) else drives or []
    if not isinstance(folders, list | tuple) or not all(isinstance(f, str | os.PathLike) and f for f in folders):
        raise LagunaError(f"drives must be a list of folders, not {reprlib.repr(drives)}.")
    return [user_path(folder) for folder in folders]


def all_folders(folder: Path, manifest: Manifest, drives: Sequence[Path]) -> list[Path]:
    """The container's own folder, those that the user names, and those that it was spread over. Each comes once."""
    folders: dict[str, Path] = {}
    for each in (folder, *drives, *map(Path, manifest.drives)):
        folders.setdefault(os.path.realpath(each), each)
    return list(folders.values())


class Container:
    """A converted model on disk, whose files' headers have been checked against its manifest."""

    def __init__(self, folder: Path, drives: Sequence[Path] = (), layers: range | None = None) -> None:
        """A file of experts may lie in the container's folder, in any of `drives`, or in several of them.

        With `layers`, it needs only their experts files, the dense weights and the manifest.
        """
        self.folder, whole = folder, Manifest.read(folder)
        self.manifest = whole if layers is None else Part.of(whole, layers)
        entries = self.manifest.entries()
        self.dense = _check(folder / DENSE_FILE, entries.pop(DENSE_FILE))
        for name in SIDE_FILES if layers is None else ():
            if name in self.manifest.files and not (folder / name).is_file():
                raise LagunaError(f"{folder / name} is missing. Convert the model again.")

        folders = all_folders(folder, self.manifest, drives)
        for other in folders[1:]:
            self._check_drive(other)
        self._experts = {name: _find_copies(folders, name, wanted) for name, wanted in entries.items()}
        used = {os.path.realpath(copy.path.parent) for copies in self._experts.values() for copy in copies}
        for drive in drives:
            if os.path.realpath(drive) not in used:
                log.warning("%s holds no usable experts of this model. Going on without it.", drive)

    def _check_drive(self, drive: Path) -> None:
        try:
            theirs = Manifest.read(drive)
        except LagunaError:  # files that were moved by hand have no manifest beside them
            return
        if theirs.identity != self.manifest.identity:
            raise LagunaError(f"{drive} is not a copy of {self.folder}: its {MANIFEST} is that of another model.")

    def read_dense(
        self, direct: bool = True, names: Iterable[str] | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """All that stays in memory, or `names`: one block, and in it matrices as uint8 tiles and vectors as float32."""
        tensors = {name: self.dense[name] for name in (self.dense if names is None else names)}
        runs: list[list[int]] = []  # of neighbours: the first byte in the file, the end, and the place in the block
        places, size = {}, 0
        for name, tensor in sorted(tensors.items(), key=lambda pair: pair[1].offset):
            if not runs or tensor.offset > runs[-1][1]:
                runs.append([tensor.offset // PAGE * PAGE, 0, size])  # direct I/O reads whole pages
            first, end, place = runs[-1]
            runs[-1][1] = end = max(end, tensor.offset + tensor.nbytes)
            places[name], size = place + tensor.offset - first, place + round_up(end - first, PAGE)
        memory = mapped_zeros((size,))
        with closing(DiskFile(self.folder / DENSE_FILE, direct)) as file:
            for first, end, place in runs:
                file.read(first, memory[place : place + round_up(end - first, PAGE)], end - first)
        return memory, {name: _shaped(memory[places[name] :], tensor) for name, tensor in tensors.items()}

    def experts(self, layer: int) -> list[TensorInfo]:
        """Where each copy of a layer's records lies: uint8 [experts, record bytes]."""
        return self._experts[experts_file(layer)]


def _shaped(memory: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    data = memory[: tensor.nbytes]
    return data.view(np.float32) if tensor.dtype == "F32" else data.reshape(tensor.shape)


def _check(path: Path, entries: Entries) -> dict[str, TensorInfo]:
    tensors = read_header(path)
    for name, (dtype, shape) in entries.items():
        if name not in tensors:
            raise LagunaError(f"Tensor {name} is missing from {path}. Convert the model again.")
        tensor = tensors[name]
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise LagunaError(f"Tensor {name} in {path} is {found}; the manifest calls for {dtype} {list(shape)}.")
        if tensor.offset % (4 if path.name == DENSE_FILE else PAGE):
            raise LagunaError(f"Tensor {name} in {path} is not aligned. Convert the model again.")
    return {name: tensors[name] for name in entries}


def _find_copies(folders: list[Path], name: str, entries: Entries) -> list[TensorInfo]:
    paths = [folder / name for folder in folders if os.path.exists(folder / name)]
    if not paths:
        raise LagunaError(
            f"{name} is missing from {', '.join(map(str, folders))}. If it is on another drive, give that folder "
            "with --drive; if not, convert the model again."
        )
    copies, samples, errors = [], [], []
    for path in paths:
        try:
            tensor = _check(path, entries)["experts"]
            samples.append(_sample(tensor) if len(paths) > 1 else b"")
            copies.append(tensor)
        except LagunaError as error:
            errors.append(error)
    if not copies:
        raise errors[0]
    for copy, sample in zip(copies, samples, strict=True):
        if sample != samples[0]:
            raise LagunaError(
                f"{copy.path} is not a copy of {copies[0].path}. `laguna-lab verify` tells which is right."
            )
    for why in errors:
        log.warning("Using the copy in %s. %s", copies[0].path.parent, why)
    return copies


def _sample(tensor: TensorInfo) -> bytes:
    """The first page of the first and of the last expert: enough to tell two models of one shape apart."""
    pages = mapped_zeros((2, PAGE))
    with closing(DiskFile(tensor.path)) as file:
        file.read(tensor.offset, pages[0])
        file.read(tensor.offset + tensor.nbytes - tensor.shape[1], pages[1])
    return pages.tobytes()
