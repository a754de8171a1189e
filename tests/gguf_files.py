"""The tiny checkpoints as GGUF files, written by the gguf package and laid out as llama.cpp's converter does."""

import json
import re
import zlib

import gguf
import numpy as np

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.model.rope import frequencies
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.checkpoints.gguf import blocks
from . import tiny

ARCHITECTURES = {"granitemoe": "granitemoe", "qwen3_moe": "qwen3moe"}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.g_proj": "attn_gate",
    r"self_attn.(\w)_proj": r"attn_\1",
    r"self_attn.(\w_norm)": r"attn_\1",
    "mlp.experts.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp.gate\.|block_sparse_moe.router.layer.": "ffn_gate_inp.",
    r"mlp.experts.\d+.(\w+)_proj": r"ffn_\1_exps",
    r"mlp.shared_expert.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
}
# Wide enough for blocks of 256.
WIDE = {
    **tiny.CONFIGS["laguna-s"],
    **{"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64, "num_experts": 4},
    **{"shared_expert_intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads_per_layer": [4] * 3},
    **{key: tiny.CONFIGS["laguna-s"][key][:3] for key in ("layer_types", "mlp_layer_types", "gating_types")},
}
# The GGUF types that become one of our block formats.
BLOCK_READERS = {name: each for name, each in blocks.BLOCK_READERS.items() if each[0] in BLOCK_TYPES}


def metadata_of(config):
    spec, kind = spec_from_config(config), config["model_type"]
    attention, moe = spec.layers[0].attention, spec.layers[-1].moe
    rope, heads = attention.rope, [layer.attention.heads for layer in spec.layers]
    keys = {
        "block_count": len(spec.layers),
        "context_length": spec.max_positions,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads if kind == "laguna" else heads[0],
        "attention.head_count_kv": attention.kv_heads,
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
    }
    keys |= {"attention.key_length": config["head_dim"]} if "head_dim" in config else {}
    keys |= {"rope.freq_base": rope.theta} if rope.theta != 10_000 else {}
    keys |= {"expert_count": moe.experts, "expert_used_count": moe.top_k} if moe else {}
    if rope.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
    if rope.kind == "yarn":
        keys |= {"rope.scaling.original_context_length": rope.original_length, "rope.scaling.yarn_beta_fast": rope.fast}
    if kind == "granitemoe":
        keys |= {"attention.scale": attention.scale, "embedding_scale": spec.embedding_scale}
        keys |= {"residual_scale": spec.residual_scale, "logit_scale": spec.logit_divisor}
    if kind == "laguna":
        keys |= {"rope.dimension_count": rope.dims, "rope.freq_base_swa": 1e4, "rope.scaling.yarn_attn_factor": 1.0}
        keys |= {"expert_weights_scale": moe.scale, "expert_gating_func": 2, "expert_weights_norm": True}
        keys |= (
            {"attention.sliding_window": config["sliding_window"]}
            if "sliding_attention" in config["layer_types"]
            else {}
        )
    return {f"{ARCHITECTURES.get(kind, kind)}.{key}": value for key, value in keys.items()} | text_metadata()


def text_metadata():
    text = json.loads(tiny.byte_tokenizer().to_str())
    tokens = [*text["model"]["vocab"], *(each["content"] for each in text["added_tokens"])]
    spare = tiny.VOCAB - len(tokens)
    tokenizer = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens + [f"[PAD{n}]" for n in range(spare)]}
    tokenizer |= {"token_type": [1] * 256 + [3] + [4] * 4 + [5] * spare, "add_bos_token": True}
    tokenizer |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.BOS}
    keys = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    return keys | {"tokenizer.chat_template": tiny.TEMPLATE}


def encode(name, weights, kind):
    """The bytes, and what the package says that they mean. It cannot round to K or IQ types, so those are random."""
    try:
        data = gguf.quantize(weights, kind)
    except NotImplementedError:
        block, size = gguf.GGML_QUANT_SIZES[kind]
        data = np.random.RandomState(zlib.crc32(name.encode())).randint(256, size=(weights.size // block, size))
        data = data.astype(np.uint8)
        if kind.name == "NVFP4":
            data[:, :4] = data[:, :4] % 32 + 40  # scales near 1
        elif kind.name == "IQ1_M":  # its unit, 0x0880, is the top nibbles of the last four uint16
            data[:, -7::2] = data[:, -7::2] & 15 | [0, 0x80, 0x80, 0]
        else:
            halves = {"Q6_K": slice(-1, None), "Q3_K": slice(-1, None), "Q2_K": slice(-2, None)}
            data.view(np.float16)[:, halves.get(kind.name, slice(2))] = np.float16(1.37e-4)
        data = data.reshape(*weights.shape[:-1], -1)
    return data, gguf.dequantize(data, kind)


def write_gguf(path, config, kind_of=lambda name: "F32", changes=None, rename=None, **options):
    """Returns the weights that the file holds, under Hugging Face's names. None in `changes` leaves a key out."""
    family, tensors, stacks, factors = config["model_type"], tiny.random_tensors(config), {}, {}
    writer = gguf.GGUFWriter(path, ARCHITECTURES.get(family, family), **options)
    add_metadata(writer, metadata_of(config) | (changes or {}))
    for theirs, weights in tensors.items():
        name = theirs
        for old, new in (NAMES | (rename or {})).items():
            name = re.sub(old, new, name)
        kind = gguf.GGMLQuantizationType[kind_of(name) if weights.ndim > 1 and "_inp" not in name else "F32"]
        data, tensors[theirs] = encode(theirs, weights, kind)
        if kind.name == "NVFP4":  # a factor for each matrix or expert
            factor = np.float32(0.01 + zlib.crc32(theirs.encode()) % 97 / 1e4)
            tensors[theirs] = tensors[theirs] * factor
            factors.setdefault(name.replace(".weight", ".scale"), []).append(factor)
        if family in ("llama", "granitemoe") and re.search(r"attn_[qk]\.", name):
            heads = config["num_attention_heads" if "_q" in name else "num_key_value_heads"]
            data = data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        stacks.setdefault((name, kind), []).append(data)
    for (name, kind), stack in stacks.items():
        writer.add_tensor(name, np.stack(stack) if len(stack) > 1 else stack[0], raw_dtype=kind)
    for name, each in factors.items():
        writer.add_tensor(name, np.array(each))
    if (rope := spec_from_config(config).layers[0].attention.rope).kind == "llama3":
        plain = rope.theta ** -(np.arange(0, rope.dims, 2) / rope.dims)
        writer.add_tensor("rope_freqs.weight", (plain / frequencies(rope)).astype(np.float32))
    finish(writer)
    return tensors


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
