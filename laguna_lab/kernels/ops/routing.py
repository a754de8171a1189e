"""Kernels for choosing experts and mixing their outputs. T tokens each choose K of E experts."""

import math

import numpy as np

from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.jit import inline, kernel
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.steps import share, step, tasks_for
from laguna_lab.kernels.simd.vectors import full, load_upto, store_upto

ALWAYS_KEPT = 2  # a token keeps so many of its best experts, whatever the route bias


def sigmoid_scores(logits: np.ndarray, bias: np.ndarray, cap: float) -> np.ndarray:
    """sigmoid(logits) + bias: [T, E]. A `cap` other than 0 first bounds the logits softly."""
    _sigmoid_scores(tasks_for(len(logits), 16 * logits.size), logits, bias, cap, scores := empty(logits.shape))
    return scores


@step
def _sigmoid_scores(
    task: int, tasks: int, logits: np.ndarray, bias: np.ndarray, cap: float, scores: np.ndarray
) -> None:
    for t in share(len(logits), task, tasks):
        for e in range(logits.shape[1]):
            scores[t, e] = _sigmoid(logits[t, e], cap) + bias[e]


@inline
def _sigmoid(logit: float, cap: float) -> np.float32:
    return np.float32(1 / (1 + math.exp(-(math.tanh(logit / cap) * cap if cap > 0 else logit))))


def softmax_scores(logits: np.ndarray) -> np.ndarray:
    """softmax(logits): [T, E]."""
    _softmax_scores(tasks_for(len(logits), 16 * logits.size), logits, scores := empty(logits.shape))
    return scores


@step
def _softmax_scores(task: int, tasks: int, logits: np.ndarray, scores: np.ndarray) -> None:
    for t in share(len(logits), task, tasks):
        largest, total = -math.inf, 0.0
        for logit in logits[t]:
            largest = max(largest, logit)
        for e in range(logits.shape[1]):
            scores[t, e] = math.exp(logits[t, e] - largest)
            total += scores[t, e]
        for e in range(logits.shape[1]):
            scores[t, e] /= total


def top_k(scores: np.ndarray, tie_breaks: np.ndarray, k: int) -> np.ndarray:
    """Each token's best k experts [T, K], best first: by scores [T, E], then by tie_breaks [T, E], then by number."""
    chosen = empty((len(scores), k), np.int64)
    _top_k(tasks_for(len(scores), 4 * scores.size), scores, tie_breaks, chosen)
    return chosen


@step
def _top_k(task: int, tasks: int, scores: np.ndarray, tie_breaks: np.ndarray, chosen: np.ndarray) -> None:
    for t in share(len(scores), task, tasks):
        _insertion_sort(scores[t], tie_breaks[t], chosen[t])


@inline
def _insertion_sort(scores: np.ndarray, tie_breaks: np.ndarray, chosen: np.ndarray) -> None:
    """Keeps the best len(chosen). Even NaN scores give distinct, valid experts."""
    k = len(chosen)
    for expert in range(len(scores)):
        place, score = min(expert, k), scores[expert]
        while place > 0:
            above = chosen[place - 1]
            if not (scores[above] < score or (scores[above] == score and tie_breaks[above] < tie_breaks[expert])):
                break
            if place < k:
                chosen[place] = above
            place -= 1
        if place < k:
            chosen[place] = expert


def sigmoid_weights(logits: np.ndarray, chosen: np.ndarray, cap: float, scale: float) -> np.ndarray:
    """The chosen experts' sigmoids [T, K], without the selection bias, scaled to a sum of `scale`."""
    weights = empty(chosen.shape)
    _sigmoid_weights(tasks_for(len(logits), logits.size), logits, chosen, cap, scale, weights)
    return weights


@step
def _sigmoid_weights(
    task: int, tasks: int, logits: np.ndarray, chosen: np.ndarray, cap: float, scale: float, weights: np.ndarray
) -> None:
    for t in share(len(logits), task, tasks):
        for k in range(chosen.shape[1]):
            weights[t, k] = _sigmoid(logits[t, chosen[t, k]], cap)
        _normalize(weights[t], scale, logits[t])


