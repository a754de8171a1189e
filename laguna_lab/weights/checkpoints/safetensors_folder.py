"""A folder of Hugging Face safetensors, checked against its config before any weight is read."""

import logging
import reprlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from laguna_lab.errors import LagunaError, naming
from laguna_lab.spec import ModelSpec
from laguna_lab.system.text_files import read_json
from .bundled import base_of
from .checkpoint import Checkpoint, Inventory, wanted_tensors
from .encodings import HARMLESS, WeightDecoder, read_quantization
from .families import family_of, mtp_layer_count, spec_from_config
from .names import has_mtp, skipped_prefixes, sources_of
from .safetensors_file import read_header
from .tensors import TensorInfo, merged
from .views import vector

log = logging.getLogger(__name__)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_shape(config_path: Path) -> ModelSpec:
    """The spec that a config describes, whatever form its weights have."""
    config = read_json(config_path)
    with naming(config_path):
        return spec_from_config(config)


def open_folder(folder: Path) -> Checkpoint:
    config = CheckpointConfig(folder, folder)
    paths = [folder / name for name in config.shard_names({path.name for path in folder.iterdir()})]
    if base := base_of(folder):
        paths.append(base / SINGLE)
    return config.checkpoint([read_header(path) for path in paths], folder.resolve().name)


class CheckpointConfig:
    """A checkpoint's config.json, parsed and checked. With the headers of the shards, it gives the Checkpoint."""

    def __init__(self, folder: Path, where: Path) -> None:
        """`folder` holds config.json and any index. `where` is the place that errors name, which may be on the hub."""
        self._folder, self._where, config = folder, where, read_json(folder / "config.json")
        with naming(where / "config.json"):
            self._spec, self._family = spec_from_config(config), family_of(config)
            self._skipped = skipped_prefixes(self._spec, mtp_layer_count(config) if self._spec.mtp else 0)
            self._quantization = read_quantization(config)

    def needs(self, tensor: str) -> bool:
        return not tensor.startswith(self._skipped)

    def shard_names(self, files: Collection[str]) -> list[str]:
        """Which of the checkpoint's `files` hold weights that are needed, as far as its index tells."""
        where = self._where
        if SINGLE in files:
            return [SINGLE]
        if INDEX not in files:  # macOS leaves ._NAME files on foreign disks
            listed = [name for name in files if name.endswith(".safetensors") and not name.startswith(".")]
            if not listed:
                raise LagunaError(f"{where} holds no .safetensors files. The only other format that is read is GGUF.")
        elif isinstance(placed := read_json(self._folder / INDEX).get("weight_map"), dict) and placed:
            listed = [file for tensor, file in placed.items() if self.needs(tensor)]
        else:
            raise LagunaError(f"{where / INDEX} has no weight_map.")
        for name in listed:
            if not isinstance(name, str) or not name.endswith(".safetensors") or any(c in name for c in "/\\:\0"):
                raise LagunaError(f"{where / INDEX} lists {reprlib.repr(name)}, not a safetensors file in its folder.")
            if name not in files:
                raise LagunaError(f"The shard {where / name} is missing, though {INDEX} lists it.")
        return sorted(set(listed))

    def checkpoint(self, headers: list[dict[str, TensorInfo]], name: str) -> Checkpoint:
        spec, where = self._spec, self._where
        tensors = {key: tensor for key, tensor in merged(headers).items() if self.needs(key)}
        if spec.tied_head and {"lm_head.weight", "lm_head.weight_packed"} & tensors.keys():
            spec = replace(spec, tied_head=False)  # go by the tensors present, as transformers does
        if spec.mtp and not has_mtp(spec, tensors):  # transformers drops the MTP weights when it saves
            log.warning("%s has no weights for the MTP layer that its config declares, so it runs without one.", where)
            spec = replace(spec, mtp=None)
        inventory, parts = Inventory(tensors, where, "config.json"), {}
        for ours, wanted in wanted_tensors(spec):
            sources = sources_of(spec, wanted, tensors)
            parts[ours] = [WeightDecoder(each, inventory, self._quantization).weight() for each in sources]
            # attention.norm is a delta net's, which adds no 1 in any family.
            if self._family.norms_add_one and wanted.name.endswith("norm") and wanted.name != "attention.norm":
                parts[ours] = [vector(lambda weight: 1 + weight, part.rows, part) for part in parts[ours]]
        inventory.check_all_used(HARMLESS)
        return Checkpoint(spec, parts, name)
