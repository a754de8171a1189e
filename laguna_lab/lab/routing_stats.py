"""Statistics of routing that tell how well a cache and a prefetcher can do."""

import numpy as np

from .trace import Trace


def uses_by_layer(trace: Trace) -> np.ndarray:
    """`trace.uses()`, for only the layers that used an expert."""
    trace.require_picks()
    uses = trace.uses()
    return uses[uses.any(axis=1)]


def gini(trace: Trace) -> float:
    """The Gini coefficient of expert use, averaged over layers: from 0, for an even load, to nearly 1."""
    uses = np.sort(uses_by_layer(trace))
    count = uses.shape[1]
    return float(np.mean((uses * (2 * np.arange(count) - count + 1)).sum(axis=1) / (count * uses.sum(axis=1))))


def recall_by_layer(trace: Trace) -> dict[int, float]:
    """The share of a layer's picks that lookahead had named."""
    events = np.arange(len(trace)) * trace.shape[1]
    picks = events.repeat(trace["pick_count"]) + trace["experts"]
    named = np.isin(picks, events.repeat(trace["guess_count"]) + trace["guesses"])
    return _mean_by_layer(trace, named, trace.of_picks("guess_count") > 0)


def repeats_by_layer(trace: Trace) -> dict[int, float]:
    """The share of a layer's picks that the token before had made too."""
    per_token = trace.shape[0] * trace.shape[1]
    picks = trace.pick_tokens * per_token + trace.pick_keys()
    repeated = np.isin(picks - per_token, picks[~trace.padding])
    return _mean_by_layer(trace, repeated, (trace.pick_tokens > trace["first_token"].min()) & ~trace.padding)


def _mean_by_layer(trace: Trace, values: np.ndarray, counted: np.ndarray) -> dict[int, float]:
    layers = trace.of_picks("layer")[counted]
    sums, counts = np.bincount(layers, values[counted]), np.bincount(layers)
    return {layer: float(sums[layer] / counts[layer]) for layer in np.flatnonzero(counts).tolist()}
