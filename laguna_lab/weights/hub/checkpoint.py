"""Opens a hub model as a Checkpoint from its config and headers, so it is checked before any weight is downloaded."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.checkpoint import SIDE_FILES, Checkpoint
from laguna_lab.weights.checkpoints.encodings import SETTINGS_FILES
from laguna_lab.weights.checkpoints.gguf.header import GgufHeader, join_parts, parts_of, read_part
from laguna_lab.weights.checkpoints.gguf.reader import open_gguf
from laguna_lab.weights.checkpoints.gguf.text import write_text_files
from laguna_lab.weights.checkpoints.safetensors_file import parse_header
from laguna_lab.weights.checkpoints.safetensors_folder import INDEX, CheckpointConfig
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from .names import HubName, choose_gguf, gguf_models
from .repository import Repository
from .shards import write_whole

GGUF_READ_BYTES = 4 << 20  # a GGUF header does not state its length, which the vocabulary makes a few megabytes


def open_on_hub(name: HubName, repository: Repository, folder: Path) -> tuple[Checkpoint, list[str]]:
    """The checkpoint, and the files that hold its weights. Its text files are written into `folder`."""
    has_safetensors = "config.json" in repository.files and any(f.endswith(".safetensors") for f in repository.files)
    if name.quant or not has_safetensors:
        repository.list_files(recursive=True)
        sizes = {file: listed.nbytes for file, listed in repository.files.items()}
        if name.quant or gguf_models(sizes):
            return _open_gguf(name, repository, choose_gguf(name, sizes), folder)
        if "config.json" not in repository.files:
            raise LagunaError(f"{name} has no config.json, and no GGUF file.")
    return _open_safetensors(name, repository, folder)


def _open_safetensors(name: HubName, repository: Repository, folder: Path) -> tuple[Checkpoint, list[str]]:
    def header(file: str) -> dict[str, TensorInfo]:
        return parse_header(repository.open(file), where / file, repository.files[file].nbytes)

    where = Path(repository.name)
    for file in (*SIDE_FILES, *SETTINGS_FILES, INDEX):
        if file in repository.files and not (folder / file).exists():
            write_whole(folder / file, [repository.text(file)])
    config = CheckpointConfig(folder / "config.json", where / "config.json")
    files = config.shard_names(repository.files)
    with ThreadPoolExecutor(8) as pool:
        try:
            headers = list(pool.map(header, files))
        except BaseException:
            repository.retry_policy.close()  # or the pool would wait for threads that wait for the hub
            raise
    needed = [file for file, tensors in zip(files, headers, strict=True) if any(map(config.needs, tensors))]
    return config.checkpoint(headers, str(name)), needed


def _open_gguf(name: HubName, repository: Repository, first: str, folder: Path) -> tuple[Checkpoint, list[str]]:
    def file_of(path: Path) -> str:
        return path.relative_to(repository.name).as_posix()

    def read(path: Path) -> GgufHeader | None:
        if not (listed := repository.files.get(file_of(path))):
            return None
        return read_part(repository.open(file_of(path), GGUF_READ_BYTES), path, listed.nbytes)

    def fetch(tensor: TensorInfo, start: int = 0, stop: int | None = None) -> np.ndarray:
        data = repository.read(file_of(tensor.path), tensor.offset, tensor.offset + tensor.nbytes)
        return np.frombuffer(data, np.uint8).reshape(tensor.shape[0], -1)[start:stop]

    header = replace(join_parts(Path(repository.name, first), read), fetch=fetch)
    checkpoint = replace(open_gguf(header), name=str(name))
    write_text_files(header, folder)
    return checkpoint, [str(part) for part in parts_of(PurePosixPath(first))]
