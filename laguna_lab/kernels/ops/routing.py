"""Kernels for choosing experts and mixing their outputs. T tokens each choose K of E experts."""

import math

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline, kernel
from laguna_lab.kernels.runtime.graph import empty
from laguna_lab.kernels.runtime.steps import share, step, tasks_for
from laguna_lab.kernels.simd.vectors import full, load_upto, store_upto

ALWAYS_KEPT = 2  # of a token's best experts, whatever the route bias

Route = tuple[np.ndarray, np.ndarray]  # each token's experts [T, K], best first, and their weights [T, K]


@inline
def _top_k(scores: np.ndarray, chosen: np.ndarray) -> None:
    """Best first, and the lower number on a tie. Even NaN scores give distinct, valid experts."""
    k = len(chosen)
    for expert in range(len(scores)):
        place = min(expert, k)
        while place > 0 and scores[chosen[place - 1]] < scores[expert]:
            if place < k:
                chosen[place] = chosen[place - 1]
            place -= 1
        if place < k:
            chosen[place] = expert


@inline
def _normalize(weights: np.ndarray, scale: float, logits: np.ndarray) -> None:
    total = 0.0
    for logit in logits:
        total += 0 * logit  # zero, unless a logit is NaN: then it must show, even if its expert was not chosen
    for weight in weights:
        total += weight
    for i in range(len(weights)):
        weights[i] *= scale / total


def route_sigmoid(logits: np.ndarray, bias: np.ndarray, cap: float, k: int, scale: float) -> Route:
    """Choose by sigmoid(logit) + bias, but weigh by the sigmoid alone. logits: [T, E]."""
    chosen, weights = empty((len(logits), k), np.int64), empty((len(logits), k))
    _route_sigmoid(tasks_for(len(logits), 16 * logits.size), logits, bias, cap, scale, chosen, weights)
    return chosen, weights


@step("f4[:, ::1], f4[::1], f8, f8, i8[:, ::1], f4[:, ::1]")
def _route_sigmoid(
    task: int,
    tasks: int,
    logits: np.ndarray,
    bias: np.ndarray,
    cap: float,
    scale: float,
    chosen: np.ndarray,
    weights: np.ndarray,
) -> None:
    biased = np.empty(logits.shape[1], np.float32)
    for t in share(len(logits), task, tasks):
        for e in range(len(biased)):
            biased[e] = _sigmoid(logits[t, e], cap) + bias[e]
        _top_k(biased, chosen[t])
        _weigh_by_sigmoid(logits[t], cap, scale, chosen[t], weights[t])


@inline
def _weigh_by_sigmoid(logits: np.ndarray, cap: float, scale: float, chosen: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(chosen)):
        weights[i] = _sigmoid(logits[chosen[i]], cap)
    _normalize(weights, scale, logits)


@inline
def _sigmoid(logit: float, cap: float) -> np.float32:
    return np.float32(1 / (1 + math.exp(-(math.tanh(logit / cap) * cap if cap > 0 else logit))))


def route_softmax(logits: np.ndarray, k: int, scale: float, normalize: bool) -> Route:
    """Choose the largest logits, and weigh by a softmax over those, or else over all. logits: [T, E]."""
    chosen, weights = empty((len(logits), k), np.int64), empty((len(logits), k))
    _route_softmax(tasks_for(len(logits), 16 * logits.size), logits, scale, normalize, chosen, weights)
    return chosen, weights


@step("f4[:, ::1], f8, b1, i8[:, ::1], f4[:, ::1]")
def _route_softmax(
    task: int, tasks: int, logits: np.ndarray, scale: float, normalize: bool, chosen: np.ndarray, weights: np.ndarray
) -> None:
    for t in share(len(logits), task, tasks):
        _top_k(logits[t], chosen[t])
        _weigh_by_softmax(logits[t], scale, normalize, chosen[t], weights[t])


