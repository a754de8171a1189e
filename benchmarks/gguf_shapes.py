"""The metadata and the random tensors of a GGUF file in the shape of Laguna or Qwen3.6, for synthetic.py."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LayerSpec, ModelSpec
from laguna_lab.weights.checkpoints.shapes import shape_spec

FAINT = 0.1  # the gain of what writes to the residual stream, so that the embedding outweighs it
# Either gives the experts' use a Gini coefficient of about 0.53, which is reported for Laguna.
BIAS_SPREAD, LOG_GAIN_SPREAD = 0.06, 0.3


class Random(NamedTuple):
    """A tensor of normal random values."""

    size: tuple[int, ...]
    spread: float | np.ndarray
    mean: float = 0
    rounded: bool = False  # to the file's type. If not, it is float32


Tensors = dict[str, Random]


def gguf_shape(shape: str, layers: int | None) -> tuple[str, dict[str, Any], Tensors]:
    """The architecture, its metadata and the tensors. An MTP layer is left out: neither engine's benchmark drafts."""
    spec, is_qwen = shape_spec(shape, layers), shape == "qwen3.6"
    hidden, last = spec.hidden_size, spec.layers[-1]
    attention = next((layer.attention for layer in spec.layers if isinstance(layer.attention, AttentionSpec)), None)
    if not attention or not last.moe:
        raise ValueError(f"There is no GGUF form of {shape} with {len(spec.layers)} layers.")
    metadata = {
        "block_count": len(spec.layers),
        "vocab_size": spec.vocab_size,
        "context_length": spec.max_positions,
        "embedding_length": hidden,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
        "expert_count": last.moe.experts,
        "expert_used_count": last.moe.top_k,
        "expert_feed_forward_length": last.moe.width,
        "expert_shared_feed_forward_length": last.mlp_width,
        "rope.freq_base": float(attention.rope.theta),
        "rope.dimension_count": attention.rope.dims,
    }
    tensors = {
        "token_embd.weight": _matrix(spec.vocab_size, hidden, gain=math.sqrt(hidden)),
        "output.weight": _matrix(spec.vocab_size, hidden),
        "output_norm.weight": _norm(hidden),
    }
    for index, layer in enumerate(spec.layers):
        own = (_qwen_layer if is_qwen else _laguna_layer)(layer, hidden) | _mlps(layer, hidden)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in own.items()}
    if is_qwen:
        return "qwen35moe", metadata | _qwen_metadata(spec), tensors
    return "laguna", metadata | _laguna_metadata(spec), tensors


def _laguna_metadata(spec: ModelSpec) -> dict[str, Any]:
    mixers = [layer.attention for layer in spec.layers if isinstance(layer.attention, AttentionSpec)]
    rope, sliding = mixers[0].rope, mixers[1]
    return {
        "leading_dense_block_count": 1,
        "feed_forward_length": spec.layers[0].mlp_width,
        "attention.head_count": [mixer.heads for mixer in mixers],
        "attention.sliding_window": sliding.window,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": float(spec.moe_layers[1].scale),
        "rope.freq_base_swa": float(sliding.rope.theta),
        "rope.dimension_count_swa": sliding.rope.dims,
        "rope.scaling.type": rope.kind,
        "rope.scaling.factor": float(rope.factor),
        "rope.scaling.original_context_length": rope.original_length,
        "rope.scaling.yarn_beta_fast": float(rope.fast),
        "rope.scaling.yarn_beta_slow": float(rope.slow),
    }


def _qwen_metadata(spec: ModelSpec) -> dict[str, Any]:
    delta = spec.layers[0].attention
    assert isinstance(delta, DeltaNetSpec)
    return {
        "full_attention_interval": 4,
        "rope.dimension_sections": [11, 11, 10, 0],  # the pairs for each axis of an image. For text, all are alike
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.key_dim,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_dim,
    }


