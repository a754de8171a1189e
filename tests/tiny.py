"""Tiny random checkpoints of each supported model, under the published tensor names.

The weights come from numpy's frozen RandomState, so they never change: data/reference_logits.npz holds what
transformers makes of them. `python -m tests.slow.reference` writes that file again.
"""

import copy
import json
import zlib
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from laguna_lab.backend import Batch, Phase, Span
from laguna_lab.kernels.jit import using_threads
from laguna_lab.kernels.tiles import unpack_rows
from laguna_lab.model.state import capacity_for
from laguna_lab.store.manifest import Manifest

VOCAB = 267  # 256 bytes, 5 added tokens and 6 unused: not a multiple of anything
BOS, THINK, END_THINK, ASSISTANT, END = range(256, 261)
PROMPT = np.random.RandomState(0).randint(VOCAB, size=450).tolist()  # many windows long; every ring wraps twice
KEPT = slice(14, None, 15)  # the positions in reference_logits.npz

DATA = Path(__file__).parent / "data"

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
}
CONFIGS["laguna-xs.2"]["rope_parameters"]["original_max_position_embeddings"] = 128  # stray, as published

# Laguna's markup. Like many templates, it leaves the reasoning of earlier turns out.
TEMPLATE = """{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for message in messages %}
{% if message.role == "assistant" %}
{% generation %}<assistant></think>{{ message.content }}</assistant>{% endgeneration %}
{% else %}
<{{ message.role }}>{{ message.content }}</{{ message.role }}>
{% endif %}
{% endfor %}
<assistant>{{ "<think>" if enable_thinking else "</think>" }}"""


def config_of(name):
    return copy.deepcopy(CONFIGS[name])


