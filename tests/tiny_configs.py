"""The config.json of each tiny checkpoint."""

VOCAB = 267  # 256 bytes, 5 added tokens and 6 unused: not a multiple of anything

_YARN = {"rope_type": "yarn", "rope_theta": 500000.0, "partial_rotary_factor": 0.5, "beta_slow": 1.0}
_PLAIN = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0}
_COMMON = {"vocab_size": VOCAB, "hidden_size": 64, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
_LLAMA = {
    **_COMMON,
    "model_type": "llama",
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 10000.0,
}
_UNEVEN = {**_LLAMA, "hidden_size": 54, "num_hidden_layers": 3, "intermediate_size": 75, "num_attention_heads": 3}
_UNEVEN |= {"num_key_value_heads": 1, "rope_theta": 50000.0}
_QWEN3_5 = {
    **{key: value for key, value in _UNEVEN.items() if key != "rope_theta"},
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "rope_parameters": {**_PLAIN, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1], "mrope_interleaved": True},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 20,
    "linear_conv_kernel_dim": 4,
}


def _laguna(sliding_heads, factor, length, beta_fast, **changes):
    yarn = {**_YARN, "factor": factor, "original_max_position_embeddings": length, "beta_fast": beta_fast}
    return {
        **_COMMON,
        "model_type": "laguna",
        "num_hidden_layers": 5,
        "intermediate_size": 96,
        "head_dim": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_attention_heads_per_layer": [4, sliding_heads, sliding_heads, sliding_heads, 4],
        "layer_types": ["full_attention", *["sliding_attention"] * 3, "full_attention"],
        "mlp_layer_types": ["dense", *["sparse"] * 4],
        "sliding_window": 16,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "moe_routed_scaling_factor": 2.5,
        "gating": "per-head",
        "rope_parameters": {"full_attention": yarn, "sliding_attention": dict(_PLAIN)},
        **changes,
    }


CONFIGS = {
    "laguna-s": _laguna(6, 128.0, 256, 32.0, gating_types=["per_head"] * 5, mlp_only_layers=[0]),
    "laguna-xs.2": _laguna(8, 64.0, 128, 64.0, gating=True, partial_rotary_factor=0.5),
    "laguna-xs-2.1": _laguna(8, 32.0, 256, 64.0, moe_router_logit_softcapping=1.5),
    "laguna-m.1": _laguna(
        *(4, 32.0, 128, 32.0),
        gating="per-element",
        layer_types=["full_attention"] * 5,
        mlp_layer_types=["dense"] * 3 + ["sparse"] * 2,
        num_experts_per_tok=5,
    ),
    "laguna-odd-sizes": _laguna(
        *(18, 8.0, 64, 8.0),
        hidden_size=37,
        head_dim=20,
        intermediate_size=41,
        moe_intermediate_size=13,
        shared_expert_intermediate_size=7,
        num_experts=5,
        sliding_window=77,
        attention_bias=True,
    ),
    "granite": {
        **_LLAMA,
        "model_type": "granitemoe",
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
    "olmoe": {**_LLAMA, "model_type": "olmoe", "intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 3},
    "qwen3-moe": {
        **_LLAMA,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "head_dim": 32,
        "moe_intermediate_size": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "llama-linear": {
        **_LLAMA,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "llama-yarn": {
        **_LLAMA,
        "head_dim": 6,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "llama-3": {
        **_LLAMA,
        "num_key_value_heads": 4,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    # From here on, sizes are uneven wherever the spec allows.
    "qwen2": {
        **_UNEVEN,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 2,
        "tie_word_embeddings": True,
    },
    "qwen2.5": {**_UNEVEN, "model_type": "qwen2", "use_sliding_window": False, "sliding_window": 21},
    "qwen3": {**_UNEVEN, "model_type": "qwen3", "head_dim": 22},
    "gemma2": {
        **_UNEVEN,
        "model_type": "gemma2",
        "head_dim": 22,
        "hidden_act": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 13,
        "sliding_window": 21,
        "attn_logit_softcapping": 2.5,
        "final_logit_softcapping": 3.5,
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 54},
        "text_config": {
            **_QWEN3_5,
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
            "num_experts": 11,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 19,
            "shared_expert_intermediate_size": 21,
            "mtp_num_hidden_layers": 1,
        },
    },
    "qwen3.5": {
        **_QWEN3_5,
        "model_type": "qwen3_5_text",
        "full_attention_interval": 2,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 35,
        "linear_value_head_dim": 9,
        "linear_conv_kernel_dim": 3,
        "tie_word_embeddings": True,
    },
    "glm": {
        **_UNEVEN,
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 4,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "q_lora_rank": 29,
        "kv_lora_rank": 48,
        "qk_nope_head_dim": 13,
        "qk_rope_head_dim": 6,
        "v_head_dim": 16,
        "indexer_types": ["full", "shared", "full", "shared"],
        "index_n_heads": 21,  # with few, ReLU would make exact ties at 0
        "index_head_dim": 14,
        "index_topk": 27,  # chosen so that no token of PROMPT has a near tie at the last place
        "first_k_dense_replace": 1,
        "n_routed_experts": 11,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    },
}
CONFIGS["laguna-xs.2"]["rope_parameters"]["original_max_position_embeddings"] = 128  # stray, as published
