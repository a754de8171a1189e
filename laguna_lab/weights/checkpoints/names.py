"""Where each of our tensors is found in a Hugging Face checkpoint, as published or as transformers saves it again."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LatentSpec, LayerSpec, ModelSpec
from .checkpoint import WantedTensor
from .views import View, head_rows, transposed_heads, vector


@dataclass(frozen=True)
class SourceTensor:
    """A tensor to look for in a checkpoint: its name there, and the shape that it must have.

    With `expert`, only that slice of its first axis is meant. A `view` turns its rows into the rows that we store.
    """

    name: str
    shape: tuple[int, ...]
    expert: int | None = None
    view: View | None = None


_MODEL = {"embedding": "embed_tokens.weight", "norm": "norm.weight"}
_LAYER = {
    "attention_norm": ["input_layernorm.weight"],
    "attention.q_norm": ["self_attn.q_norm.weight"],
    "attention.k_norm": ["self_attn.k_norm.weight"],
    "attention.gate": ["self_attn.g_proj.weight"],
    "mlp_norm": ["post_attention_layernorm.weight"],
    "mlp.shared_gate": ["mlp.shared_expert_gate.weight"],
    "router": ["mlp.gate.weight", "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    "router.selection_bias": ["mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"],
}
_WITH_POST_NORMS = {
    **_LAYER,
    "attention_post_norm": ["post_attention_layernorm.weight"],  # in other families, this name is the MLP's input norm
    "mlp_norm": ["pre_feedforward_layernorm.weight"],
    "mlp_post_norm": ["post_feedforward_layernorm.weight"],
}
_STACKED_EXPERTS = {
    "gate_up": ["mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"],
    "down": ["mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"],
}
DELTA_NET_NAMES = {  # ours: (Hugging Face's, GGUF's)
    "qkv": ("in_proj_qkv.weight", "attn_qkv.weight"),
    "conv": ("conv1d.weight", "ssm_conv1d.weight"),
    "log_decay": ("A_log", "ssm_a"),
    "decay_bias": ("dt_bias", "ssm_dt.bias"),
    "gate": ("in_proj_z.weight", "attn_gate.weight"),
    "norm": ("norm.weight", "ssm_norm.weight"),
    "out": ("out_proj.weight", "ssm_out.weight"),
}
LATENT_NAMES = {  # ours: (Hugging Face's, GGUF's)
    "q_down": ("q_a_proj.weight", "attn_q_a.weight"),
    "q_norm": ("q_a_layernorm.weight", "attn_q_a_norm.weight"),
    "q_up": ("q_b_proj.weight", "attn_q_b.weight"),
    "kv_down": ("kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight"),
    "kv_norm": ("kv_a_layernorm.weight", "attn_kv_a_norm.weight"),
    "k_up": ("kv_b_proj.weight", "attn_k_b.weight"),
    "v_up": ("kv_b_proj.weight", "attn_v_b.weight"),
    "out": ("o_proj.weight", "attn_output.weight"),
    "indexer.q": ("indexer.wq_b.weight", "indexer.attn_q_b.weight"),
    "indexer.k": ("indexer.wk.weight", "indexer.attn_k.weight"),
    "indexer.k_norm": ("indexer.k_norm.weight", "indexer.k_norm.weight"),
    "indexer.k_norm.bias": ("indexer.k_norm.bias", "indexer.k_norm.bias"),
    "indexer.head_weights": ("indexer.weights_proj.weight", "indexer.proj.weight"),
}
_MTP = {  # GLM's name, within the layer after the last; and Qwen's, under `mtp`
    "mtp.join": ("eh_proj", "fc"),
    "mtp.embedding_norm": ("enorm", "pre_fc_norm_embedding"),
    "mtp.hidden_norm": ("hnorm", "pre_fc_norm_hidden"),
    "mtp.norm": ("shared_head.norm", "norm"),
}
_VISION = "model.visual.", "visual."


def split_rows(layer: LayerSpec, name: str, rows: int) -> dict[str, int]:
    """The separate projections that our fused matrix `name` stacks, each with its number of rows."""
    if name == "attention.qkv" and isinstance(layer.attention, AttentionSpec):
        kv_rows = layer.attention.kv_heads * layer.attention.head_dim
        return {"q": rows - 2 * kv_rows, "k": kv_rows, "v": kv_rows}
    if name.endswith("gate_up"):
        return {"gate": rows // 2, "up": rows // 2}
    return {"o" if name == "attention.out" else "down": rows}


def q_or_gate_view(layer: LayerSpec, piece: str) -> View | None:
    """The view that takes "q" or "gate" out of a q_proj that holds both for each head (Qwen3.5). Else None."""
    mixer = layer.attention
    if not isinstance(mixer, AttentionSpec) or mixer.gate_function != "sigmoid" or piece not in ("q", "gate"):
        return None
    return partial(head_rows, mixer.head_dim if piece == "gate" else 0, mixer.head_dim, 2 * mixer.head_dim)


def skipped_prefixes(spec: ModelSpec, mtp_layers: int) -> tuple[str, ...]:
    """The prefixes of tensors that we never run: a vision tower, MTP's copies of the embedding, further MTP layers."""
    after = len(spec.layers)
    if not spec.mtp:
        return (*_VISION, "mtp.")
    copies = [f"model.layers.{after}.{name}." for name in ("embed_tokens", "shared_head.head")]
    further = [prefix for n in range(1, mtp_layers) for prefix in (f"mtp.layers.{n}.", f"model.layers.{after + n}.")]
    return (*_VISION, *copies, *further)