def _laguna_layer(layer: LayerSpec, hidden: int) -> Tensors:
    mixer = layer.attention
    assert isinstance(mixer, AttentionSpec)
    tensors = {"attn_norm.weight": _norm(hidden), "ffn_norm.weight": _norm(hidden), **_attention(mixer, hidden)}
    if moe := layer.moe:
        tensors["ffn_gate_inp.weight"] = Random((moe.experts, hidden), 1 / math.sqrt(hidden))
        tensors["exp_probs_b.bias"] = Random((moe.experts,), BIAS_SPREAD)
    return tensors


def _qwen_layer(layer: LayerSpec, hidden: int) -> Tensors:
    """A softmax router has no bias, so it favours experts by longer rows."""
    mixer, moe = layer.attention, layer.moe
    assert moe
    assert isinstance(mixer, AttentionSpec | DeltaNetSpec)
    log_gains = [NormalDist(0, LOG_GAIN_SPREAD).inv_cdf((e + 0.5) / moe.experts) for e in range(moe.experts)]
    gains = np.random.default_rng(0).permutation(np.exp(log_gains))
    return {
        "attn_norm.weight": _norm(hidden),
        "post_attention_norm.weight": _norm(hidden),
        **(_attention(mixer, hidden) if isinstance(mixer, AttentionSpec) else _delta_net(mixer, hidden)),
        "ffn_gate_inp.weight": Random((moe.experts, hidden), gains[:, None] / math.sqrt(hidden)),
        "ffn_gate_inp_shexp.weight": Random((hidden,), 1 / math.sqrt(hidden)),
    }


def _attention(mixer: AttentionSpec, hidden: int) -> Tensors:
    """A gate for each head is a matrix of its own, and one for each element is part of the queries'."""
    width, kv_width, per_head = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim, mixer.gate == "per-head"
    return {
        "attn_q_norm.weight": _norm(mixer.head_dim),
        "attn_k_norm.weight": _norm(mixer.head_dim),
        "attn_q.weight": _matrix(width if per_head else 2 * width, hidden),
        "attn_k.weight": _matrix(kv_width, hidden),
        "attn_v.weight": _matrix(kv_width, hidden),
        **({"attn_gate.weight": _matrix(mixer.heads, hidden)} if per_head else {}),
        "attn_output.weight": _matrix(hidden, width, gain=FAINT),
    }


def _delta_net(mixer: DeltaNetSpec, hidden: int) -> Tensors:
    heads, width = mixer.value_heads, mixer.value_heads * mixer.value_dim
    return {
        "attn_qkv.weight": _matrix(mixer.channels, hidden),
        "attn_gate.weight": _matrix(width, hidden),
        "ssm_conv1d.weight": Random((mixer.channels, mixer.taps), 1 / math.sqrt(mixer.taps)),
        "ssm_alpha.weight": _matrix(heads, hidden),
        "ssm_beta.weight": _matrix(heads, hidden),
        "ssm_a": Random((heads,), 0, mean=-0.1),
        "ssm_dt.bias": Random((heads,), 0),
        "ssm_norm.weight": _norm(mixer.value_dim),
        "ssm_out.weight": _matrix(hidden, width, gain=FAINT),
    }


def _mlps(layer: LayerSpec, hidden: int) -> Tensors:
    sizes: dict[str, tuple[int, ...]] = {"_shexp" if layer.moe else "": (layer.mlp_width,)}
    if layer.moe:
        sizes["_exps"] = layer.moe.experts, layer.moe.width
    tensors = {}
    for suffix, (*stack, width) in sizes.items():
        tensors[f"ffn_gate{suffix}.weight"] = tensors[f"ffn_up{suffix}.weight"] = _matrix(*stack, width, hidden)
        tensors[f"ffn_down{suffix}.weight"] = _matrix(*stack, hidden, width, gain=FAINT)
    return tensors


def _matrix(*size: int, gain: float = 1) -> Random:
    return Random(size, gain / math.sqrt(size[-1]), rounded=True)


def _norm(size: int) -> Random:
    return Random((size,), 0, mean=1)
