"""Where each of our tensors is found in a Hugging Face checkpoint, as published or as transformers saves it again."""

from collections.abc import Container
from dataclasses import dataclass

from ..spec import LayerSpec, ModelSpec


@dataclass(frozen=True)
class Source:
    """One of their tensors and the shape that it must have. With `expert`, only that slice of its first axis."""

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
_MLP_PARTS = {"gate_up": ["gate_proj", "up_proj"], "down": ["down_proj"]}


def dense_sources(spec: ModelSpec, name: str, shape: tuple[int, ...], present: Container[str]) -> list[Source]:
    """Their tensors whose rows, one after another, make up our tensor `name`."""
    if name in _MODEL:
        return [Source(_MODEL[name], shape)]
    _, index, name = name.split(".", 2)
    prefix = f"model.layers.{index}."
    if name in _LAYER:
        return [Source(_first_present([prefix + theirs for theirs in _LAYER[name]], present), shape)]

    suffix = "bias" if name.endswith(".bias") else "weight"
    parts = _linear_parts(spec.layers[int(index)], name.removesuffix(".bias"), shape[0])
    return [
        Source(_first_present([f"{prefix}{theirs}.{suffix}" for theirs in spellings], present), (rows, *shape[1:]))
        for spellings, rows in parts
    ]


def _linear_parts(layer: LayerSpec, name: str, rows: int) -> list[tuple[list[str], int]]:
    if name == "attention.qkv":
        kv_rows = layer.attention.kv_heads * layer.attention.head_dim
        parts = {"q": rows - 2 * kv_rows, "k": kv_rows, "v": kv_rows}
        return [([f"self_attn.{part}_proj"], part_rows) for part, part_rows in parts.items()]
    if name == "attention.out":
        return [(["self_attn.o_proj"], rows)]
    modules = ["mlp.shared_expert", "mlp.shared_experts"] if layer.moe else ["mlp"]
    projections = _MLP_PARTS[name.removeprefix("mlp.")]
    return [([f"{module}.{part}" for module in modules], rows // len(projections)) for part in projections]


def expert_sources(
    layer: int, expert: int, experts: int, name: str, shape: tuple[int, int], present: Container[str]
) -> list[Source]:
    """The same for matrix `name` of one routed expert, out of the layer's `experts`."""
    prefix = f"model.layers.{layer}."
    for stacked in (*_STACKED_EXPERTS[name], f"block_sparse_moe.experts.{name}_proj"):
        if prefix + stacked in present:
            return [Source(prefix + stacked, (experts, *shape), expert)]
    if f"{prefix}block_sparse_moe.router.layer.weight" in present:  # name what is missing as this checkpoint would
        return [Source(prefix + _STACKED_EXPERTS[name][1], (experts, *shape), expert)]
    parts = _MLP_PARTS[name]
    return [Source(f"{prefix}mlp.experts.{expert}.{p}.weight", (shape[0] // len(parts), shape[1])) for p in parts]


def _first_present(names: list[str], present: Container[str]) -> str:
    return next((name for name in names if name in present), names[0])
