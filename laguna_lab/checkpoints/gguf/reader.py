"""A GGUF file as a Checkpoint: where each of our tensors is found in it."""

from dataclasses import replace
from pathlib import Path

from ...errors import LagunaError, naming
from ...spec import ModelSpec
from ..checkpoint import UNROUNDED, Checkpoint, Inventory, Part, Wanted, wanted_tensors
from ..names import split_rows
from ..tensors import TensorInfo
from .blocks import gguf_part
from .families import ROPE_DIVISORS, Metadata, spec_from_metadata
from .header import Header, parts_of, stem_of

_MODEL = {"embedding": "token_embd.weight", "norm": "output_norm.weight", "head": "output.weight"}
_LAYER = {
    "attention_norm": ["attn_norm.weight"],
    "attention.q_norm": ["attn_q_norm.weight"],
    "attention.k_norm": ["attn_k_norm.weight"],
    "attention.gate": ["attn_gate.weight", "attn_g.weight"],
    "mlp_norm": ["ffn_norm.weight"],
    "router": ["ffn_gate_inp.weight"],
    "router.selection_bias": ["exp_probs_b.bias", "exp_probs_b"],
}


def find_gguf(folder: Path) -> Path | None:
    """The one GGUF model in a folder."""
    found = sorted({parts_of(path)[0] for path in folder.glob("[!.]*.gguf")})
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:5])
        raise LagunaError(f"{folder} holds {len(found)} GGUF models. Give the file of one, such as {names}.")
    return found[0] if found else None


def open_gguf(header: Header) -> Checkpoint:
    with naming(header.path):
        meta = Metadata(header)
        spec = spec_from_metadata(meta)
    inventory = Inventory(header.tensors, header.path, "its metadata")
    parts = {name: _parts(meta, spec, wanted, inventory) for name, wanted in wanted_tensors(spec)}
    inventory.check_all_used((ROPE_DIVISORS, ".input_scale"))  # we round activations in our own way

    name, stated = stem_of(header.path), header.metadata.get("general.name")
    if header.path.suffix.lower() != ".gguf" and isinstance(stated, str) and stated.isprintable():
        name = stated[:100] or name  # Ollama names a file by its checksum
    return Checkpoint(spec, parts, name)


def _parts(meta: Metadata, spec: ModelSpec, wanted: Wanted, inventory: Inventory) -> list[Part]:
    name, shape, prefix = wanted.name, wanted.shape, f"blk.{wanted.layer}."
    if wanted.layer is None or name in _LAYER:
        spellings = [_MODEL[name]] if wanted.layer is None else [prefix + each for each in _LAYER[name]]
        theirs = next((each for each in spellings if each in inventory.tensors), spellings[0])
        return [gguf_part(theirs, inventory.take(theirs, shape), factor=_factor(inventory, theirs, (), None))]

    layer, parts = spec.layers[wanted.layer], []
    stack = () if wanted.expert is None else (spec.moe_layers[wanted.layer].experts,)
    pieces = split_rows(layer, name.removesuffix(".bias"), shape[0])
    if stack and name == "gate_up" and f"{prefix}ffn_gate_up_exps.weight" in inventory.tensors:
        pieces = {name: shape[0]}
    for piece, rows in pieces.items():
        if name.startswith("attention"):
            module = "attn_output" if piece == "o" else f"attn_{piece}"
        else:
            module = f"ffn_{piece}" + ("_exps" if stack else "_shexp" if layer.moe else "")
        theirs = f"{prefix}{module}.{'bias' if name.endswith('.bias') else 'weight'}"
        tensor = inventory.take(theirs, (*stack, rows, *shape[1:])).item(wanted.expert)
        interleaved = meta.family.interleaved and piece in ("q", "k")
        factor = _factor(inventory, theirs, stack, wanted.expert)
        parts.append(gguf_part(theirs, tensor, layer.attention.head_dim if interleaved else 0, factor))
    return parts


def _factor(inventory: Inventory, matrix: str, stack: tuple[int, ...], expert: int | None) -> TensorInfo | None:
    """An NVFP4 matrix is multiplied by its `.scale`, which has one number, or one for each expert."""
    name = f"{matrix.removesuffix('.weight')}.scale"
    if inventory.tensors[matrix].dtype != "NVFP4" or name not in inventory.tensors:
        return None
    if (tensor := inventory.take(name, stack or (1,))).dtype not in UNROUNDED:
        raise inventory.misfit(name, f"is {tensor.dtype}, but a factor must be a float")
    return replace(tensor.item(expert), shape=(1,))
