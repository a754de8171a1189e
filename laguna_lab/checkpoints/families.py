"""config.json -> ModelSpec. All that tells one family of models from another is in this package."""

import logging
import math
import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import LagunaError, real_number, whole_number
from ..spec import MAX_LAYERS, MAX_POSITIONS, MAX_WIDTH, AttentionSpec, LayerSpec, ModelSpec, MoeSpec, RopeSpec

log = logging.getLogger(__name__)

Config = dict[str, Any]

DRAFTER = "This is a DFlash drafter, which cannot run alone. Use the Laguna model that it drafts for."

# Elsewhere null means "the default". Here that would hide a lost value behind a model that runs, and is wrong.
_NEVER_NULL = (
    *("moe_routed_scaling_factor", "rms_norm_eps", "logits_scaling"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier"),
)


def spec_from_config(config: Config) -> ModelSpec:
    """An optional setting that is absent or null takes the value that transformers gives it. Sizes are required."""
    for key in _NEVER_NULL:
        if key in config and config[key] is None:
            raise LagunaError(f"{key} must be a number, not null.")
    config = _without_nulls(config)
    if "dflash" in str(config.get("architectures")).lower() or "dflash_config" in config:
        raise LagunaError(DRAFTER)
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise LagunaError(f"Unknown architecture {reprlib.repr(family)}; supported: {', '.join(FAMILIES)}.")
    _only(config, "hidden_act", "silu", "swish")
    return FAMILIES[family](config)


def _laguna(config: Config) -> ModelSpec:
    _only(config, "moe_apply_router_weight_on_input", False)
    _only(config, "norm_topk_prob", True)
    head_dim = _size(config, "head_dim", 128)
    gate = config.get("gating", True)
    moe = MoeSpec(
        experts=_size(config, "num_experts"),
        top_k=_size(config, "num_experts_per_tok"),
        width=_size(config, "moe_intermediate_size"),
        router="sigmoid",
        scale=config.get("moe_routed_scaling_factor", 1.0),
        logit_cap=config.get("moe_router_logit_softcapping", 0.0),
    )
    kinds = _per_layer(config, "layer_types", lambda _: "full_attention", ("full_attention", "sliding_attention"))
    ropes = {kind: _laguna_rope(config, kind, head_dim) for kind in set(kinds)}
    all_heads = _per_layer(config, "num_attention_heads_per_layer", lambda _: _size(config, "num_attention_heads"))
    gates = _per_layer(config, "gating_types", lambda _: gate)
    mlps = _per_layer(config, "mlp_layer_types", lambda index: _mlp_type(config, index, [0]), ("dense", "sparse"))

    layers = []
    for kind, heads, gate, mlp in zip(kinds, all_heads, gates, mlps, strict=True):
        attention = AttentionSpec(
            heads=heads,
            kv_heads=_size(config, "num_key_value_heads", 8),
            head_dim=head_dim,
            rope=ropes[kind],
            scale=head_dim**-0.5,
            window=_size(config, "sliding_window", 512, MAX_POSITIONS) if kind == "sliding_attention" else None,
            qk_norm=True,
            gate="per-head" if gate is True else None if gate is False else str(gate).replace("_", "-"),
            bias=config.get("attention_bias", False),
        )
        if mlp == "dense":
            layers.append(LayerSpec(attention, _size(config, "intermediate_size")))
        else:
            layers.append(LayerSpec(attention, config.get("shared_expert_intermediate_size", 512), moe))
    return _model(config, layers, 131072)


def _mlp_type(config: Config, index: int, usually_dense: list[int]) -> str:
    dense = config.get("mlp_only_layers", usually_dense)
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise LagunaError(f"mlp_only_layers must be a list of layer numbers, not {reprlib.repr(dense)}.")
    return "dense" if index in dense or (index + 1) % _size(config, "decoder_sparse_step", 1) else "sparse"


def _laguna_rope(config: Config, kind: str, head_dim: int) -> RopeSpec:
    sliding = kind == "sliding_attention"
    given = _table(config, "rope_parameters") or _table(config, "rope_scaling")
    if not given and "rope_theta" not in config:
        return RopeSpec(10_000.0, head_dim) if sliding else RopeSpec(500_000.0, head_dim // 2)
    if "full_attention" in given or "sliding_attention" in given:
        settings = _table(given, kind)
    else:  # one flat table, which describes the global layers
        settings = _table(config, "swa_rope_parameters") if sliding else {"rope_type": "default", **_renamed(given)}
    if not settings:
        raise LagunaError(f"rope_parameters has no entry for the {kind} layers.")
    # A partial_rotary_factor at the top level is meant for the global layers alone.
    inherited = ["rope_theta"] if sliding else ["rope_theta", "partial_rotary_factor"]
    settings = {**{key: config[key] for key in inherited if key in config}, **settings}

    rope = _rope(settings, head_dim, _max_positions(config, 131072))
    if rope.kind == "yarn" and rope.factor > 1 and rope.attention_factor == 1:
        rope = replace(rope, attention_factor=yarn_attention_factor(rope.factor))
        log.warning(
            "This config gives attention_factor 1.0 with a YaRN factor of %g. Using %.4f, as Poolside's later "
            "configs do; transformers would use 1.0.",
            *(rope.factor, rope.attention_factor),
        )
    return rope


def _llama(config: Config) -> ModelSpec:
    layer = LayerSpec(_plain_attention(config), _size(config, "intermediate_size"), None, config.get("mlp_bias", False))
    return _model(config, [layer] * _layer_count(config), 2048)


def _granite_moe(config: Config) -> ModelSpec:
    attention = replace(_plain_attention(config), scale=config.get("attention_multiplier", 1.0))
    experts, top_k = _size(config, "num_local_experts"), _size(config, "num_experts_per_tok")
    layer = LayerSpec(attention, 0, MoeSpec(experts, top_k, _size(config, "intermediate_size"), "softmax"))
    return replace(
        _model(config, [layer] * _layer_count(config), 2048),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_divisor=config.get("logits_scaling", 1.0),
    )


def _olmoe(config: Config) -> ModelSpec:
    _only(config, "clip_qkv", None)
    attention = replace(_plain_attention(config), qk_norm=True, norm_across_heads=True)
    layer = LayerSpec(attention, 0, _softmax_experts(config, "intermediate_size"))
    return _model({"rms_norm_eps": 1e-5, **config}, [layer] * _layer_count(config), 4096)


def _qwen3_moe(config: Config) -> ModelSpec:
    _only(config, "use_sliding_window", False)
    attention = replace(_plain_attention({"num_key_value_heads": 4, **config}), qk_norm=True)
    layers = [
        LayerSpec(attention, _size(config, "intermediate_size"))
        if _mlp_type(config, index, []) == "dense"
        else LayerSpec(attention, 0, _softmax_experts(config, "moe_intermediate_size"))
        for index in range(_layer_count(config))
    ]
    return _model(config, layers, 32768)


FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "laguna": _laguna,
    "granitemoe": _granite_moe,
    "llama": _llama,
    "olmoe": _olmoe,
    "qwen3_moe": _qwen3_moe,
}


def _softmax_experts(config: Config, width_key: str) -> MoeSpec:
    experts = _size(config, "num_local_experts" if "num_local_experts" in config else "num_experts")
    top_k, normalize = _size(config, "num_experts_per_tok"), config.get("norm_topk_prob", False)
    return MoeSpec(experts, top_k, _size(config, width_key), "softmax", normalize=normalize)


def _plain_attention(config: Config) -> AttentionSpec:
    heads = _size(config, "num_attention_heads")
    head_dim = _size(config, "head_dim", _size(config, "hidden_size") // heads)
    settings = _table(config, "rope_scaling") or _table(config, "rope_parameters")
    settings = {"rope_theta": config.get("rope_theta", 10_000.0), **settings}
    if "original_max_position_embeddings" in config:
        settings["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    for table in (config, settings):
        _only(table, "partial_rotary_factor", 1)
    _only(config, "rope_interleaved", False)
    rope = _rope(settings, head_dim, _max_positions(config, 2048))
    kv_heads = _size(config, "num_key_value_heads", heads)
    return AttentionSpec(heads, kv_heads, head_dim, rope, head_dim**-0.5, bias=config.get("attention_bias", False))


def _rope(settings: Config, head_dim: int, max_positions: int) -> RopeSpec:
    def number(key: str, default: float | None = None) -> float:
        return real_number(f"The rope's {key}", settings.get(key, default), 0)

    dims = int(head_dim * real_number("partial_rotary_factor", settings.get("partial_rotary_factor", 1), 0, 1))
    kind = _renamed(settings).get("rope_type", "default")
    rope = RopeSpec(number("rope_theta"), dims, "default" if kind == "llama3" else kind)
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=number("factor"))
    length = _size(settings, "original_max_position_embeddings", max_positions, MAX_POSITIONS)
    if kind == "llama3":
        fast, slow = number("high_freq_factor"), number("low_freq_factor")
        return RopeSpec(rope.theta, dims, kind, number("factor"), length, fast, slow)

    factor = number("factor", max_positions / length)
    derived = yarn_attention_factor(factor)
    if number("mscale", 0) and number("mscale_all_dim", 0):
        derived = yarn_attention_factor(factor, number("mscale"))
        derived /= yarn_attention_factor(factor, number("mscale_all_dim"))
    fast, slow = number("beta_fast", 0) or 32.0, number("beta_slow", 0) or 1.0
    truncate = settings.get("truncate", True)
    return RopeSpec(rope.theta, dims, kind, factor, length, fast, slow, truncate, number("attention_factor", derived))


def _renamed(settings: Config) -> Config:
    """Older configs say "type" for "rope_type"."""
    return {"rope_type": settings["type"], **settings} if "type" in settings else settings


def yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0


def _model(config: Config, layers: list[LayerSpec], default_positions: int) -> ModelSpec:
    return ModelSpec(
        vocab_size=_size(config, "vocab_size", limit=1 << 22),
        hidden_size=_size(config, "hidden_size"),
        layers=tuple(layers),
        max_positions=_max_positions(config, default_positions),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied_head=config.get("tie_word_embeddings", False),
    )


def _size(config: Config, key: str, default: int | None = None, limit: int = MAX_WIDTH) -> int:
    if key not in config and default is None:
        raise LagunaError(f"{key} is missing.")
    return whole_number(key, config.get(key, default), 1, limit)


def _layer_count(config: Config) -> int:
    return _size(config, "num_hidden_layers", limit=MAX_LAYERS)


def _max_positions(config: Config, default: int) -> int:
    return _size(config, "max_position_embeddings", default, MAX_POSITIONS)


def _per_layer(config: Config, key: str, default: Callable[[int], Any], choices: tuple[str, ...] = ()) -> list[Any]:
    count = _layer_count(config)
    values = config[key] if key in config else [default(index) for index in range(count)]
    if not isinstance(values, list) or len(values) != count:
        raise LagunaError(f"{key} must be a list with one entry for each of the {count} layers.")
    for value in values:
        if choices and value not in choices:
            raise LagunaError(f"{key} holds {reprlib.repr(value)}; supported: {', '.join(choices)}.")
    return values


def _table(config: Config, key: str) -> Config:
    table = config.get(key, {})
    if not isinstance(table, dict):
        raise LagunaError(f"{key} must be a JSON object, not {reprlib.repr(table)}.")
    return _without_nulls(table)


def _without_nulls(table: Config) -> Config:
    return {key: value for key, value in table.items() if value is not None}


def _only(config: Config, key: str, *supported: Any) -> None:
    """Refuse a setting that would change the mathematics in a way that the decoder does not have."""
    if key in config and config[key] not in supported:
        raise LagunaError(f"{key} = {reprlib.repr(config[key])} is not supported, only {supported[0]!r}.")