@inline
def _weigh_by_softmax(
    logits: np.ndarray, scale: float, normalize: bool, chosen: np.ndarray, weights: np.ndarray
) -> None:
    best, of_chosen, of_all = logits[chosen[0]], 0.0, 0.0
    for i in range(len(chosen)):
        weights[i] = math.exp(logits[chosen[i]] - best)
        of_chosen += weights[i]
    if not normalize:
        for logit in logits:
            of_all += math.exp(logit - best)
    _normalize(weights, scale if normalize else scale * of_chosen / of_all, logits)


@step()  # compiled on first use, since the route bias is off by default
def prefer_cached(
    task: int,
    tasks: int,
    logits: np.ndarray,
    cached: np.ndarray,
    strength: float,
    bias: np.ndarray,
    cap: float,
    scale: float,
    normalize: bool,
    chosen: np.ndarray,
    weights: np.ndarray,
) -> None:
    """The route bias: `cached` [E] experts replace, in `chosen`, missing ones that only just beat them.

    Their logits gain `strength` times the range of the token's logits, for the ranking alone. `bias` is a sigmoid
    router's selection bias, and empty for a softmax.
    """
    plain, raised = np.empty(logits.shape[1], np.float32), np.empty(logits.shape[1], np.float32)
    for t in share(len(logits), task, tasks):
        bonus = strength * (logits[t].max() - logits[t].min())
        for e in range(len(plain)):
            plain[e] = _score(logits[t, e], bias, e, cap)
            raised[e] = _score(logits[t, e] + bonus, bias, e, cap) if cached[e] else plain[e]
        for rank in range(chosen.shape[1]):
            if rank < ALWAYS_KEPT or cached[chosen[t, rank]]:
                raised[chosen[t, rank]] = np.inf
        _top_k(raised, chosen[t])

        raised[:] = -np.inf  # now into the router's own order
        for e in chosen[t]:
            raised[e] = plain[e]
        _top_k(raised, chosen[t])
        if not len(bias):
            _weigh_by_softmax(logits[t], scale, normalize, chosen[t], weights[t])
        else:
            _weigh_by_sigmoid(logits[t], cap, scale, chosen[t], weights[t])


@inline
def _score(logit: float, bias: np.ndarray, expert: int, cap: float) -> float:
    return _sigmoid(logit, cap) + bias[expert] if len(bias) else logit


def mix(outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each token's weighted sum of its experts' outputs [T * K, D], in the router's order, whichever ran first."""
    _mix(tasks_for(len(weights), outputs.size), outputs, weights, out := empty((len(weights), outputs.shape[1])))
    return out


@step("f4[:, ::1], f4[:, ::1], f4[:, ::1]")
def _mix(task: int, tasks: int, outputs: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    k, width = weights.shape[1], out.shape[1]
    for t in share(len(out), task, tasks):
        for c in range(0, width, LANES):
            total = full(0)
            for i in range(k):
                total += load_upto(outputs, (t * k + i, c), width - c) * weights[t, i]
            store_upto(out, (t, c), total, width - c)


@kernel()  # no signature, so the simulator, which needs no other kernel, does not announce a wait
def follow_routing(ema: np.ndarray, chosen: np.ndarray, rate: float) -> None:
    """Move one layer's average [E] on by each token of chosen [T, K]: ema = (1 - rate) * ema + rate * used."""
    tokens = len(chosen)
    gain = np.zeros(len(ema))
    for t in range(tokens):
        weight = rate * (1 - rate) ** float(tokens - 1 - t)  # what the later tokens leave of it
        for expert in chosen[t]:
            if not 0 <= expert < len(ema):
                raise IndexError("There is no such expert.")
            gain[expert] += weight
    decay = (1 - rate) ** float(tokens)
    for expert in range(len(ema)):
        ema[expert] = ema[expert] * decay + gain[expert]


@kernel()
def follow_layers(ema: np.ndarray, layers: np.ndarray, chosen: np.ndarray, rate: float) -> None:
    """The same for one token in several layers: ema is [all layers, E], and chosen [len(layers), K]."""
    for i in range(len(layers)):
        follow_routing(ema[layers[i]], chosen[i : i + 1], rate)
