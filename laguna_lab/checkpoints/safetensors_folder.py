"""A folder of Hugging Face safetensors, checked against its config before any weight is read."""

import reprlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import LagunaError, naming
from ..spec import ModelSpec
from .checkpoint import Checkpoint, Inventory, wanted_tensors
from .encodings import HARMLESS, Encodings
from .families import spec_from_config
from .files import read_json
from .names import sources_of
from .quantization import Quantization, read_quantization
from .safetensors_file import read_header
from .tensors import TensorInfo, merged

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_shape(config_path: Path) -> ModelSpec:
    """The spec that a config describes, whatever form its weights have."""
    config = read_json(config_path)
    with naming(config_path):
        return spec_from_config(config)


def read_config(config: dict[str, Any], path: Path) -> tuple[ModelSpec, Quantization]:
    with naming(path):
        return spec_from_config(config), read_quantization(config)


def shard_names(where: Path, files: Collection[str], read_index: Callable[[], dict[str, Any]]) -> list[str]:
    """Which of a checkpoint's `files` hold its weights."""
    if SINGLE in files:
        return [SINGLE]
    if INDEX not in files:  # macOS leaves ._NAME files on foreign disks
        listed = [name for name in files if name.endswith(".safetensors") and not name.startswith(".")]
        if not listed:
            raise LagunaError(f"{where} holds no .safetensors files. The only other format that is read is GGUF.")
    elif isinstance(placed := read_index().get("weight_map"), dict) and placed:
        listed = list(placed.values())
    else:
        raise LagunaError(f"{where / INDEX} has no weight_map.")
    for name in listed:
        if not isinstance(name, str) or not name.endswith(".safetensors") or any(c in name for c in "/\\:\0"):
            raise LagunaError(f"{where / INDEX} lists {reprlib.repr(name)}, not a safetensors file in its folder.")
        if name not in files:
            raise LagunaError(f"The shard {where / name} is missing, though {INDEX} lists it.")
    return sorted(set(listed))


def open_folder(folder: Path) -> Checkpoint:
    config = read_config(read_json(folder / "config.json"), folder / "config.json")
    names = shard_names(folder, {path.name for path in folder.iterdir()}, lambda: read_json(folder / INDEX))
    return assemble(*config, [read_header(folder / name) for name in names], folder, folder.resolve().name)


def assemble(
    spec: ModelSpec, declared: Quantization, headers: list[dict[str, TensorInfo]], where: Path, name: str
) -> Checkpoint:
    tensors = merged(headers)
    if spec.tied_head and {"lm_head.weight", "lm_head.weight_packed"} & tensors.keys():
        spec = replace(spec, tied_head=False)  # go by the tensors present, as transformers does
    inventory = Inventory(tensors, where, "config.json")
    encodings = Encodings(inventory, declared)
    parts = {
        ours: [encodings.part(source) for source in sources_of(spec, wanted, tensors)]
        for ours, wanted in wanted_tensors(spec)
    }
    inventory.check_all_used(HARMLESS)
    return Checkpoint(spec, parts, name)
