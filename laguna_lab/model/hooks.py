"""Hooks on the activations that attention's kernels never build, and the names of all activations.

Where no hook changes anything, the kernels' own results go on, so looking never changes a bit.
"""

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.runtime.graph import host
from laguna_lab.spec import AttentionSpec, ModelSpec
from .inputs import Inputs


def activation_shapes(spec: ModelSpec, tokens: int) -> dict[str, tuple[int, ...]]:
    """Every name that a hook can have, in the order of the forward pass, and its shape for a prompt."""
    shapes: dict[str, tuple[int, ...]] = {"embedding": (tokens, spec.hidden_size)}
    for index, layer in enumerate(spec.layers):
        parts, moe = layer.attention.activations(tokens), layer.moe
        if moe:
            parts["router_logits"] = parts["router_scores"] = (moe.experts,)
            parts["chosen"] = parts["routing_weights"] = (moe.top_k,)
            parts["expert_outputs"] = moe.top_k, spec.hidden_size
        parts["residual"] = (spec.hidden_size,)
        shapes |= {f"layers.{index}.{part}": (tokens, *shape) for part, shape in parts.items()}
    return shapes


def tap_qkv(inputs: Inputs, layer: int, spec: AttentionSpec, qkv: np.ndarray) -> None:
    """Hooks see qkv [T, H + 2G, d] as three activations."""

    def each_alone(qkv: np.ndarray) -> None:
        for part, heads in zip("qkv", np.split(qkv, [spec.heads, spec.heads + spec.kv_heads], axis=1), strict=True):
            inputs.tap(layer, part, heads)

    if inputs.probes.hooks and any(inputs.probes.wants(layer, part) for part in "qkv"):
        host(each_alone, qkv)


def tap_attention_weights(inputs: Inputs, layer: int, qkv: np.ndarray, heads: np.ndarray) -> None:
    """numpy computes the weights again for the hooks. Where those change them, it replaces rows of heads [T, H, d]."""
    if inputs.probes.wants(layer, "attention_weights"):
        host(_edit_attention_weights, inputs, layer, qkv, heads)


def _edit_attention_weights(inputs: Inputs, layer: int, qkv: np.ndarray, heads: np.ndarray) -> None:
    cache, start = inputs.state(layer), inputs.start
    spec, end, first = cache.spec, start + len(qkv), max(start - cache.window + 1, 0)
    keys, values = (each.repeat(spec.heads // spec.kv_heads, axis=0) for each in cache.read(first, end))  # [H, S, d]
    age = np.arange(start, end)[:, None, None] - np.arange(first, end)
    visible = (age >= 0) & (age < cache.window)
    scores = np.einsum("thd,hsd->ths", qkv[:, : spec.heads], keys) * spec.scale
    scores = spec.score_cap * np.tanh(scores / spec.score_cap) if spec.score_cap else scores
    weights = np.zeros((len(qkv), spec.heads, end), np.float32)  # by the key's position
    weights[:, :, first:] = softmax(np.where(visible, scores, -np.inf))
    changed = inputs.through_hooks(layer, "attention_weights", weights)
    rows = (changed != weights).any(axis=2)
    if rows.any():
        if changed[:, :, :first].any() or np.where(visible, 0, changed[:, :, first:]).any():
            raise _out_of_sight(layer)
        heads[rows] = np.einsum("ths,hsd->thd", changed[:, :, first:], values)[rows]


def tap_sparse_weights(inputs: Inputs, layer: int, weights: np.ndarray, chosen: np.ndarray) -> None:
    """Hooks see and change the weights [T * H, K] of the chosen positions [T, K] as [T, H, every position]."""
    if inputs.probes.wants(layer, "attention_weights"):
        host(_edit_sparse_weights, inputs, layer, weights, chosen)


def _edit_sparse_weights(inputs: Inputs, layer: int, weights: np.ndarray, chosen: np.ndarray) -> None:
    start = inputs.start
    weights = weights.reshape(len(chosen), -1, weights.shape[1])
    spread = np.zeros((*weights.shape[:2], start + len(chosen)), np.float32)
    attended = [positions[: start + t + 1] for t, positions in enumerate(chosen)]
    for t, positions in enumerate(attended):
        spread[t][:, positions] = weights[t, :, : len(positions)]
    changed = inputs.through_hooks(layer, "attention_weights", spread)
    for t, positions in enumerate(attended):
        if np.delete(changed[t], positions, axis=1).any():
            raise _out_of_sight(layer)
        weights[t, :, : len(positions)] = changed[t][:, positions]


def _out_of_sight(layer: int) -> LagunaError:
    return LagunaError(f"A hook on layers.{layer}.attention_weights gave weight to a key that is out of sight.")


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
