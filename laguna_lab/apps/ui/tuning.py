"""The settings of a loaded model that visitors can change."""

from typing import Any

from laguna_lab.api import Model
from laguna_lab.experts.lookup import policy_name
from laguna_lab.experts.policy import NewPolicy

LOSSY = "route_bias", "fast"  # these change what the model writes


def settings_of(model: Model) -> dict[str, Any]:
    cache = model.cache
    return {
        "slots": max(cache.slot_limit, 1),
        "policy": policy_name(cache.policy),
        "route_bias": cache.route_bias,
        "fast": cache.fast if model.plan.records else model.plan.manifest.fast,
    }


def change_setting(model: Model, name: str, value: Any, policies: dict[str, NewPolicy]) -> str:
    """Returns a label for the hit rate's curve. "fast" changes the routing alone here, and not the weights."""
    cache = model.cache
    if name == "fast":
        cache.require("only its weights can be fast, and those of a folder stay as they are")
        cache.set_fast(bool(value))
        return "fast" if value else "exact"
    if name == "route_bias":
        cache.set_route_bias(value)
        return f"bias {value:g}"
    wanted = settings_of(model) | {name: value}
    cache.retune(wanted["slots"], policies[value] if name == "policy" else cache.policy)
    return "{policy}, {slots:,}".format_map(wanted)
