"""Qwen2, Qwen3, and Qwen3.5, whose architecture is also that of Qwen3.6."""

from dataclasses import replace

from laguna_lab.errors import whole_number
from laguna_lab.spec import MAX_POSITIONS, AttentionSpec, DeltaNetSpec, LayerSpec, ModelSpec
from .config import Config, layer_count, mtp_count, only, per_layer, size
from .parts import ATTENTION_KINDS, mlp_type, model_of, plain_attention, softmax_experts

_POSITIONS = 32768


def qwen2(config: Config) -> ModelSpec:
    attention = plain_attention({"max_position_embeddings": _POSITIONS, **config})
    return _dense_model(config, replace(attention, bias=True, out_bias=False))


def qwen3(config: Config) -> ModelSpec:
    attention = plain_attention({"max_position_embeddings": _POSITIONS, "head_dim": 128, **config})
    return _dense_model(config, replace(attention, qk_norm=True))


def _dense_model(config: Config, attention: AttentionSpec) -> ModelSpec:
    """Published configs state a window that they do not use. If it is used, the later layers slide."""
    only(config, "use_sliding_window", False, True)
    windows: dict[str, int | None] = {"full_attention": None}
    first_sliding = layer_count(config)
    if config.get("use_sliding_window") and config.get("sliding_window") != 0:
        windows["sliding_attention"] = size(config, "sliding_window", 4096, MAX_POSITIONS)
        first_sliding = whole_number("max_window_layers", config.get("max_window_layers", 28), 0)
    kinds = per_layer(config, "layer_types", lambda index: ATTENTION_KINDS[index >= first_sliding], tuple(windows))
    layers = [LayerSpec(replace(attention, window=windows[kind]), size(config, "intermediate_size")) for kind in kinds]
    return model_of(config, layers, _POSITIONS)


def qwen3_moe(config: Config) -> ModelSpec:
    only(config, "use_sliding_window", False)
    attention = replace(plain_attention({"num_key_value_heads": 4, **config}), qk_norm=True)
    layers = [
        LayerSpec(attention, size(config, "intermediate_size"))
        if mlp_type(config, index, []) == "dense"
        else LayerSpec(attention, 0, softmax_experts(config, "moe_intermediate_size"))
        for index in range(layer_count(config))
    ]
    return model_of(config, layers, _POSITIONS)


def qwen3_5(config: Config) -> ModelSpec:
    attention = _gated_attention({"num_key_value_heads": 4, **config})
    return _hybrid_model(config, LayerSpec(attention, size(config, "intermediate_size")))


def qwen3_5_moe(config: Config) -> ModelSpec:
    only(config, "norm_topk_prob", True)
    only(config, "mlp_only_layers", [])
    only(config, "decoder_sparse_step", 1)
    attention = _gated_attention({"num_key_value_heads": 2, **config})
    moe = replace(softmax_experts(config, "moe_intermediate_size"), normalize=True)
    shared = size(config, "shared_expert_intermediate_size", 512)
    return _hybrid_model(config, LayerSpec(attention, shared, moe, shared_gate=True))


def _gated_attention(config: Config) -> AttentionSpec:
    """Qwen3.5's multimodal rope gives all its sections one position in text, so it is ordinary rope here."""
    only(config, "attention_bias", False)  # the gate would have a bias too
    only(config, "attn_output_gate", True)
    defaults = {"max_position_embeddings": _POSITIONS, "head_dim": 256, "partial_rotary_factor": 0.25}
    attention = plain_attention(defaults | config, partial_rope=True)
    return replace(attention, qk_norm=True, gate="per-element", gate_function="sigmoid")


def _hybrid_model(config: Config, attending: LayerSpec) -> ModelSpec:
    """Most layers have a delta net instead of attention. The MTP layer has attention."""
    only(config, "output_gate_type", "silu", "swish")
    only(config, "mtp_use_dedicated_embeddings", False)
    delta_net = DeltaNetSpec(
        key_heads=size(config, "linear_num_key_heads", 16),
        value_heads=size(config, "linear_num_value_heads", 32),
        key_dim=size(config, "linear_key_head_dim", 128),
        value_dim=size(config, "linear_value_head_dim", 128),
        taps=size(config, "linear_conv_kernel_dim", 4),
    )
    by_kind = {"full_attention": attending, "linear_attention": replace(attending, attention=delta_net)}

    def usual_kind(index: int) -> str:
        return "linear_attention" if (index + 1) % size(config, "full_attention_interval", 4) else "full_attention"

    layers = [by_kind[kind] for kind in per_layer(config, "layer_types", usual_kind, tuple(by_kind))]
    return model_of(config, layers, _POSITIONS, attending if mtp_count(config) else None)
