"""Where each of our tensors is found in a Hugging Face checkpoint, as published or as transformers saves it again."""

from collections.abc import Container
from dataclasses import dataclass

from ..spec import LayerSpec, ModelSpec
from .checkpoint import Wanted


@dataclass(frozen=True)
class SourceTensor:
    """A tensor to look for in a checkpoint: its name there, and the shape that it must have.

    With `expert`, only that slice of its first axis is meant.
    """

    name: str
    shape: tuple[int, ...]
    expert: int | None = None


_MODEL = {"embedding": "model.embed_tokens.weight", "norm": "model.norm.weight", "head": "lm_head.weight"}
_LAYER = {
    "attention_norm": ["input_layernorm.weight"],
    "attention.q_norm": ["self_attn.q_norm.weight"],
    "attention.k_norm": ["self_attn.k_norm.weight"],
    "attention.gate": ["self_attn.g_proj.weight"],
    "mlp_norm": ["post_attention_layernorm.weight"],
    "router": ["mlp.gate.weight", "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    "router.selection_bias": ["mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"],
}
_STACKED_EXPERTS = {
    "gate_up": ["mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"],
    "down": ["mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"],
}


def split_rows(layer: LayerSpec, name: str, rows: int) -> dict[str, int]:
    """The projections that others keep apart and our matrix `name` stacks, each with its rows."""
    if name == "attention.qkv":
        kv_rows = layer.attention.kv_heads * layer.attention.head_dim
        return {"q": rows - 2 * kv_rows, "k": kv_rows, "v": kv_rows}
    if name.endswith("gate_up"):
        return {"gate": rows // 2, "up": rows // 2}
    return {"o" if name == "attention.out" else "down": rows}


def sources_of(spec: ModelSpec, wanted: Wanted, present: Container[str]) -> list[SourceTensor]:
    """Their tensors whose rows, one after another, make up ours."""
    name, shape, prefix = wanted.name, wanted.shape, f"model.layers.{wanted.layer}."
    if wanted.layer is None:
        return [SourceTensor(_MODEL[name], shape)]
    if name in _LAYER:
        return [SourceTensor(_first_present([prefix + theirs for theirs in _LAYER[name]], present), shape)]

    layer = spec.layers[wanted.layer]
    if wanted.expert is not None:
        spellings = [prefix + each for each in (*_STACKED_EXPERTS[name], f"block_sparse_moe.experts.{name}_proj")]
        # Granite's own router tells that its experts are stacked, so a missing one is named as Granite would.
        granite = spellings[1] if f"{prefix}block_sparse_moe.router.layer.weight" in present else None
        if stacked := next((each for each in spellings if _is_present(each, present)), granite):
            return [SourceTensor(stacked, (spec.moe_layers[wanted.layer].experts, *shape), wanted.expert)]
        modules = [f"mlp.experts.{wanted.expert}"]
    elif name.startswith("attention"):
        modules = ["self_attn"]
    else:
        modules = ["mlp.shared_expert", "mlp.shared_experts"] if layer.moe else ["mlp"]
    suffix = "bias" if name.endswith(".bias") else "weight"
    return [
        SourceTensor(
            _first_present([f"{prefix}{each}.{part}_proj.{suffix}" for each in modules], present), (rows, *shape[1:])
        )
        for part, rows in split_rows(layer, name.removesuffix(".bias"), shape[0]).items()
    ]


def _is_present(name: str, present: Container[str]) -> bool:
    return name in present or f"{name}_packed" in present


def _first_present(names: list[str], present: Container[str]) -> str:
    return next((name for name in names if _is_present(name, present)), names[0])