def softmax_weights(logits: np.ndarray, chosen: np.ndarray, scale: float, normalize: bool) -> np.ndarray:
    """`scale` times the chosen experts' shares [T, K] of a softmax: over the chosen if `normalize`, else over all."""
    weights = empty(chosen.shape)
    _softmax_weights(tasks_for(len(logits), 4 * logits.size), logits, chosen, scale, normalize, weights)
    return weights


@step
def _softmax_weights(
    task: int, tasks: int, logits: np.ndarray, chosen: np.ndarray, scale: float, normalize: bool, weights: np.ndarray
) -> None:
    for t in share(len(logits), task, tasks):
        best, of_chosen, of_all = logits[t, chosen[t, 0]], 0.0, 0.0
        for expert in chosen[t]:  # a hook may have put them in any order
            best = max(best, logits[t, expert])
        for k in range(chosen.shape[1]):
            weights[t, k] = math.exp(logits[t, chosen[t, k]] - best)
            of_chosen += weights[t, k]
        if not normalize:
            for logit in logits[t]:
                of_all += math.exp(logit - best)
        _normalize(weights[t], scale if normalize else scale * of_chosen / of_all, logits[t])


@inline
def _normalize(weights: np.ndarray, scale: float, logits: np.ndarray) -> None:
    total = 0.0
    for logit in logits:
        total += 0 * logit  # zero, unless a logit is NaN: then it must show, even if its expert was not chosen
    for weight in weights:
        total += weight
    for k in range(len(weights)):
        weights[k] *= scale / total


@step
def prefer_cached(
    task: int,
    tasks: int,
    logits: np.ndarray,
    cached: np.ndarray,
    strength: float,
    bias: np.ndarray,
    cap: float,
    chosen: np.ndarray,
) -> None:
    """The route bias: `cached` [E] experts replace, in chosen [T, K], missing ones that only just beat them.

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
        _insertion_sort(raised, raised, chosen[t])

        raised[:] = -np.inf  # now into the router's own order
        for e in chosen[t]:
            raised[e] = plain[e]
        _insertion_sort(raised, raised, chosen[t])


@inline
def _score(logit: float, bias: np.ndarray, expert: int, cap: float) -> float:
    return _sigmoid(logit, cap) + bias[expert] if len(bias) else logit


def of_chosen(scores: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """np.take_along_axis(scores, chosen, 1): [T, E] -> [T, K]."""
    _of_chosen(1, scores, chosen, out := empty(chosen.shape))
    return out


@step
def _of_chosen(task: int, tasks: int, scores: np.ndarray, chosen: np.ndarray, out: np.ndarray) -> None:
    for t in range(len(chosen)):
        for k in range(chosen.shape[1]):
            out[t, k] = scores[t, chosen[t, k]]


def mix(outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sum [T, D] of the experts' outputs [T, K, D], in the router's order, whichever ran first."""
    _mix(tasks_for(len(weights), outputs.size), outputs, weights, out := empty((len(weights), outputs.shape[2])))
    return out


@step
def _mix(task: int, tasks: int, outputs: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for t in share(len(out), task, tasks):
        for c in range(0, width, LANES):
            total = full(0)
            for k in range(weights.shape[1]):
                total += load_upto(outputs, (t, k, c), width - c) * weights[t, k]
            store_upto(out, (t, c), total, width - c)


@kernel("f8[::1], i8[:, ::1], f8", announce=False)  # the simulator needs no other kernel, and hardly waits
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


@kernel("f8[:, ::1], i8[::1], i8[:, :, ::1], f8", announce=False)
def follow_layers(ema: np.ndarray, layers: np.ndarray, chosen: np.ndarray, rate: float) -> int:
    """The same for several layers: ema is [all layers, E], and chosen [len(layers), T, K].

    Returns how many different experts were chosen, in all of the layers.
    """
    distinct, seen_in = 0, np.full(ema.shape[1], -1)
    for i in range(len(layers)):
        follow_routing(ema[layers[i]], chosen[i], rate)
        for expert in chosen[i].flat:
            distinct, seen_in[expert] = distinct + (seen_in[expert] != i), i
    return distinct
