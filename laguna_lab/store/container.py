"""Opens a container, and checks every file against the manifest before a kernel can see any of it."""

from pathlib import Path

import numpy as np

from ..checkpoints.hub import SIDE_FILES
from ..checkpoints.safetensors_file import TensorInfo, open_raw, read_header, read_into
from ..errors import LagunaError
from ..kernels.memory import map_memory
from .manifest import DENSE_FILE, PAGE, Entries, Manifest, experts_file


class Container:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self._tensors = {name: self._check(name, entries) for name, entries in self.manifest.entries().items()}
        for name in SIDE_FILES:
            if name in self.manifest.files and not (folder / name).is_file():
                raise LagunaError(f"{folder / name} is missing. Convert the model again.")

    def _check(self, file: str, entries: Entries) -> dict[str, TensorInfo]:
        path = self.folder / file
        tensors = read_header(path)
        for name, (dtype, shape) in entries.items():
            if name not in tensors:
                raise LagunaError(f"Tensor {name} is missing from {path}. Convert the model again.")
            tensor = tensors[name]
            if (tensor.dtype, tensor.shape) != (dtype, shape):
                found = f"{tensor.dtype} {list(tensor.shape)}"
                raise LagunaError(f"Tensor {name} in {path} is {found}; the manifest calls for {dtype} {list(shape)}.")
            if tensor.offset % (4 if file == DENSE_FILE else PAGE):
                raise LagunaError(f"Tensor {name} in {path} is not aligned. Convert the model again.")
        return {name: tensors[name] for name in entries}

    @property
    def dense_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors[DENSE_FILE].values())

    def read_dense(self) -> dict[str, np.ndarray]:
        """All that stays in memory: matrices as uint8 tiles, vectors as float32."""
        memory = np.frombuffer(map_memory(self.dense_bytes), np.uint8)
        arrays = {}
        with open_raw(self.folder / DENSE_FILE) as file:
            for name, tensor in self._tensors[DENSE_FILE].items():
                data, memory = memory[: tensor.nbytes], memory[tensor.nbytes :]
                read_into(file, tensor.offset, data)
                arrays[name] = data.view(np.float32) if tensor.dtype == "F32" else data.reshape(tensor.shape)
        return arrays

    def experts(self, layer: int) -> TensorInfo:
        """Where a layer's records lie: uint8 [experts, record bytes]."""
        return self._tensors[experts_file(layer)]["experts"]
