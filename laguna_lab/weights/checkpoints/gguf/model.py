"""GGUF metadata -> ModelSpec. What the metadata leaves out is inferred from the tensors that are present."""

from dataclasses import replace
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.spec import (
    MAX_LAYERS,
    MAX_POSITIONS,
    AttentionSpec,
    DeltaNetSpec,
    IndexerSpec,
    LatentSpec,
    LayerSpec,
    MixerSpec,
    ModelSpec,
    MoeSpec,
    RopeSpec,
)
from laguna_lab.weights.checkpoints.families.parts import yarn_attention_factor
from .families import ROPE_DIVISORS, Metadata


def spec_from_metadata(meta: Metadata) -> ModelSpec:
    for key in ("attention.clamp_kqv", "attention.max_alibi_bias"):
        meta.only(key, 0)
    meta.only("attention.causal", True)
    if rotated := next((key for key in meta.all if ".hadamard." in key), None):
        raise LagunaError(f"A rotation of activations, as {rotated!r:.60} declares, is not supported.")
    tokens, embedding = meta.all.get("tokenizer.ggml.tokens"), meta.tensors.get("token_embd.weight")
    listed = len(tokens) if isinstance(tokens, list) and tokens else embedding.shape[0] if embedding else None
    count = meta.size("block_count", limit=MAX_LAYERS) - meta.size("nextn_predict_layers", default=0)
    has_mtp = meta.get("nextn_predict_layers") and any(name.startswith(f"blk.{count}.") for name in meta.tensors)
    hidden = meta.size("embedding_length")
    return ModelSpec(
        vocab_size=meta.size("vocab_size", default=listed, limit=1 << 22),
        hidden_size=hidden,
        layers=tuple(_layer(meta, index) for index in range(count)),
        max_positions=meta.size("context_length", limit=MAX_POSITIONS),
        norm_eps=meta.number("attention.layer_norm_rms_epsilon", default=1e-5),
        tied_head="output.weight" not in meta.tensors,
        embedding_scale=meta.number("embedding_scale", default=hidden**0.5 if meta.family.gemma else 1.0),
        residual_scale=meta.number("residual_scale", default=1.0),
        logit_divisor=meta.number("logit_scale", default=1.0),
        logit_cap=meta.cap("final_logit_softcapping", 30.0),
        mtp=_layer(meta, count, is_mtp=True) if has_mtp else None,
    )


def _layer(meta: Metadata, index: int, is_mtp: bool = False) -> LayerSpec:
    family, attention = meta.family, _mixer(meta, index, is_mtp)
    if meta.tensor(index, "ffn_gate.weight") or not meta.size("expert_count", default=0):
        width, bias = meta.size("feed_forward_length", layer=index), bool(meta.tensor(index, "ffn_gate.bias"))
        return LayerSpec(attention, width, None, bias, "gelu" if family.gemma else "silu", post_norms=family.gemma)

    meta.only("expert_gating_func", 0, 2 if family.router == "sigmoid" else 1)
    meta.only("expert_group_count", 0, 1)
    stack = meta.tensor(index, "ffn_down_exps.weight")
    moe = MoeSpec(
        experts=meta.size("expert_count"),
        top_k=meta.size("expert_used_count", layer=index),
        width=meta.size("expert_feed_forward_length", default=stack.shape[-1] if stack else None, layer=index),
        router=family.router,
        scale=meta.number("expert_weights_scale", default=1.0),
        logit_cap=meta.number("router_logit_softcapping", default=0.0) if family.router == "sigmoid" else 0.0,
        normalize=meta.get("expert_weights_norm", default=family.normalize),
    )
    shared = meta.tensor(index, "ffn_down_shexp.weight")
    width = meta.size("expert_shared_feed_forward_length", default=shared.shape[-1] if shared else 0, layer=index)
    return LayerSpec(attention, width, moe, shared_gate=family.hybrid and width > 0)


def _mixer(meta: Metadata, index: int, is_mtp: bool) -> MixerSpec:
    if meta.family.latent:
        return _latent_attention(meta, is_mtp or _has_indexer(meta, index))
    if meta.family.hybrid and not is_mtp and _is_recurrent(meta, index):
        return _delta_net(meta)
    return _attention(meta, index)


