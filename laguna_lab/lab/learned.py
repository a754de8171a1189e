"""A predictor of routing that is learned from a trace, by ridge regression.

It runs when lookahead does: one layer has just chosen its experts, and lookahead has named candidates for the next.
From those, and from the last token's experts, it forecasts that next layer and further ones. All of this is in a trace,
so the simulator replays it exactly.
"""

import functools
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from laguna_lab.errors import LagunaError, real_number, whole_number
from laguna_lab.experts.index import EMA_RATE
from laguna_lab.experts.policy import Key, Request
from laguna_lab.experts.prefetch import Lookahead, NewPredictor
from laguna_lab.kernels.ops.routing import follow_routing
from .intervals import block_sums, ratio_interval
from .table import Table
from .trace import Trace
from .trace_files import TraceLike, read_trace

RIDGE = 100.0  # the L2 penalty, which pulls a weight to zero as strongly as this many tokens would
LEAST_TOKENS = 32


class ExpertChances(NamedTuple):
    """A linear model of the chance that one layer chooses each of its E experts. The three terms are added."""

    layer: int
    by_expert: np.ndarray  # [3E, E]: a row for each expert just chosen, each candidate, and each of the last token's
    by_rank: np.ndarray  # [K]: added to a candidate's chance, by its rank. Empty beyond lookahead's layer
    by_ema: float  # times its routing EMA


LayerChances = dict[int, list[ExpertChances]]  # by the layer of the candidates: for that layer, and those that follow


