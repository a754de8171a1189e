"""Tiny Qwen, Gemma and GLM checkpoints as GGUF files, rearranged as llama.cpp's converter does.

Nothing here uses laguna_lab: the metadata comes from the config, and the tensors' names from the gguf package.
"""

import re

import gguf
import numpy as np

from .gguf_files import add_metadata, encode, finish, text_metadata
from .tiny_weights import random_tensors

ARCHITECTURES = {
    **{"qwen2": "qwen2", "qwen3": "qwen3", "gemma2": "gemma2", "glm_moe_dsa": "glm-dsa"},
    **{"qwen3_5_text": "qwen35", "qwen3_5_moe": "qwen35moe"},
}
_KEYS = {  # GGUF's, and the config's
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head.norm"}
_NEXTN = (
    r"model\.layers\.(\d+)\.(eh_proj|enorm|hnorm|shared_head\.norm)\.weight"  # the package has these only for others
)


def metadata_of(config):
    """Without the architecture's prefix."""
    text = config.get("text_config", config)
    text = text | text.get("rope_parameters", {})
    keys = {ours: text[theirs] for ours, theirs in _KEYS.items() if theirs in text}
    mtp = text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers", 0)
    keys |= {"block_count": text["num_hidden_layers"] + mtp, "nextn_predict_layers": mtp or None}
    if text["model_type"] == "gemma2":
        keys["attention.sliding_window"] = text["sliding_window"]
        # The converter writes neither this nor rope's base, as all published models have the usual ones.
        keys["attention.scale"] = text["query_pre_attn_scalar"] ** -0.5
    if text["model_type"].startswith("qwen3_5"):
        keys["ssm.inner_size"] = text["linear_num_value_heads"] * text["linear_value_head_dim"]
        keys["rope.dimension_count"] = int(text["head_dim"] * text["partial_rotary_factor"])
        keys["rope.dimension_sections"] = [*text["mrope_section"], 0]
        keys["full_attention_interval"] = text.get("full_attention_interval", 4)
        if kinds := text.get("layer_types"):
            keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds] + [False] * mtp
    if text["model_type"] == "glm_moe_dsa":
        turned = text["qk_rope_head_dim"]
        keys |= {"attention.key_length": text["kv_lora_rank"] + turned, "attention.value_length": text["kv_lora_rank"]}
        keys |= {"attention.key_length_mla": text["qk_nope_head_dim"] + turned, "attention.head_count_kv": 1}
        keys |= {"attention.indexer.types": [kind == "full" for kind in text["indexer_types"]]}
        keys |= {"expert_count": text["n_routed_experts"], "expert_shared_count": 1, "expert_weights_norm": True}
    return keys


def tensors_of(config, merged=False):
    """By GGUF's names. `merged` stacks a delta net's projections in pairs, as newer files of dense models do."""
    text, architecture = config.get("text_config", config), ARCHITECTURES[config["model_type"]]
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stacks = gguf.get_tensor_name_map(number, metadata_of(config)["block_count"]), {}
    for name, weights in _rearranged(text, random_tensors(config)):
        if nextn := re.fullmatch(_NEXTN, name):
            name = f"blk.{nextn[1]}.nextn.{nextn[2].replace('.', '_')}.weight"
        else:
            name = names.get_name(re.sub(r"experts\.\d+", "experts", name), (".weight", ".bias"))
        stacks.setdefault(name, []).append(weights)
    tensors = {name: np.stack(stack) if "_exps" in name else stack[0] for name, stack in stacks.items()}
    for layer in [name.removesuffix("ssm_a") for name in tensors if merged and name.endswith("ssm_a")]:
        for both, pair in (("attn_qkv_gate", ("attn_qkv", "attn_gate")), ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"))):
            tensors[f"{layer}{both}.weight"] = np.concatenate([tensors.pop(f"{layer}{each}.weight") for each in pair])
    return tensors


def _rearranged(config, tensors):
    count, adds_one = config["num_hidden_layers"], config["model_type"].startswith(("gemma2", "qwen3_5"))
    for name, weights in tensors.items():
        name = name.replace("language_model.", "").replace("_correction_bias", "_correction.bias")
        name = re.sub(r"^mtp\.layers\.(\d+)", lambda found: f"model.layers.{count + int(found[1])}", name)
        name = re.sub(r"^mtp\.(\w+)", lambda found: f"model.layers.{count}.{_MTP[found[1]]}", name)
        if "visual" in name:
            continue
        if "linear_attn" in name:
            yield name.replace("dt_bias", "dt_proj.bias"), _tiled(config, name, weights)
        elif "kv_b_proj" in name:
            by_head = weights.reshape(config["num_attention_heads"], -1, weights.shape[1])
            keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
            yield from ((name.replace("kv_b", "k_b"), keys.swapaxes(1, 2)), (name.replace("kv_b", "v_b"), values))
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            pieces = ["gate", "up"] if "gate_up" in name else ["down"]
            for piece, stack in zip(pieces, np.split(weights, len(pieces), axis=1), strict=True):
                yield from ((f"{name.rpartition('.')[0]}.{piece}_proj.weight", expert) for expert in stack)
        else:
            yield name, weights + 1 if adds_one and name.endswith("norm.weight") else weights


def _tiled(config, name, weights):
    """A delta net's tensor with its value heads dealt out to the key heads in turns."""
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    order = np.arange(heads).reshape(config["linear_num_key_heads"], -1).T.ravel()
    channels = (order[:, None] * size + np.arange(size)).ravel()
    if "norm" in name:
        return weights
    if "out_proj" in name:
        return weights[:, channels]
    if any(part in name for part in ("_qkv", "_z", "conv1d")):  # the values' channels come last
        first = len(weights) - len(channels)
        return np.concatenate([weights[:first], weights[first + channels]]).squeeze()
    return -np.exp(weights[order]) if "A_log" in name else weights[order]


def write_gguf(path, config, tensors=None, kind_of=lambda name: "F32", changes=None, others=None):
    """Returns what the file's tensors mean. `changes` has keys under the architecture's name, and `others` the rest."""
    architecture, meant = ARCHITECTURES[config["model_type"]], {}
    writer = gguf.GGUFWriter(path, architecture)
    keys = {f"{architecture}.{key}": value for key, value in (metadata_of(config) | (changes or {})).items()}
    add_metadata(writer, keys | text_metadata() | (others or {}))
    for name, weights in (tensors or tensors_of(config)).items():
        kind = gguf.GGMLQuantizationType[kind_of(name) if weights.ndim > 1 else "F32"]
        if weights.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F32
        data, meant[name] = encode(name, np.ascontiguousarray(weights), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return meant
