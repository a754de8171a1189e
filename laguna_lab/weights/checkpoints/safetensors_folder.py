"""A folder of Hugging Face safetensors, checked against its config before any weight is read."""

import logging
import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError, naming
from laguna_lab.spec import ModelSpec
from laguna_lab.system.text_files import read_json
from .bundled import base_of
from .checkpoint import Checkpoint, Inventory, wanted_tensors
from .encodings import HARMLESS, Encodings, Quantization, read_quantization
from .families import Family, family_of, mtp_layer_count, spec_from_config
from .names import has_mtp, skipped_prefixes, sources_of
from .safetensors_file import read_header
from .tensors import TensorInfo, merged

log = logging.getLogger(__name__)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class CheckpointConfig:
    """A checkpoint's config.json, parsed and checked."""

    spec: ModelSpec
    family: Family
    quantization: Quantization
    skipped: tuple[str, ...]  # the prefixes of tensors that are never run

    def needs(self, tensor: str) -> bool:
        return not tensor.startswith(self.skipped)


def read_shape(config_path: Path) -> ModelSpec:
    """The spec that a config describes, whatever form its weights have."""
    config = read_json(config_path)
    with naming(config_path):
        return spec_from_config(config)


def read_config(config: dict[str, Any], path: Path) -> CheckpointConfig:
    with naming(path):
        spec = spec_from_config(config)
        skipped = skipped_prefixes(spec, mtp_layer_count(config) if spec.mtp else 0)
        return CheckpointConfig(spec, family_of(config), read_quantization(config), skipped)


def shard_names(
    declared: CheckpointConfig, where: Path, files: Collection[str], read_index: Callable[[], dict[str, Any]]
) -> list[str]:
    """Which of a checkpoint's `files` hold weights that are needed, as far as its index tells."""
    if SINGLE in files:
        return [SINGLE]
    if INDEX not in files:  # macOS leaves ._NAME files on foreign disks
        listed = [name for name in files if name.endswith(".safetensors") and not name.startswith(".")]
        if not listed:
            raise LagunaError(f"{where} holds no .safetensors files. The only other format that is read is GGUF.")
    elif isinstance(placed := read_index().get("weight_map"), dict) and placed:
        listed = [file for tensor, file in placed.items() if declared.needs(tensor)]
    else:
        raise LagunaError(f"{where / INDEX} has no weight_map.")
    for name in listed:
        if not isinstance(name, str) or not name.endswith(".safetensors") or any(c in name for c in "/\\:\0"):
            raise LagunaError(f"{where / INDEX} lists {reprlib.repr(name)}, not a safetensors file in its folder.")
        if name not in files:
            raise LagunaError(f"The shard {where / name} is missing, though {INDEX} lists it.")
    return sorted(set(listed))


def open_folder(folder: Path) -> Checkpoint:
    declared = read_config(read_json(folder / "config.json"), folder / "config.json")
    names = shard_names(declared, folder, {path.name for path in folder.iterdir()}, lambda: read_json(folder / INDEX))
    paths = [folder / name for name in names]
    if base := base_of(folder):
        paths.append(base / SINGLE)
    return assemble(declared, [read_header(path) for path in paths], folder, folder.resolve().name)


def assemble(declared: CheckpointConfig, headers: list[dict[str, TensorInfo]], where: Path, name: str) -> Checkpoint:
    spec, tensors = declared.spec, {key: tensor for key, tensor in merged(headers).items() if declared.needs(key)}
    if spec.tied_head and {"lm_head.weight", "lm_head.weight_packed"} & tensors.keys():
        spec = replace(spec, tied_head=False)  # go by the tensors present, as transformers does
    if spec.mtp and not has_mtp(spec, tensors):  # transformers drops the MTP weights when it saves
        log.warning("%s has no weights for the MTP layer that its config declares, so it runs without one.", where)
        spec = replace(spec, mtp=None)
    inventory = Inventory(tensors, where, "config.json")
    encodings, parts = Encodings(inventory, declared.quantization), {}
    for ours, wanted in wanted_tensors(spec):
        sources = sources_of(spec, wanted, tensors, declared.family.norms_add_one)
        parts[ours] = [each.view(encodings.part(each)) if each.view else encodings.part(each) for each in sources]
    inventory.check_all_used(HARMLESS)
    return Checkpoint(spec, parts, name)