class Learned(Lookahead):
    """Prefetches by trained forecasts. The tolerated error halves with each layer ahead: better forecasts follow."""

    def __init__(
        self, routing_ema: np.ndarray, forecasts: LayerChances, shape: tuple[int, int], confidence: float
    ) -> None:
        super().__init__(routing_ema, confidence)
        if routing_ema.shape != shape:
            raise LagunaError(f"This predictor learned {shape} layers and experts, but here are {routing_ema.shape}.")
        self.forecasts = forecasts
        self._last: dict[int, list[int]] = {}  # by layer: the latest token's experts
        self._rows: Iterator[list[int]] = iter([])  # of the latest request. `guess` is called for each in turn

    def requested(self, request: Request) -> None:
        self._last[request.layer], self._rows = request.chosen[-1].tolist(), iter(request.chosen.tolist())

    def guess(self, layer: int, candidates: list[int], cached: Container[Key]) -> list[tuple[Key, float]]:
        guesses, risk = [], 1 - self.confidence
        for target, chances in self.chances(layer, candidates):
            likely = np.flatnonzero(chances >= 1 - risk).tolist()
            missing = [(key, min(chances.item(key[1]), 1.0)) for e in likely if (key := (target, e)) not in cached]
            guesses += sorted(missing, key=lambda guess: -guess[1])
            risk /= 2
        return guesses

    def chances(self, layer: int, candidates: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each layer from this one on, and its experts' chances [E]."""
        experts = self.routing_ema.shape[1]
        known = next(self._rows, []) + [experts + e for e in candidates]
        for target, by_expert, by_rank, by_ema in self.forecasts.get(layer, ()):
            rows = known + [2 * experts + e for e in self._last.get(target, ())]
            chances = by_expert[rows].sum(axis=0) + by_ema * self.routing_ema[target]
            chances[candidates[: len(by_rank)]] += by_rank[: len(candidates)]
            yield target, chances


def train_predictor(trace: TraceLike, ahead: int = 2, confidence: float = 0.5) -> NewPredictor:
    """Learn from a trace to prefetch `ahead` layers in advance. The result is a value for `prefetch`."""
    whole_number("ahead", ahead, 1, 8)
    real_number("confidence", confidence, 0.01, 0.99)
    trace = _with_lookahead(trace)
    layers, routes = trace.layers, functools.lru_cache(ahead + 1)(functools.partial(_routes, trace))
    forecasts: LayerChances = {}
    most_rows = 0
    for place, layer in enumerate(layers[1:], 1):
        before, ranks = routes(layers[place - 1]).used, routes(layer).ranks
        rows = np.flatnonzero(ranks.any(axis=1))
        most_rows = max(most_rows, len(rows))
        if len(rows) < LEAST_TOKENS:  # as in a layer whose picks a hook drops
            continue
        forecasts[layer] = [
            _fit(target, routes(target), rows, before[rows], ranks[rows], target == layer)
            for target in layers[place : place + ahead]
        ]
    if not forecasts:
        raise LagunaError(f"{trace.name} has {most_rows} decoded tokens, and learning needs {LEAST_TOKENS}.")
    predictor = functools.partial(Learned, forecasts=forecasts, shape=trace.shape, confidence=confidence)
    predictor.__name__ = f"learned from {trace.name}"  # type: ignore[attr-defined]
    return predictor


class LayerRouting(NamedTuple):
    """One layer's routing, for each of a trace's N tokens: all [N, E]."""

    used: np.ndarray
    ranks: np.ndarray  # among lookahead's candidates, from 1; or 0
    ema: np.ndarray  # before the token


def _routes(trace: Trace, layer: int) -> LayerRouting:
    shape = len(trace["tokens"]), trace.shape[1]
    used, ranks, ema = np.zeros(shape, np.float32), np.zeros(shape, np.int16), np.zeros(shape, np.float32)
    here = trace.picks_in(layer)
    used[trace.pick_tokens[here], trace["experts"][here]] = 1
    counts = trace["guess_count"].astype(np.int64)
    here = (trace["layer"] == layer).repeat(counts)  # now of lookahead's candidates
    rank = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    ranks[trace["first_token"].repeat(counts)[here], trace["guesses"][here]] = rank[here] + 1
    for t in range(1, len(ema)):
        ema[t] = (1 - EMA_RATE) * ema[t - 1] + EMA_RATE * used[t - 1]
    return LayerRouting(used, ranks, ema)


def _fit(
    layer: int, routes: LayerRouting, rows: np.ndarray, before: np.ndarray, ranks: np.ndarray, ranked: bool
) -> ExpertChances:
    """Alternating least squares: the weights that all experts share, then, with the ridge, those of expert pairs."""
    y, last, experts = routes.used[rows], routes.used[rows - 1], ranks.shape[1]
    pairs = np.hstack([before, ranks > 0, last], dtype=np.float32)  # [n, 3E]
    own = [routes.ema[rows], last, *(ranks == rank + 1 for rank in range(ranks.max() if ranked else 0))]
    shared = np.stack(own, dtype=np.float32).reshape(len(own), -1)  # [2 + K, n * E]
    solve_shared = np.linalg.pinv(shared @ shared.T)
    solve_pairs = np.linalg.inv(pairs.T @ pairs + RIDGE * np.eye(3 * experts, dtype=np.float32))
    by_expert = np.zeros((3 * experts, experts), np.float32)
    for _ in range(4):
        by_own = solve_shared @ (shared @ (y - pairs @ by_expert).ravel())
        by_expert = solve_pairs @ (pairs.T @ (y - (by_own @ shared).reshape(y.shape)))
    by_expert[2 * experts :] += by_own[1] * np.eye(experts, dtype=np.float32)
    return ExpertChances(layer, by_expert, by_own[2:], float(by_own[0]))


def recall(trace: TraceLike, predictor: NewPredictor | None = None) -> Table:
    """The share of a token's K experts that are among the K likeliest: for lookahead, and for a learned predictor."""
    trace = _with_lookahead(trace)
    ema = np.zeros(trace.shape)
    learned = predictor(ema) if callable(predictor) else predictor
    if learned is not None and not isinstance(learned, Learned):
        raise LagunaError("recall takes a result of train_predictor. Judge other predictors with simulate.")
    named: dict[int, dict[tuple[str, int], list[int]]] = {}  # experts, by layer, then by predictor and distance
    found: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for request, candidates in trace.requests():
        if candidates:
            named.setdefault(request.layer, {})["lookahead", 1] = candidates
            for far, (layer, chances) in enumerate(learned.chances(request.layer, candidates) if learned else (), 1):
                named.setdefault(layer, {})["learned", far] = np.argsort(-chances)[: len(candidates)].tolist()
        for who, experts in named.pop(request.layer, {}).items():
            found.setdefault(who, []).append((len(set(experts).intersection(request.experts)), len(request.experts)))
        follow_routing(ema[request.layer], request.chosen, EMA_RATE)
        if learned:
            learned.requested(request)
    rows = Table()
    for (name, far), counts in found.items():
        right, picks = map(block_sums, np.array(counts).T)
        if not picks.any():
            continue
        share, interval = float(right.sum() / picks.sum()), ratio_interval(right, picks, 0.0, 1.0)
        rows.append({"predictor": name, "layers_ahead": far, "recall": share, "recall_interval": interval})
    return rows


def _with_lookahead(source: TraceLike) -> Trace:
    if not len((trace := read_trace(source))["guesses"]):
        raise LagunaError(
            f"The trace {trace.name} holds no lookahead. Record one that decodes with laguna-lab, as a .trace file: "
            "CSV and arrays hold none."
        )
    return trace
