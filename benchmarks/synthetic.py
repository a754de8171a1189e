"""Checkpoints of random weights in Laguna's shapes: a GGUF file that llama.cpp runs too, and safetensors."""

import json
import math
import os
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from laguna_lab.checkpoints.checkpoint import wanted_tensors
from laguna_lab.checkpoints.families import spec_from_config
from laguna_lab.checkpoints.names import sources_of
from laguna_lab.checkpoints.shapes import shape_config, shape_spec
from laguna_lab.spec import ModelSpec
from laguna_lab.store.writer import safetensors_header, write_file


def drop_from_page_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_safetensors(folder: Path, shape: str, layers: int, int4: bool) -> Path:
    """One file, so that a shard's size cannot bound a converter's memory. With `int4`, as Poolside's INT4 release."""
    config, entries = shape_config(shape, layers), {}
    if int4:
        groups = {"experts": {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}}
        config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    spec = spec_from_config(config)
    for _, wanted in wanted_tensors(spec):
        for source in sources_of(spec, wanted, ()):
            if int4 and wanted.expert is not None:
                rows, columns = source.shape
                entries[f"{source.name}_packed"] = "I32", (rows, columns // 8)
                entries[f"{source.name}_scale"] = "BF16", (rows, columns // 32)
            else:
                entries[source.name] = "BF16", source.shape  # type: ignore[assignment]
    random = np.random.default_rng(0)
    noise = {"I32": random.integers(1 << 31, size=1 << 22, dtype=np.int32)}
    noise["BF16"] = (
        (random.uniform(0.001, 0.03, 1 << 22) * random.choice([-1, 1], 1 << 22))
        .astype(ml_dtypes.bfloat16)
        .view(np.uint16)
    )
    pieces = [noise[kind][:left] for kind, size in entries.values() for left in range(math.prod(size), 0, -(1 << 22))]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_file(folder / "model.safetensors", [safetensors_header(dict(entries)), *pieces])
    return folder


def write_gguf(path: Path, shape: str, layers: int | None = None, kind: str = "Q4_0") -> Path:
    """A token's id decides its experts, with a bias that favours some. So neighbouring tokens share few of them."""
    spec, random = shape_spec(shape, layers), np.random.default_rng(0)
    writer = gguf.GGUFWriter(part := path.with_suffix(".part"), "laguna")
    for key, value in _metadata(spec).items():
        form = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"laguna.{key}", value, form)
    writer.add_tokenizer_model("none")

    tensors = _tensors(spec)
    unrounded = {name for name, (size, _) in tensors.items() if len(size) == 1 or "gate_inp" in name}
    for name, (size, _) in tensors.items():
        its_kind = gguf.GGMLQuantizationType["F32" if name in unrounded else kind]
        in_bytes = gguf.quant_shape_to_byte_shape(size, its_kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), its_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    blocks, unit, natural_spread = _random_blocks(kind, random)
    block_weights = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    for name, (size, spread) in tensors.items():
        if name in unrounded:
            data = random.normal(name.endswith("norm.weight"), spread, size).astype(np.float32)
        else:
            some = np.roll(blocks, random.integers(len(blocks)), 0)[: len(blocks) - 1]
            data = np.resize(some, (math.prod(size) // block_weights, blocks.shape[1]))
            data.view(np.float16)[:, unit] = spread / natural_spread
        writer.write_tensor_data(data)
    writer.close()
    drop_from_page_cache(part)
    return part.rename(path)


def _random_blocks(kind: str, random: np.random.Generator) -> tuple[np.ndarray, int, float]:
    """Blocks [n, bytes] of a GGUF type; which float16 of one is its scale; and their weights' spread if that is 1."""
    form, unit = gguf.GGMLQuantizationType[kind], -1 if kind == "Q3_K" else 0
    weights, nbytes = gguf.GGML_QUANT_SIZES[form]
    nibbles = random.integers(kind == "Q4_0", 16, (2, (32 << 20) // weights, nbytes), np.uint8)  # Q4_0: -7 to 7
    blocks = nibbles[0] | nibbles[1] << 4
    blocks.view(np.float16)[:, unit] = 1
    return blocks, unit, float(gguf.dequantize(blocks[:4096], form).std())


def _metadata(spec: ModelSpec) -> dict[str, Any]:
    first, second = spec.layers[:2]
    rope, moe = first.attention.rope, spec.moe_layers[1]
    return {
        "block_count": len(spec.layers),
        "vocab_size": spec.vocab_size,
        "context_length": spec.max_positions,
        "embedding_length": spec.hidden_size,
        "leading_dense_block_count": 1,
        "feed_forward_length": first.mlp_width,
        "attention.head_count": [layer.attention.heads for layer in spec.layers],
        "attention.head_count_kv": first.attention.kv_heads,
        "attention.key_length": first.attention.head_dim,
        "attention.value_length": first.attention.head_dim,
        "attention.sliding_window": second.attention.window,
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
        "expert_count": moe.experts,
        "expert_used_count": moe.top_k,
        "expert_feed_forward_length": moe.width,
        "expert_shared_feed_forward_length": second.mlp_width,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": float(moe.scale),
        "rope.freq_base": float(rope.theta),
        "rope.dimension_count": rope.dims,
        "rope.freq_base_swa": float(second.attention.rope.theta),
        "rope.dimension_count_swa": second.attention.rope.dims,
        "rope.scaling.type": rope.kind,
        "rope.scaling.factor": float(rope.factor),
        "rope.scaling.original_context_length": rope.original_length,
        "rope.scaling.yarn_beta_fast": float(rope.fast),
        "rope.scaling.yarn_beta_slow": float(rope.slow),
    }


def _tensors(spec: ModelSpec) -> dict[str, tuple[tuple[int, ...], float]]:
    """Each one's shape and spread. What a layer writes to the residual stream is faint beside the embedding."""
    hidden, tensors = spec.hidden_size, dict[str, tuple[tuple[int, ...], float]]()

    def add(name: str, *size: int, gain: float = 1) -> None:
        tensors[f"{name}.weight"] = size, (gain / math.sqrt(size[-1]) if len(size) > 1 else 0)

    add("token_embd", spec.vocab_size, hidden, gain=math.sqrt(hidden))
    add("output", spec.vocab_size, hidden)
    add("output_norm", hidden)
    for index, layer in enumerate(spec.layers):
        at, heads, head_dim = f"blk.{index}", layer.attention.heads, layer.attention.head_dim
        for name, size in (("attn", hidden), ("ffn", hidden), ("attn_q", head_dim), ("attn_k", head_dim)):
            add(f"{at}.{name}_norm", size)
        kv_rows = layer.attention.kv_heads * head_dim
        for name, rows in (("q", heads * head_dim), ("k", kv_rows), ("v", kv_rows), ("gate", heads)):
            add(f"{at}.attn_{name}", rows, hidden)
        add(f"{at}.attn_output", hidden, heads * head_dim, gain=0.1)
        blocks: dict[str, tuple[int, ...]] = {"_shexp" if layer.moe else "": (layer.mlp_width,)}
        if layer.moe:
            blocks["_exps"] = layer.moe.experts, layer.moe.width
            add(f"{at}.ffn_gate_inp", layer.moe.experts, hidden)
            tensors[f"{at}.exp_probs_b.bias"] = (layer.moe.experts,), 0.06
        for suffix, (*stack, width) in blocks.items():
            add(f"{at}.ffn_gate{suffix}", *stack, width, hidden)
            add(f"{at}.ffn_up{suffix}", *stack, width, hidden)
            add(f"{at}.ffn_down{suffix}", *stack, hidden, width, gain=0.1)
    return tensors
