"""The parts of a model that several families describe with the same settings: attention, rope and experts."""

import math
from dataclasses import replace

from laguna_lab.errors import checked, real_number
from laguna_lab.spec import MAX_POSITIONS, AttentionSpec, LayerSpec, ModelSpec, MoeSpec, RopeSpec
from .config import Config, max_positions, only, size, table

ATTENTION_KINDS = "full_attention", "sliding_attention"


def plain_attention(config: Config, partial_rope: bool = False) -> AttentionSpec:
    """Llama's attention. With `partial_rope`, the config may apply rope to only a part of each head."""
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


def rope_settings(config: Config) -> Config:
    """The rope's settings, including those that older configs state at the top level."""
    settings = table(config, "rope_scaling") or table(config, "rope_parameters")
    inherited: Config = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    settings = {"rope_theta": 10_000.0, **inherited, **settings}
    if "original_max_position_embeddings" in config:
        settings["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    return settings


def rope_of(settings: Config, head_dim: int, max_positions: int) -> RopeSpec:
    def number(key: str, default: float | None = None) -> float:
        return real_number(f"The rope's {key}", settings.get(key, default), 0)

    dims = int(head_dim * real_number("partial_rotary_factor", settings.get("partial_rotary_factor", 1), 0, 1))
    kind = renamed(settings).get("rope_type", "default")
    rope = RopeSpec(number("rope_theta"), dims, "default" if kind == "llama3" else kind)
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=number("factor"))
    length = size(settings, "original_max_position_embeddings", max_positions, MAX_POSITIONS)
    if kind == "llama3":
        fast, slow = number("high_freq_factor"), number("low_freq_factor")
        return RopeSpec(rope.theta, dims, kind, number("factor"), length, fast, slow)

    factor = number("factor", max_positions / length)
    derived = yarn_attention_factor(factor)
    if number("mscale", 0) and number("mscale_all_dim", 0):
        derived = yarn_attention_factor(factor, number("mscale"))
        derived /= yarn_attention_factor(factor, number("mscale_all_dim"))
    fast, slow = number("beta_fast", 0) or 32.0, number("beta_slow", 0) or 1.0
    truncate = settings.get("truncate", True)
    return RopeSpec(rope.theta, dims, kind, factor, length, fast, slow, truncate, number("attention_factor", derived))


def renamed(settings: Config) -> Config:
    """Older configs say "type" for "rope_type"."""
    return {"rope_type": settings["type"], **settings} if "type" in settings else settings


def yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0
