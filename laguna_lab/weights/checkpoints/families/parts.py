"""The parts of a model that several families describe with the same settings."""

from laguna_lab.errors import checked
from laguna_lab.spec import AttentionSpec, LayerSpec, ModelSpec, MoeSpec
from .config import Config, max_positions, only, size
from .rope import rope_of, rope_settings

ATTENTION_KINDS = "full_attention", "sliding_attention"


def plain_attention(config: Config, partial_rope: bool = False) -> AttentionSpec:
    """Llama's attention. With `partial_rope`, the config may have rope turn only a part of each head."""
    heads, settings = size(config, "num_attention_heads"), rope_settings(config)
    head_dim = size(config, "head_dim", size(config, "hidden_size") // heads)
    if not partial_rope:
        for place in (config, settings):
            only(place, "partial_rotary_factor", 1)
    only(config, "rope_interleaved", False)
    rope = rope_of(settings, head_dim, max_positions(config, 2048))
    kv_heads = size(config, "num_key_value_heads", heads)
    return AttentionSpec(heads, kv_heads, head_dim, rope, head_dim**-0.5, bias=config.get("attention_bias", False))


def softmax_experts(config: Config, width_key: str) -> MoeSpec:
    experts = size(config, "num_local_experts" if "num_local_experts" in config else "num_experts")
    top_k, normalize = size(config, "num_experts_per_tok"), config.get("norm_topk_prob", False)
    return MoeSpec(experts, top_k, size(config, width_key), "softmax", normalize=normalize)


def mlp_type(config: Config, index: int, usually_dense: list[int]) -> str:
    dense = checked("mlp_only_layers", config.get("mlp_only_layers", usually_dense), list[int])
    return "dense" if index in dense or (index + 1) % size(config, "decoder_sparse_step", 1) else "sparse"


def model_of(
    config: Config, layers: list[LayerSpec], default_positions: int, mtp: LayerSpec | None = None
) -> ModelSpec:
    return ModelSpec(
        vocab_size=size(config, "vocab_size", limit=1 << 22),
        hidden_size=size(config, "hidden_size"),
        layers=tuple(layers),
        max_positions=max_positions(config, default_positions),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied_head=config.get("tie_word_embeddings", False),
        mtp=mtp,
    )
