"""Poolside's Laguna."""

import logging
from dataclasses import replace
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.spec import MAX_POSITIONS, AttentionSpec, LayerSpec, ModelSpec, MoeSpec, RopeSpec
from .config import Config, max_positions, mtp_count, only, per_layer, size, table
from .parts import ATTENTION_KINDS, mlp_type, model_of, renamed, rope_of, yarn_attention_factor

log = logging.getLogger(__name__)


def laguna(config: Config) -> ModelSpec:
    only(config, "moe_apply_router_weight_on_input", False)
    only(config, "norm_topk_prob", True)
    head_dim = size(config, "head_dim", 128)
    moe = MoeSpec(
        experts=size(config, "num_experts"),
        top_k=size(config, "num_experts_per_tok"),
        width=size(config, "moe_intermediate_size"),
        router="sigmoid",
        scale=config.get("moe_routed_scaling_factor", 1.0),
        logit_cap=config.get("moe_router_logit_softcapping", 0.0),
    )
    kinds = per_layer(config, "layer_types", lambda _: "full_attention", ATTENTION_KINDS)
    ropes = {kind: _laguna_rope(config, kind, head_dim) for kind in set(kinds)}
    all_heads = per_layer(config, "num_attention_heads_per_layer", lambda _: size(config, "num_attention_heads"))
    gates = per_layer(config, "gating_types", lambda _: config.get("gating", True))
    mlps = per_layer(config, "mlp_layer_types", lambda index: mlp_type(config, index, [0]), ("dense", "sparse"))

    layers = []
    for kind, heads, gating, mlp in zip(kinds, all_heads, gates, mlps, strict=True):
        gate: Any = "per-head" if gating is True else None if gating is False else str(gating).replace("_", "-")
        attention = AttentionSpec(
            heads=heads,
            kv_heads=size(config, "num_key_value_heads", 8),
            head_dim=head_dim,
            rope=ropes[kind],
            scale=head_dim**-0.5,
            window=size(config, "sliding_window", 512, MAX_POSITIONS) if kind == "sliding_attention" else None,
            qk_norm=True,
            gate=gate,
            bias=config.get("attention_bias", False),
        )
        if mlp == "dense":
            layers.append(LayerSpec(attention, size(config, "intermediate_size")))
        else:
            layers.append(LayerSpec(attention, config.get("shared_expert_intermediate_size", 512), moe))
    mtp = None
    if mtp_count(config):  # the first global layer's attention, the last layer's MLP
        if "full_attention" not in kinds:
            raise LagunaError("num_nextn_predict_layers needs a full_attention layer in layer_types.")
        mtp = replace(layers[-1], attention=layers[kinds.index("full_attention")].attention)
    return model_of(config, layers, 131072, mtp)


def _laguna_rope(config: Config, kind: str, head_dim: int) -> RopeSpec:
    sliding = kind == "sliding_attention"
    given = table(config, "rope_parameters") or table(config, "rope_scaling")
    if not given and "rope_theta" not in config:
        return RopeSpec(10_000.0, head_dim) if sliding else RopeSpec(500_000.0, head_dim // 2)
    if "full_attention" in given or "sliding_attention" in given:
        settings = table(given, kind)
    else:  # one flat table, which describes the global layers
        settings = table(config, "swa_rope_parameters") if sliding else {"rope_type": "default", **renamed(given)}
    if not settings:
        raise LagunaError(f"rope_parameters has no entry for the {kind} layers.")
    # A partial_rotary_factor at the top level is meant for the global layers alone.
    inherited = ["rope_theta"] if sliding else ["rope_theta", "partial_rotary_factor"]
    settings = {**{key: config[key] for key in inherited if key in config}, **settings}

    rope = rope_of(settings, head_dim, max_positions(config, 131072))
    if rope.kind == "yarn" and rope.factor > 1 and rope.attention_factor == 1:
        rope = replace(rope, attention_factor=yarn_attention_factor(rope.factor))
        log.warning(
            "This config gives attention_factor 1.0 with a YaRN factor of %g. Using %.4f, as Poolside's later "
            "configs do; transformers would use 1.0.",
            *(rope.factor, rope.attention_factor),
        )
    return rope
