"""A GGUF file as a Checkpoint: where each of our tensors is found in it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from laguna_lab.errors import LagunaError, naming
from laguna_lab.spec import MAX_LAYERS, AttentionSpec, DeltaNetSpec, LatentSpec, LayerSpec, ModelSpec
from laguna_lab.weights.checkpoints.checkpoint import (
    UNROUNDED,
    Checkpoint,
    Inventory,
    SourceWeight,
    WantedTensor,
    wanted_tensors,
)
from laguna_lab.weights.checkpoints.names import DELTA_NET_NAMES, LATENT_NAMES, q_or_gate_view, split_rows
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from laguna_lab.weights.checkpoints.views import row_range, vector
from .blocks import gguf_part
from .families import ROPE_DIVISORS, GgufFamily, Metadata
from .header import GgufHeader, models_among, parts_of, stem_of
from .model import spec_from_metadata
from .ollama import RAW_NORMS

_MODEL = {"embedding": "token_embd.weight", "norm": "output_norm.weight", "head": "output.weight"}
_LAYER = {
    "attention_norm": ["attn_norm.weight"],
    "attention_post_norm": ["post_attention_norm.weight"],
    "attention.q_norm": ["attn_q_norm.weight"],
    "attention.k_norm": ["attn_k_norm.weight"],
    "attention.gate": ["attn_gate.weight"],
    "mlp_norm": ["ffn_norm.weight"],
    "mlp_post_norm": ["post_ffw_norm.weight"],
    "router": ["ffn_gate_inp.weight"],
    "router.selection_bias": ["exp_probs_b.bias", "exp_probs_b"],
    "mtp.join": ["nextn.eh_proj.weight"],
    "mtp.embedding_norm": ["nextn.enorm.weight"],
    "mtp.hidden_norm": ["nextn.hnorm.weight"],
    "mtp.norm": ["nextn.shared_head_norm.weight"],
}


def find_gguf(folder: Path) -> Path | None:
    """The one GGUF model in a folder."""
    found = models_among(sorted({parts_of(Path(path.name))[0] for path in folder.glob("[!.]*.gguf")}))
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:5])
        raise LagunaError(f"{folder} holds {len(found)} GGUF models. Give the file of one, such as {names}.")
    return folder / found[0] if found else None


def open_gguf(header: GgufHeader) -> Checkpoint:
    with naming(header.path):
        meta = Metadata(header)
        spec = spec_from_metadata(meta)
    skipped = skipped_prefixes(spec, meta.size("block_count", limit=MAX_LAYERS))
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(skipped)}
    inventory = Inventory(tensors, header.path, "its metadata")
    parts = {name: parts_of_tensor(meta.family, spec, wanted, inventory) for name, wanted in wanted_tensors(spec)}
    inventory.check_all_used((ROPE_DIVISORS, ".input_scale"))  # the engine quantizes activations by itself

    name, stated = stem_of(header.path), header.metadata.get("general.name")
    if header.path.suffix.lower() != ".gguf" and isinstance(stated, str) and stated.isprintable():
        name = stated[:100] or name  # Ollama names a file by its checksum
    return Checkpoint(spec, parts, name)


def skipped_prefixes(spec: ModelSpec, blocks: int) -> tuple[str, ...]:
    """The prefixes of tensors that we never run: further MTP layers, MTP's copies of the embedding, unused indexers."""
    further = [f"blk.{index}." for index in range(len(spec.stored_layers), blocks)]
    copies = [f"blk.{len(spec.layers)}.nextn.{name}." for name in ("embed_tokens", "shared_head_head")]
    mixers = enumerate(layer.attention for layer in spec.layers)
    unused = [f"blk.{index}.indexer." for index, mixer in mixers if isinstance(mixer, LatentSpec) and not mixer.indexer]
    return (*further, *copies, *unused)


