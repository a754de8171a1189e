"""A folder of Hugging Face safetensors, checked against its config before any weight is read."""

import math
import reprlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import LagunaError
from ..spec import ModelSpec
from .families import spec_from_config
from .files import read_json
from .names import Source, dense_sources, expert_sources
from .safetensors_file import TensorInfo, open_raw, read_header, read_into

INDEX = "model.safetensors.index.json"
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def read_shape(config_path: Path) -> ModelSpec:
    """The spec that a config describes, whatever form its weights have."""
    config = read_json(config_path)
    try:
        return spec_from_config(config)
    except LagunaError as error:
        raise LagunaError(f"{config_path}: {error}") from error


def read_spec(config_path: Path) -> ModelSpec:
    """The spec of a checkpoint whose weights we can convert."""
    if read_json(config_path).get("quantization_config"):
        raise LagunaError(f"{config_path}: This checkpoint is already quantized. Use its BF16, F16 or F32 release.")
    return read_shape(config_path)


def shard_names(index: dict[str, Any]) -> list[str]:
    """The files that an index lists, which must lie beside it."""
    files = index.get("weight_map")
    if not isinstance(files, dict) or not files:
        raise LagunaError(f"{INDEX} has no weight_map.")
    for name in files.values():
        if not isinstance(name, str) or not name.endswith(".safetensors") or any(c in name for c in "/\\:\0"):
            raise LagunaError(f"{INDEX} lists {reprlib.repr(name)}, which is not a safetensors file in its folder.")
    return sorted(set(files.values()))


class Checkpoint:
    """`spec`, and its tensors under our names: those of spec.dense_shapes(), and layers.L.experts.E.{gate_up,down}."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = read_spec(folder / "config.json")
        self._tensors = _read_headers(folder)
        if self.spec.tied_head and "lm_head.weight" in self._tensors:
            self.spec = replace(self.spec, tied_head=False)  # go by the tensors present, as transformers does

        self._sources: dict[str, list[Source]] = {}
        for name, shape in self.spec.dense_shapes():
            self._add(name, dense_sources(self.spec, name, shape, self._tensors))
        for layer, moe in self.spec.moe_layers.items():
            for name, shape in self.spec.expert_shapes(layer).items():
                for expert in range(moe.experts):
                    sources = expert_sources(layer, expert, moe.experts, name, shape, self._tensors)
                    self._add(f"layers.{layer}.experts.{expert}.{name}", sources)

        used = {source.name for sources in self._sources.values() for source in sources}
        for name, tensor in self._tensors.items():
            if name not in used and tensor.nbytes and not name.endswith("rotary_emb.inv_freq"):
                raise LagunaError(f"{tensor.path} holds tensor {name}, for which config.json has no place.")

    def _add(self, name: str, sources: list[Source]) -> None:
        for source in sources:
            tensor = self._tensors.get(source.name)
            if tensor is None:
                raise LagunaError(f"Tensor {source.name} is missing from {self.folder}.")
            if tensor.dtype not in FLOAT_TYPES:
                raise LagunaError(f"Tensor {source.name} is {tensor.dtype}; supported: {', '.join(FLOAT_TYPES)}.")
            if tensor.shape != source.shape:
                shapes = f"has shape {list(tensor.shape)}, but config.json calls for {list(source.shape)}"
                raise LagunaError(f"Tensor {source.name} in {tensor.path} {shapes}.")
        self._sources[name] = sources

    def origin(self, name: str) -> str:
        """What the checkpoint calls our tensor `name`."""
        return " or ".join(source.name for source in self._sources[name])

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Rows start..stop of a tensor, as float32. Only those bytes are read."""
        import ml_dtypes  # noqa: F401  (teaches numpy bfloat16; too slow to import for a run that converts nothing)

        pieces = []
        for source in self._sources[name]:
            tensor = self._tensors[source.name]
            rows, *row_shape = source.shape if source.expert is None else source.shape[1:]
            first, last = max(start, 0), min(stop, rows)
            if first < last:
                piece = np.empty((last - first, *row_shape), FLOAT_TYPES[tensor.dtype])
                skipped = ((source.expert or 0) * rows + first) * math.prod(row_shape) * piece.itemsize
                with open_raw(tensor.path) as file:
                    read_into(file, tensor.offset + skipped, piece.reshape(-1).view(np.uint8))
                pieces.append(piece)
            start, stop = start - rows, stop - rows
        return np.concatenate(pieces, dtype=np.float32)


def _read_headers(folder: Path) -> dict[str, TensorInfo]:
    if (folder / "model.safetensors").exists():
        paths = [folder / "model.safetensors"]
    elif (folder / INDEX).exists():
        paths = [folder / name for name in shard_names(read_json(folder / INDEX))]
    else:  # macOS leaves ._NAME files on foreign disks
        paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if not paths:
        raise LagunaError(f"{folder} holds no .safetensors files. Other formats of weights are not read.")
    tensors: dict[str, TensorInfo] = {}
    for path in paths:
        for name, tensor in read_header(path).items():
            if name in tensors:
                raise LagunaError(f"Tensor {name} is in both {tensors[name].path} and {path}.")
            tensors[name] = tensor
    return tensors