def has_mtp(spec: ModelSpec, present: Iterable[str]) -> bool:
    return any(name.startswith(("mtp.", f"model.layers.{len(spec.layers)}.")) for name in present)


def sources_of(spec: ModelSpec, wanted: WantedTensor, present: Container[str]) -> list[SourceTensor]:
    """The checkpoint's tensors whose rows, concatenated, make up the wanted tensor."""
    name, shape = wanted.name, wanted.shape
    root = "model.language_model." if "model.language_model.layers.0.input_layernorm.weight" in present else "model."
    if wanted.layer is None:
        return [SourceTensor("lm_head.weight" if name == "head" else root + _MODEL[name], shape)]

    # Qwen keeps its MTP layer apart, under `mtp`.
    apart = wanted.layer == len(spec.layers) and any(f"mtp.{theirs}.weight" in present for _, theirs in _MTP.values())
    layer, prefix = spec.stored_layers[wanted.layer], "mtp.layers.0." if apart else f"{root}layers.{wanted.layer}."
    if name in _MTP:
        return [SourceTensor(f"{'mtp.' if apart else prefix}{_MTP[name][apart]}.weight", shape)]
    if wanted.expert is not None:
        spellings = [prefix + each for each in (*_STACKED_EXPERTS[name], f"block_sparse_moe.experts.{name}_proj")]
        # Granite's own router tells that its experts are stacked, so a missing one is named as Granite would.
        granite = spellings[1] if f"{prefix}block_sparse_moe.router.layer.weight" in present else None
        if stacked := next((each for each in spellings if _is_present(each, present)), granite):
            return [SourceTensor(stacked, (spec.moe_layers[wanted.layer].experts, *shape), wanted.expert)]
        return _projections(layer, wanted, [f"{prefix}mlp.experts.{wanted.expert}"], present)

    module, _, short = name.partition(".")
    if module == "attention" and isinstance(layer.attention, DeltaNetSpec):
        return _delta_net(layer.attention, short, shape, f"{prefix}linear_attn.")
    if module == "attention" and isinstance(layer.attention, LatentSpec):
        return [_latent(layer.attention, short, shape, f"{prefix}self_attn.")]
    if module == "attention" and (view := q_or_gate_view(layer, short)):
        return [SourceTensor(f"{prefix}self_attn.q_proj.weight", (2 * shape[0], shape[1]), view=view)]
    if spelled := (_WITH_POST_NORMS if layer.post_norms else _LAYER).get(name):
        return [SourceTensor(_first_present([prefix + each for each in spelled], present), shape)]
    mlps = ["mlp.shared_expert", "mlp.shared_experts"] if layer.moe else ["mlp"]
    modules = mlps if module == "mlp" else ["self_attn"]
    return _projections(layer, wanted, [prefix + each for each in modules], present)


def _projections(
    layer: LayerSpec, wanted: WantedTensor, modules: list[str], present: Container[str]
) -> list[SourceTensor]:
    """The projections that one fused matrix or bias stacks. `modules` are the possible names of their module."""
    suffix, sources = "bias" if wanted.name.endswith(".bias") else "weight", []
    for piece, rows in split_rows(layer, wanted.name.removesuffix(".bias"), wanted.shape[0]).items():
        name = _first_present([f"{module}.{piece}_proj.{suffix}" for module in modules], present)
        view = q_or_gate_view(layer, piece) if piece == "q" else None
        sources.append(SourceTensor(name, (2 * rows if view else rows, *wanted.shape[1:]), view=view))
    return sources


def _delta_net(mixer: DeltaNetSpec, name: str, shape: tuple[int, ...], prefix: str) -> list[SourceTensor]:
    if name == "rates":
        return [SourceTensor(f"{prefix}in_proj_{each}.weight", (mixer.value_heads, shape[1])) for each in "ab"]
    theirs = prefix + DELTA_NET_NAMES[name][0]
    if name == "conv":
        return [SourceTensor(theirs, (mixer.channels, 1, mixer.taps), view=partial(vector, np.transpose, shape[0]))]
    if name == "log_decay":
        return [SourceTensor(theirs, shape, view=partial(vector, lambda a_log: -np.exp(a_log), shape[0]))]
    return [SourceTensor(theirs, shape)]


def _latent(mixer: LatentSpec, name: str, shape: tuple[int, ...], prefix: str) -> SourceTensor:
    keys, period = mixer.plain_dim, mixer.plain_dim + mixer.value_dim  # kv_b_proj: a head's key rows, then its values
    views = {
        "k_up": partial(transposed_heads, keys, period, mixer.kv_rank),
        "v_up": partial(head_rows, keys, mixer.value_dim, period),
    }
    stored = (mixer.heads * period, mixer.kv_rank) if name in views else shape
    return SourceTensor(prefix + LATENT_NAMES[name][0], stored, view=views.get(name))


def _is_present(name: str, present: Container[str]) -> bool:
    return name in present or f"{name}_packed" in present


def _first_present(names: list[str], present: Container[str]) -> str:
    return next((name for name in names if _is_present(name, present)), names[0])
