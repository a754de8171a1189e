"""Llama, and the families that differ from it in a few settings: Granite, OLMoE and Gemma 2."""

from dataclasses import replace

from laguna_lab.errors import real_number
from laguna_lab.spec import MAX_POSITIONS, LayerSpec, ModelSpec, MoeSpec
from .config import Config, layer_count, only, per_layer, size
from .parts import ATTENTION_KINDS, model_of, plain_attention, softmax_experts


def llama(config: Config) -> ModelSpec:
    layer = LayerSpec(plain_attention(config), size(config, "intermediate_size"), None, config.get("mlp_bias", False))
    return model_of(config, [layer] * layer_count(config), 2048)


def granite_moe(config: Config) -> ModelSpec:
    attention = replace(plain_attention(config), scale=config.get("attention_multiplier", 1.0))
    experts, top_k = size(config, "num_local_experts"), size(config, "num_experts_per_tok")
    layer = LayerSpec(attention, 0, MoeSpec(experts, top_k, size(config, "intermediate_size"), "softmax"))
    return replace(
        model_of(config, [layer] * layer_count(config), 2048),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_divisor=config.get("logits_scaling", 1.0),
    )


def olmoe(config: Config) -> ModelSpec:
    only(config, "clip_qkv", None)
    attention = replace(plain_attention(config), qk_norm=True, norm_across_heads=True)
    layer = LayerSpec(attention, 0, softmax_experts(config, "intermediate_size"))
    return model_of({"rms_norm_eps": 1e-5, **config}, [layer] * layer_count(config), 4096)


def gemma2(config: Config) -> ModelSpec:
    only(config, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    only(config, "use_bidirectional_attention", False)
    defaults = {"head_dim": 256, "num_key_value_heads": 4, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    config = defaults | config
    attention = replace(
        plain_attention(config),
        scale=real_number("query_pre_attn_scalar", config.get("query_pre_attn_scalar", 256), 1e-6, 1e9) ** -0.5,
        score_cap=config.get("attn_logit_softcapping", 50.0),
    )
    layers = []
    for kind in per_layer(config, "layer_types", lambda index: ATTENTION_KINDS[index % 2 == 0], ATTENTION_KINDS):
        window = size(config, "sliding_window", 4096, MAX_POSITIONS) if kind == "sliding_attention" else None
        width = size(config, "intermediate_size")
        layers.append(LayerSpec(replace(attention, window=window), width, activation="gelu", post_norms=True))
    spec = model_of(config, layers, 8192)
    return replace(spec, embedding_scale=spec.hidden_size**0.5, logit_cap=config.get("final_logit_softcapping", 30.0))