def random_tensors(config):
    tensors = {}
    hidden, laguna = config["hidden_size"], config["model_type"] == "laguna"
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])

    def add(name, *shape, mean=0.0, spread=None):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        tensors[name] = (mean + noise * (spread or shape[-1] ** -0.5)).astype(np.float32)
        return tensors[name]

    def linear(name, rows, columns, bias=False):
        if bias:
            add(f"{name}.bias", rows, spread=0.3)
        return add(f"{name}.weight", rows, columns)

    def mlp(name, width, gain=1):
        linear(f"{name}.gate_proj", width, hidden, config.get("mlp_bias"))
        linear(f"{name}.up_proj", width, hidden, config.get("mlp_bias"))[:] *= gain
        linear(f"{name}.down_proj", hidden, width, config.get("mlp_bias"))[:] *= 6 if gain > 1 else 1

    add("model.embed_tokens.weight", VOCAB, hidden, spread=1 / config.get("embedding_multiplier", 1))
    add("model.norm.weight", hidden, mean=1, spread=0.2)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", VOCAB, hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        heads = config["num_attention_heads_per_layer"][index] if laguna else config["num_attention_heads"]
        for norm in ("input_layernorm", "post_attention_layernorm"):
            add(f"{layer}.{norm}.weight", hidden, mean=1, spread=0.2)
        bias = config.get("attention_bias")
        for part, count in (("q", heads), ("k", config["num_key_value_heads"]), ("v", config["num_key_value_heads"])):
            linear(f"{layer}.self_attn.{part}_proj", count * head_dim, hidden, bias)
        out = linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, bias)

        if laguna or "num_experts" in config:
            for norm, count in (("q_norm", heads), ("k_norm", config["num_key_value_heads"])):
                size = head_dim * (count if config["model_type"] == "olmoe" else 1)
                add(f"{layer}.self_attn.{norm}.weight", size, mean=1, spread=0.2)
        if laguna:
            per_head = config["gating"] != "per-element"
            gate = linear(f"{layer}.self_attn.g_proj", heads if per_head else heads * head_dim, hidden)
            gate[0] *= 64  # one gate's logit passes 88, where a naive softplus overflows
            out[:, : head_dim if per_head else 1] /= 64

        if config["model_type"] == "granitemoe":
            experts, width = config["num_local_experts"], config["intermediate_size"]
            add(f"{layer}.block_sparse_moe.router.layer.weight", experts, hidden)
            add(f"{layer}.block_sparse_moe.input_linear.weight", experts, 2 * width, hidden)
            add(f"{layer}.block_sparse_moe.output_linear.weight", experts, hidden, width)
        elif laguna and config["mlp_layer_types"][index] == "sparse":
            # As in the real S, the last layer's inputs to down_proj pass 65,504 and its residual reaches 1e6.
            gain = 40_000 if index == config["num_hidden_layers"] - 1 else 1
            linear(f"{layer}.mlp.gate", config["num_experts"], hidden)
            add(f"{layer}.mlp.experts.e_score_correction_bias", config["num_experts"], spread=0.1)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"], gain)
            mlp(f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"], gain)
        elif not laguna and "num_experts" in config and index not in config.get("mlp_only_layers", ()):
            linear(f"{layer}.mlp.gate", config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config.get("moe_intermediate_size", config["intermediate_size"]))
        else:
            mlp(f"{layer}.mlp", config["intermediate_size"])
    return tensors


def byte_tokenizer():
    """One token per byte, and Laguna's kind of added tokens. Its post-processor writes BOS, as does the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens([AddedToken(tag) for tag in ("<think>", "</think>", "<assistant>", "</assistant>")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def write_checkpoint(folder, config, tensors=None, dtype="float32", shards=1, text=True):
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    tensors = random_tensors(config) if tensors is None else tensors
    if dtype != "float32":
        tensors = {k: v.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype) for k, v in tensors.items()}
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    placed = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if placed[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": placed})
    if text:
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "<s>"})
        write_json(folder / "generation_config.json", {"eos_token_id": [BOS, END]})
        (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    return folder


def reference_logits(name):
    with np.load(DATA / "reference_logits.npz") as stored:
        return stored[name]


def error(logits, reference):
    """The largest difference, as a share of the reference's range."""
    return np.abs(logits - reference).max() / np.ptp(reference)


def weight_errors(folder, exact):
    """Each matrix's distance from that of another container, relative to its size. A layer's experts count as one."""

    def matrices(folder):
        manifest, dense = Manifest.read(folder), load_file(folder / "dense.safetensors")
        for name, layout in manifest.matrices.items():
            yield name, unpack_rows(dense[name], layout, np.arange(layout.rows))
        for layer, record in manifest.records.items():
            records = load_file(folder / f"experts-{layer:03}.safetensors")["experts"]
            for name, layout, at in (("gate_up", record.gate_up, 0), ("down", record.down, record.gate_up.nbytes)):
                tiles = (each[at : at + layout.nbytes].reshape(layout.shape) for each in records)
                yield f"layers.{layer}.experts.{name}", [unpack_rows(t, layout, np.arange(layout.rows)) for t in tiles]

    theirs = {name: np.array(matrix, np.float64) for name, matrix in matrices(exact)}
    return {name: np.linalg.norm(ours - theirs[name]) / np.linalg.norm(theirs[name]) for name, ours in matrices(folder)}


def backend_of(model):
    return model.engine.scheduler.backend


def latest(model):
    """The prefix that was lent last."""
    return model.engine.scheduler.prefixes.kept[-1]


def prompt_logits(model, ids):
    return next(model.forced_logits(ids))


def forward(backend, ids, state, all_logits=False):
    """Append `ids` to a state, with no scheduler. Returns the last token's logits [1, V], or all of them [T, V]."""
    rows = []
    for first in range(0, max(len(ids), 1), backend.chunk):
        chunk = list(ids[first : first + backend.chunk])
        if (
            capacity := capacity_for(state.length + len(chunk), state.kv_capacity, backend.context)
        ) != state.kv_capacity:
            state.resize(capacity)
        span = Span(
            state, state.length, chunk, Phase.PREFILL if len(ids) > 1 else Phase.DECODE, len(chunk) if all_logits else 1
        )
        rows.append(np.empty((span.outputs, backend.vocab_size), np.float32))
        with using_threads(backend.threads), np.errstate(all="ignore"):
            list(backend.forward(Batch([span], rows[-1])))
    return np.concatenate(rows) if all_logits else rows[-1]


@contextmanager
def listening(model, listener):
    model.probes.listen(listener)
    try:
        yield
    finally:
        model.probes.stop_listening(listener)


def forced_logits(model, prompt=30, total=50):
    """A prefill, then decode."""
    model.forget()
    return np.array(list(model.forced_logits(PROMPT[:prompt], PROMPT[prompt:total]))).tobytes()
