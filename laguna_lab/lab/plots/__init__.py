"""Plots. Each is a function that returns a matplotlib figure, which a notebook shows and `savefig` writes."""

from .cache import hit_rate, hit_rate_by_layer, miss_curves, reuse_distance, speeds, timeline
from .quality import logit_lens, speed_against_kl
from .routing import expert_heat_map, experts_by_token, experts_by_topic, load_skew, lookahead_recall, routing_ema

__all__ = [
    "expert_heat_map",
    "experts_by_token",
    "experts_by_topic",
    "hit_rate",
    "hit_rate_by_layer",
    "load_skew",
    "logit_lens",
    "lookahead_recall",
    "miss_curves",
    "reuse_distance",
    "routing_ema",
    "speed_against_kl",
    "speeds",
    "timeline",
]