def _attention(meta: Metadata, index: int) -> AttentionSpec:
    family, heads = meta.family, meta.size("attention.head_count", layer=index)
    head_dim = meta.size("attention.key_length", default=meta.size("embedding_length") // heads)
    meta.only("attention.value_length", head_dim)
    window = _window(meta, index)
    if window and family.gated:
        theta = meta.number("rope.freq_base_swa", default=10_000.0)
        rope = RopeSpec(theta, meta.size("rope.dimension_count_swa", default=head_dim))
    else:
        rope = replace(_rope(meta, head_dim), divisors=meta.rope_divisors)
    if family.interleaved and (rope.dims != head_dim or head_dim % 2):
        raise LagunaError(f"A rope over {rope.dims} of a head's {head_dim} dimensions is not supported here.")

    gate: Any = "per-element" if family.hybrid else None
    if family.gated:
        weights = meta.tensor(index, "attn_gate.weight")
        gate = "per-element" if weights and weights.shape[0] != heads else "per-head"
    # The file lacks Gemma's query_pre_attn_scalar. It is the head size, except in the model of 46 layers (27B).
    scalar = meta.size("embedding_length") // heads if family.gemma and meta.get("block_count") == 46 else head_dim
    bias = bool(meta.tensor(index, "attn_q.bias", "attn_qkv.bias")) and not family.hybrid
    return AttentionSpec(
        heads=heads,
        kv_heads=meta.size("attention.head_count_kv", default=heads, layer=index),
        head_dim=head_dim,
        rope=rope,
        scale=meta.number("attention.scale", default=max(scalar, 1) ** -0.5),
        window=window or None,
        qk_norm=family.qk_norm,
        gate=gate,
        bias=bias,
        norm_across_heads=family.norm_across_heads,
        gate_function="sigmoid" if family.hybrid else "softplus",
        out_bias=not bias or meta.architecture != "qwen2",
        score_cap=meta.cap("attn_logit_softcapping", 50.0),
    )


def _window(meta: Metadata, index: int) -> int:
    """The sliding window, or 0. Unless listed, the first of Laguna's four layers is global; the second of Gemma's."""
    gemma, key = meta.family.gemma, "attention.sliding_window_pattern"
    if not (gemma or meta.family.gated):
        return 0
    window = meta.size("attention.sliding_window", default=4096 if gemma else 0, limit=MAX_POSITIONS)
    if window and (slides := meta.flag(key, layer=index)) is None:
        slides = bool((index + 1) % meta.size(key, default=2) if gemma else index % meta.size(key, default=4))
    return window if window and slides else 0


def _is_recurrent(meta: Metadata, index: int) -> bool:
    listed = meta.flag("attention.recurrent_layers", layer=index)
    return (index + 1) % meta.size("full_attention_interval", default=4) > 0 if listed is None else listed


def _delta_net(meta: Metadata) -> DeltaNetSpec:
    """GGUF stores a delta net's sizes under the keys of state-space models."""
    meta.only("ssm.v_head_reordered", True)  # Ollama's word for `tiled`
    key_heads, value_heads = meta.size("ssm.group_count"), meta.size("ssm.time_step_rank")
    key_dim, value_dim = meta.size("ssm.state_size"), meta.size("ssm.inner_size") // value_heads
    return DeltaNetSpec(key_heads, value_heads, key_dim, value_dim, meta.size("ssm.conv_kernel"), tiled=True)


def _has_indexer(meta: Metadata, index: int) -> bool:
    """Older files have no list. Then GLM-5.2, known by its context, has one in layers 0, 1, 2, 6, 10 and so on."""
    if (listed := meta.flag("attention.indexer.types", layer=index)) is not None:
        return listed
    return meta.size("context_length", limit=MAX_POSITIONS) < 1 << 20 or index < 2 or index % 4 == 2


def _latent_attention(meta: Metadata, has_indexer: bool) -> LatentSpec:
    meta.only("rope.scaling.yarn_log_multiplier", 0)
    meta.cap("attn_logit_softcapping", 0.0)
    rope, query_dim = _rope(meta, meta.size("rope.dimension_count")), meta.size("attention.key_length_mla")
    indexer = IndexerSpec(meta.size("attention.indexer.head_count"), meta.size("attention.indexer.key_length"))
    return LatentSpec(
        heads=meta.size("attention.head_count"),
        q_rank=meta.size("attention.q_lora_rank"),
        kv_rank=meta.size("attention.kv_lora_rank"),
        plain_dim=query_dim - rope.dims,
        value_dim=meta.size("attention.value_length_mla"),
        rope=rope,
        scale=query_dim**-0.5,
        top_k=meta.size("attention.indexer.top_k"),
        indexer=indexer if has_indexer else None,
    )


def _rope(meta: Metadata, head_dim: int) -> RopeSpec:
    theta = meta.number("rope.freq_base", default=10_000.0)
    rope = RopeSpec(theta, meta.size("rope.dimension_count", default=head_dim))
    kind: Any = meta.get("rope.scaling.type") or "linear"
    factor = meta.number("rope.scaling.factor", "rope.scale_linear", default=1.0)
    if kind in ("none", "default") or (kind in ("linear", "yarn") and factor == 1):
        return rope
    if kind == "llama3" and ROPE_DIVISORS in meta.tensors:  # that tensor holds the scaling
        return rope
    if kind == "linear":
        return replace(rope, kind=kind, factor=factor)
    length = meta.size("rope.scaling.original_context_length", "context_length", limit=MAX_POSITIONS)
    scaled = replace(rope, kind=kind, factor=factor, original_length=length)
    if kind == "llama3":
        fast = meta.number("rope.scaling.high_freq_factor", default=4.0)
        return replace(scaled, fast=fast, slow=meta.number("rope.scaling.low_freq_factor", default=1.0))
    fast = meta.number("rope.scaling.yarn_beta_fast", default=32.0)
    slow = meta.number("rope.scaling.yarn_beta_slow", default=1.0)
    # yarn_attn_factor is ignored, as llama.cpp ignores it: writers disagree on whether it includes the derived factor.
    return replace(scaled, fast=fast, slow=slow, attention_factor=yarn_attention_factor(factor))
