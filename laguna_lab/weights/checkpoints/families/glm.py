"""GLM-5: latent attention with a sparse indexer."""

from dataclasses import replace

from laguna_lab.errors import real_number, whole_number
from laguna_lab.spec import MAX_LAYERS, IndexerSpec, LatentSpec, LayerSpec, ModelSpec, MoeSpec
from .config import Config, max_positions, mtp_count, only, per_layer, size
from .parts import model_of, rope_of, rope_settings, yarn_attention_factor

_POSITIONS = 202_752
_FIXED = {
    **{"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    **{"moe_layer_freq": 1, "attention_bias": False, "mlp_bias": False},
    **{"rope_interleave": True, "indexer_rope_interleave": True},
}


def glm_moe_dsa(config: Config) -> ModelSpec:
    for key, value in _FIXED.items():
        only(config, key, value)
    sparse_kinds = "indexed_attention", "deepseek_sparse_attention"  # transformers has had both names
    per_layer(config, "layer_types", lambda _: sparse_kinds[0], sparse_kinds)
    attention, width = _latent_attention(config), size(config, "moe_intermediate_size")
    moe = MoeSpec(
        experts=size(config, "num_experts" if "num_experts" in config else "n_routed_experts"),
        top_k=size(config, "num_experts_per_tok"),
        width=width,
        router="sigmoid",
        scale=real_number("routed_scaling_factor", config.get("routed_scaling_factor", 2.5), 0),
    )
    sparse = LayerSpec(attention, width * whole_number("n_shared_experts", config.get("n_shared_experts", 1), 0), moe)
    first_sparse = whole_number("first_k_dense_replace", config.get("first_k_dense_replace", 3), 0)
    kinds = "dense", "sparse"
    mlps = per_layer(config, "mlp_layer_types", lambda index: kinds[index >= first_sparse], kinds)

    layers = []
    for mlp, has_indexer in zip(mlps, _have_indexers(config), strict=True):
        layer = sparse if mlp == "sparse" else LayerSpec(attention, size(config, "intermediate_size"))
        layers.append(layer if has_indexer else replace(layer, attention=replace(attention, indexer=None)))
    mtp = sparse if mtp_count(config) else None
    return model_of({"rms_norm_eps": 1e-5, **config}, layers, _POSITIONS, mtp)


def _latent_attention(config: Config) -> LatentSpec:
    heads, settings = size(config, "num_attention_heads"), rope_settings(config)
    only(config, "num_key_value_heads", heads)
    only(settings, "partial_rotary_factor", 1)
    plain_dim = size(config, "qk_nope_head_dim", 192)
    rope = rope_of(settings, size(config, "qk_rope_head_dim", 64), max_positions(config, _POSITIONS))
    sharpening = real_number("The rope's mscale_all_dim", settings.get("mscale_all_dim", 0), 0, 1e9)
    return LatentSpec(
        heads=heads,
        q_rank=size(config, "q_lora_rank", 2048),
        kv_rank=size(config, "kv_lora_rank", 512),
        plain_dim=plain_dim,
        value_dim=size(config, "v_head_dim", 256),
        rope=rope,
        scale=(plain_dim + rope.dims) ** -0.5 * yarn_attention_factor(rope.factor, sharpening) ** 2,
        top_k=size(config, "index_topk", 2048),
        indexer=IndexerSpec(size(config, "index_n_heads", 32), size(config, "index_head_dim", 128)),
    )


def _have_indexers(config: Config) -> list[bool]:
    """Whether each layer has its own indexer. A config gives a list, a pattern such as "FSSF", or a period."""
    key = "index_topk_pattern" if "index_topk_pattern" in config and "indexer_types" not in config else "indexer_types"
    if isinstance(pattern := config.get(key), str):
        config = {**config, key: [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]}

    def by_period(index: int) -> str:
        period = whole_number("index_topk_freq", config.get("index_topk_freq", 1), 0, MAX_LAYERS) or 1
        offset = whole_number("index_skip_topk_offset", config.get("index_skip_topk_offset", 2), 0, MAX_LAYERS)
        return "shared" if max(index - offset + 1, 0) % period else "full"

    return [kind == "full" for kind in per_layer(config, key, by_period, ("full", "shared"))]
