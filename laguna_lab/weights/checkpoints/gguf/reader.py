"""A GGUF file as a Checkpoint."""

from pathlib import Path

from laguna_lab.errors import LagunaError, naming
from laguna_lab.spec import MAX_LAYERS
from laguna_lab.weights.checkpoints.checkpoint import Checkpoint, Inventory, wanted_tensors
from laguna_lab.weights.hub.quants import NO_MODEL
from .families import Metadata
from .header import GgufHeader, parts_of, stem_of
from .mixers import ROPE_DIVISORS
from .model import spec_from_metadata
from .names import parts_of_tensor, skipped_prefixes


def find_gguf(folder: Path) -> Path | None:
    """The one GGUF model in a folder."""
    found = sorted({parts_of(path)[0] for path in folder.glob("[!.]*.gguf")})
    found = [path for path in found if not NO_MODEL.search(path.name)] or found
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:5])
        raise LagunaError(f"{folder} holds {len(found)} GGUF models. Give the file of one, such as {names}.")
    return found[0] if found else None


def open_gguf(header: GgufHeader) -> Checkpoint:
    with naming(header.path):
        meta = Metadata(header)
        spec = spec_from_metadata(meta)
    skipped = skipped_prefixes(spec, meta.size("block_count", limit=MAX_LAYERS))
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(skipped)}
    inventory = Inventory(tensors, header.path, "its metadata")
    parts = {name: parts_of_tensor(meta.family, spec, wanted, inventory) for name, wanted in wanted_tensors(spec)}
    inventory.check_all_used((ROPE_DIVISORS, ".input_scale"))  # we round activations in our own way

    name, stated = stem_of(header.path), header.metadata.get("general.name")
    if header.path.suffix.lower() != ".gguf" and isinstance(stated, str) and stated.isprintable():
        name = stated[:100] or name  # Ollama names a file by its checksum
    return Checkpoint(spec, parts, name)
