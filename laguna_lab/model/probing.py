"""Attention in plain numpy, for the activations that the kernels never build. Only probes come here.

Where no hook changes anything, the kernels' own results go on, so looking never changes a bit.
"""

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.probes import Probes
from laguna_lab.spec import ModelSpec
from .kv_cache import MARGIN, KVCache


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


def probed_attention(probes: Probes, layer: int, cache: KVCache, qkv: np.ndarray, start: int) -> np.ndarray:
    """KVCache.attend, with hooks on the way."""
    spec = cache.spec
    for part, heads in zip("qkv", np.split(qkv, [spec.heads, spec.heads + spec.kv_heads], axis=1), strict=True):
        heads[:] = probes.tap(layer, part, heads, start)
    if not probes.wants(layer, "attention_weights"):
        return cache.attend(qkv, start)
    steps = range(0, len(qkv), MARGIN)  # so that a ring still holds all that each step saw
    return np.concatenate([_with_weights(probes, layer, cache, qkv[t : t + MARGIN], start + t) for t in steps])


def _with_weights(probes: Probes, layer: int, cache: KVCache, qkv: np.ndarray, start: int) -> np.ndarray:
    spec, end, first = cache.spec, start + len(qkv), max(start - cache.window + 1, 0)
    heads = cache.attend(qkv, start)
    keys, values = (each.repeat(spec.heads // spec.kv_heads, axis=0) for each in cache.read(first, end))  # [H, S, d]
    age = np.arange(start, end)[:, None, None] - np.arange(first, end)
    visible = (age >= 0) & (age < cache.window)
    scores = np.einsum("thd,hsd->ths", qkv[:, : spec.heads], keys) * spec.scale
    scores = spec.score_cap * np.tanh(scores / spec.score_cap) if spec.score_cap else scores
    weights = np.zeros((len(qkv), spec.heads, end), np.float32)  # by the key's position
    weights[:, :, first:] = softmax(np.where(visible, scores, -np.inf))
    changed = probes.tap(layer, "attention_weights", weights, start)
    rows = (changed != weights).any(axis=2)
    if rows.any():
        if changed[:, :, :first].any() or np.where(visible, 0, changed[:, :, first:]).any():
            raise _out_of_sight(layer)
        heads[rows] = np.einsum("ths,hsd->thd", changed[:, :, first:], values)[rows]
    return heads


def probed_sparse_weights(probes: Probes, layer: int, weights: np.ndarray, chosen: np.ndarray, start: int) -> None:
    """Hooks see and change the weights [T * H, K] of the chosen positions [T, K] as [T, H, every position]."""
    weights = weights.reshape(len(chosen), -1, weights.shape[1])
    spread = np.zeros((*weights.shape[:2], start + len(chosen)), np.float32)
    attended = [positions[: start + t + 1] for t, positions in enumerate(chosen)]
    for t, positions in enumerate(attended):
        spread[t][:, positions] = weights[t, :, : len(positions)]
    changed = probes.tap(layer, "attention_weights", spread, start)
    for t, positions in enumerate(attended):
        if np.delete(changed[t], positions, axis=1).any():
            raise _out_of_sight(layer)
        weights[t, :, : len(positions)] = changed[t][:, positions]


def _out_of_sight(layer: int) -> LagunaError:
    return LagunaError(f"A hook on layers.{layer}.attention_weights gave weight to a key that is out of sight.")


def probed_outputs(probes: Probes, layer: int, outputs: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Hooks see the experts' outputs [T * K, D] as [T, K, D]."""
    return probes.tap(layer, "expert_outputs", outputs.reshape(*chosen.shape, -1)).reshape(outputs.shape)


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