def parts_of_tensor(
    family: GgufFamily, spec: ModelSpec, wanted: WantedTensor, inventory: Inventory
) -> list[SourceWeight]:
    """The file's tensors whose rows, concatenated, make up the wanted tensor."""
    name, shape, prefix = wanted.name, wanted.shape, f"blk.{wanted.layer}."
    if wanted.layer is None:
        return [_part(inventory, _MODEL[name], shape)]
    layer, (module, _, short) = spec.stored_layers[wanted.layer], name.partition(".")
    mixer = layer.attention
    if module == "attention" and isinstance(mixer, DeltaNetSpec):
        return _delta_net(inventory, mixer, short, shape, prefix)
    if module == "attention" and isinstance(mixer, LatentSpec):
        by_head = (mixer.heads, shape[0] // mixer.heads, shape[1]) if short in ("k_up", "v_up") else shape
        return [_part(inventory, prefix + LATENT_NAMES[short][1], shape, by_head)]
    if module == "attention" and (view := q_or_gate_view(layer, short)):
        return [view(_qkv(inventory, family, layer, wanted)[0])]
    if name in ("attention.qkv", "attention.qkv.bias"):
        q, k, v = _qkv(inventory, family, layer, wanted)
        return [view(q) if (view := q_or_gate_view(layer, "q")) else q, k, v]
    if name == "mlp.shared_gate":
        return [_part(inventory, f"{prefix}ffn_gate_inp_shexp.weight", shape, shape[1:], shape)]
    if name == "mlp_norm" and family.hybrid:  # named as in Hugging Face's checkpoints, not as in other GGUF files
        return [_part(inventory, f"{prefix}post_attention_norm.weight", shape)]
    if RAW_NORMS.get(name) in inventory.tensors:
        return [vector(lambda weight: 1 + weight, shape[0], _part(inventory, RAW_NORMS[name], shape))]
    if name in _LAYER:
        spellings = [prefix + each for each in _LAYER[name]]
        return [_part(inventory, next((each for each in spellings if each in inventory.tensors), spellings[0]), shape)]
    return _projections(inventory, layer, wanted)


def _qkv(inventory: Inventory, family: GgufFamily, layer: LayerSpec, wanted: WantedTensor) -> list[SourceWeight]:
    """Attention's q, k and v, or their biases. llama.cpp's `--fuse-qkv` stacks them in that order.

    Qwen3.5's q has twice the rows, since each head's gate follows its query.
    """
    mixer, suffix = layer.attention, "bias" if wanted.name.endswith(".bias") else "weight"
    assert isinstance(mixer, AttentionSpec)
    q_rows, kv_rows = mixer.heads * mixer.head_dim * (2 if family.hybrid else 1), mixer.kv_heads * mixer.head_dim
    is_fused, parts = f"blk.{wanted.layer}.attn_qkv.{suffix}" in inventory.tensors, []
    for piece, first, rows in (("q", 0, q_rows), ("k", q_rows, kv_rows), ("v", q_rows + kv_rows, kv_rows)):
        theirs = f"blk.{wanted.layer}.attn_{'qkv' if is_fused else piece}.{suffix}"
        tensor = inventory.take(theirs, (q_rows + 2 * kv_rows if is_fused else rows, *wanted.shape[1:]))
        head_dim = mixer.head_dim if family.interleaved and piece != "v" else 0
        part = gguf_part(theirs, tensor, head_dim, _factor(inventory, theirs, (), None))
        parts.append(row_range(first, rows, part) if is_fused else part)
    return parts


def _projections(inventory: Inventory, layer: LayerSpec, wanted: WantedTensor) -> list[SourceWeight]:
    """An MLP's or an expert's gate and up, or its down; or attention's output. The same for their biases."""
    name, shape, prefix, parts = wanted.name, wanted.shape, f"blk.{wanted.layer}.", []
    stack = (layer.moe.experts,) if layer.moe and wanted.expert is not None else ()
    pieces = split_rows(layer, name.removesuffix(".bias"), shape[0])
    if stack and f"{prefix}ffn_down.{wanted.expert}.weight" in inventory.tensors:  # a tensor for each expert
        names = {f"{prefix}ffn_{piece}.{wanted.expert}.weight": rows for piece, rows in pieces.items()}
        return [_part(inventory, theirs, (rows, shape[1])) for theirs, rows in names.items()]
    if stack and name == "gate_up" and f"{prefix}ffn_gate_up_exps.weight" in inventory.tensors:
        pieces = {name: shape[0]}
    kind_of_mlp = "_exps" if stack else "_shexp" if layer.moe else ""
    for piece, rows in pieces.items():
        module = "attn_output" if piece == "o" else f"ffn_{piece}{kind_of_mlp}"
        theirs = f"{prefix}{module}.{'bias' if name.endswith('.bias') else 'weight'}"
        tensor = inventory.take(theirs, (*stack, rows, *shape[1:])).item(wanted.expert)
        parts.append(gguf_part(theirs, tensor, factor=_factor(inventory, theirs, stack, wanted.expert)))
    return parts


def _delta_net(
    inventory: Inventory, mixer: DeltaNetSpec, name: str, shape: tuple[int, ...], prefix: str
) -> list[SourceWeight]:
    """Newer files stack qkv on the gate, and beta on alpha."""
    heads, hidden = mixer.value_heads, shape[-1]
    if name == "conv":
        weights = _part(inventory, prefix + DELTA_NET_NAMES[name][1], (mixer.channels, mixer.taps))
        return [vector(np.transpose, shape[0], weights)]
    if name == "rates" and (both := f"{prefix}ssm_beta_alpha.weight") in inventory.tensors:
        return [row_range(first, heads, _part(inventory, both, shape)) for first in (heads, 0)]
    if name == "rates":
        return [_part(inventory, f"{prefix}ssm_{each}.weight", (heads, hidden)) for each in ("alpha", "beta")]
    if name in ("qkv", "gate") and (both := f"{prefix}attn_qkv_gate.weight") in inventory.tensors:
        whole = _part(inventory, both, (mixer.channels + heads * mixer.value_dim, hidden))
        return [row_range(0 if name == "qkv" else mixer.channels, shape[0], whole)]
    return [_part(inventory, prefix + DELTA_NET_NAMES[name][1], shape)]


def _part(inventory: Inventory, name: str, shape: tuple[int, ...], *stored: tuple[int, ...]) -> SourceWeight:
    """A whole tensor, reshaped to `shape`. In the file it has one of the `stored` shapes, by default `shape`."""
    tensor = replace(inventory.take(name, *(stored or [shape])), shape=shape)
    return gguf_part(name, tensor, factor=_factor(inventory, name, (), None))


def _factor(inventory: Inventory, matrix: str, stack: tuple[int, ...], expert: int | None) -> TensorInfo | None:
    """An NVFP4 matrix is multiplied by its `.scale`, which has one number, or one for each expert."""
    name = f"{matrix.removesuffix('.weight')}.scale"
    if inventory.tensors[matrix].dtype != "NVFP4" or name not in inventory.tensors:
        return None
    if (tensor := inventory.take(name, stack or (1,))).dtype not in UNROUNDED:
        raise inventory.misfit(name, f"is {tensor.dtype}, but a factor must be a float")
    return replace(tensor.item(expert), shape=(1,))
