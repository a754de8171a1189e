"""A config's rope settings -> RopeSpec."""

import math
from dataclasses import replace

from laguna_lab.errors import real_number
from laguna_lab.spec import MAX_POSITIONS, RopeSpec
from .config import Config, size, table


def rope_settings(config: Config) -> Config:
    """The rope's own table, with what older configs state at the top level."""
    settings = table(config, "rope_scaling") or table(config, "rope_parameters")
    inherited: Config = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    settings = {"rope_theta": 10_000.0, **inherited, **settings}
    if "original_max_position_embeddings" in config:
        settings["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    return settings


def rope_of(settings: Config, head_dim: int, max_positions: int) -> RopeSpec:
    def number(key: str, default: float | None = None) -> float:
        return real_number(f"The rope's {key}", settings.get(key, default), 0)

    dims = int(head_dim * real_number("partial_rotary_factor", settings.get("partial_rotary_factor", 1), 0, 1))
    kind = renamed(settings).get("rope_type", "default")
    rope = RopeSpec(number("rope_theta"), dims, "default" if kind == "llama3" else kind)
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=number("factor"))
    length = size(settings, "original_max_position_embeddings", max_positions, MAX_POSITIONS)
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


def renamed(settings: Config) -> Config:
    """Older configs say "type" for "rope_type"."""
    return {"rope_type": settings["type"], **settings} if "type" in settings else settings


def yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0
