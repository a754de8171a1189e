"""Plots of what the router did, whatever the cache."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from laguna_lab.errors import LagunaError, real_number, whole_number
from laguna_lab.experts.index import EMA_RATE
from laguna_lab.lab.routing_stats import gini, recall_by_layer, repeats_by_layer, uses_by_layer
from laguna_lab.lab.trace import Trace
from laguna_lab.lab.trace_files import TraceLike, read_trace
from .style import BLUE, GREY, LITERAL, RED, SKY, heat_map, legend, literal, mark_topics, new_plot, percent_axis

MAX_COLUMNS = 2000  # more tokens than this are thinned out


def expert_heat_map(trace: TraceLike) -> Figure:
    trace = read_trace(trace)
    figure, axes = new_plot("Use of each expert", "Expert", "Layer", trace.name, 4.6)
    tokens = np.bincount(trace["layer"], trace["token_count"], trace.shape[0])
    heat_map(axes, trace.uses() / np.maximum(tokens, 1)[:, None], "Share of tokens that chose it")
    return figure


def routing_ema(trace: TraceLike, layer: int | None = None, rate: float = EMA_RATE) -> Figure:
    """One layer's averages, token by token. Experts are sorted by when they were most in use."""
    trace = read_trace(trace)
    layer, tokens, experts, _ = _picks(trace, layer)
    real_number("rate", rate, 1e-6, 1)
    seen, order = trace.tokens_in(layer), np.argsort(tokens, kind="stable")
    step, ema, history = -(-len(seen) // MAX_COLUMNS), np.zeros(trace.shape[1]), []
    for number, chosen in enumerate(np.split(experts[order], np.searchsorted(tokens[order], seen[1:]))):
        ema *= 1 - rate
        ema[chosen] += rate
        if number % step == 0:
            history.append(ema.copy())
    emas = np.array(history).T  # [E, time]
    title = f"Routing EMA of layer {layer}, rate {rate:g}"
    figure, axes = new_plot(title, "Token", "Experts, by the time of their peak", trace.name, 4.8)
    extent = 0, len(seen), trace.shape[1] - 0.5, -0.5
    heat_map(axes, emas[np.argsort(emas.argmax(axis=1), kind="stable")], "Recent uses per token", extent=extent)
    mark_topics(axes, trace, seen)
    return figure


def load_skew(trace: TraceLike) -> Figure:
    trace = read_trace(trace)
    uses = uses_by_layer(trace)
    shares = np.pad(np.sort(uses)[:, ::-1].cumsum(axis=1) / uses.sum(axis=1, keepdims=True), ((0, 0), (1, 0)))
    x = np.linspace(0, 1, shares.shape[1])
    figure, axes = new_plot("Load skew", "Share of a layer's experts, busiest first", "Share of its picks", trace.name)
    each = axes.plot(x, shares.T, color=SKY, linewidth=0.6)[:1]
    lines = [*each, *axes.plot(x, shares.mean(axis=0), color=BLUE, linewidth=2.5), *axes.plot(x, x, "--", color=GREY)]
    axes.set_xticks(np.linspace(0, 1, 6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(x=0)
    percent_axis(axes, 1)
    legend(axes, ["each layer", f"mean, Gini {gini(trace):.2f}", "even load"], lines)
    return figure


def lookahead_recall(trace: TraceLike) -> Figure:
    trace = read_trace(trace)
    recall, repeats = recall_by_layer(trace), repeats_by_layer(trace)
    if not recall:
        raise LagunaError(
            f"The trace {trace.name} holds no lookahead. Only one that laguna-lab recorded in decode does."
        )
    figure, axes = new_plot("Lookahead recall", "Layer", "Chosen experts that were predicted", trace.name)
    axes.plot(list(recall), list(recall.values()), marker=".", color=BLUE)
    axes.plot(list(repeats), list(repeats.values()), marker=".", color=RED)
    percent_axis(axes, 1)
    curves = {"router lookahead": recall, "same as last token": repeats}
    legend(axes, [f"{name}: {np.mean(list(shares.values())):.0%}" for name, shares in curves.items() if shares])
    return figure


def experts_by_token(trace: TraceLike, layer: int | None = None, first: int = 0, count: int = 48) -> Figure:
    """One layer's experts for each of `count` tokens. With many experts, only those in use get a row."""
    trace = read_trace(trace)
    layer, tokens, experts, weights = _picks(trace, layer)
    seen = trace.tokens_in(layer)
    whole_number("first", first, 0, int(seen[-1]))
    shown = seen[seen >= first][: whole_number("count", count, 1, 100)]
    if not (kept := np.isin(tokens, shown)).any():
        raise LagunaError(
            f"In the trace {trace.name}, tokens {shown[0]} to {shown[-1]} use no expert of layer {layer}."
        )
    rows, columns = np.unique(experts[kept]), np.searchsorted(shown, tokens[kept])
    grid = np.zeros((len(rows), len(shown)))
    grid[np.searchsorted(rows, experts[kept]), columns] = np.abs(weights[kept])
    figure, axes = new_plot(f"Experts of layer {layer}, by token", "Token", "Expert", trace.name, 5.4)
    heat_map(axes, grid / np.maximum(grid.sum(axis=0), 1e-9), "Share of the token's routing weight")
    labels = [literal(trace.texts.get(int(trace["tokens"][t]), f"#{t}"), 14) for t in shown]
    axes.set_xticks(range(len(shown)), labels, rotation=90, fontsize=8 if len(shown) < 65 else 6, **LITERAL)
    step = -(-len(rows) // 32)
    axes.set_yticks(range(0, len(rows), step), rows[::step].astype(str), fontsize=8)
    return figure


def experts_by_topic(trace: TraceLike, layer: int | None = None) -> Figure:
    """Experts are grouped by the topic that used them most."""
    trace = read_trace(trace)
    if not trace.topics:
        raise LagunaError(
            f"The trace {trace.name} has no topics. Label them with recording.topic(name), or from_arrays(topics=)."
        )
    layer, tokens, experts, _ = _picks(trace, layer)
    names, firsts = list(dict.fromkeys(trace.topics.values())), sorted(trace.topics)
    row_of_topic = np.array([-1, *(names.index(trace.topics[first]) for first in firsts)])  # -1: before any topic
    rows, token_rows = (row_of_topic[np.searchsorted(firsts, t, "right")] for t in (tokens, trace.tokens_in(layer)))
    shares = np.zeros((len(names), trace.shape[1]))
    for row in range(len(names)):
        np.add.at(shares[row], experts[rows == row], 1 / max((token_rows == row).sum(), 1))
    order = np.lexsort((-shares.max(axis=0), shares.argmax(axis=0)))
    x = "Experts, grouped by the topic that uses them most"
    figure, axes = new_plot(
        f"Experts of layer {layer}, by topic", x, "Topic", trace.name, min(2.2 + 0.3 * len(names), 12)
    )
    heat_map(axes, shares[:, order], "Share of tokens that chose it")
    axes.set_yticks(range(len(names)), [literal(name, 20) for name in names], **LITERAL)
    step = 1 if len(order) <= 40 else -(-len(order) // 16)
    axes.set_xticks(range(0, len(order), step), order[::step].astype(str), fontsize=7)
    return figure


def _picks(trace: Trace, layer: int | None) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """A layer, by default the middle one of those that used an expert, and its picks' tokens, experts and weights."""
    trace.require_picks()
    busy = np.unique(trace["layer"][trace["pick_count"] > 0]).tolist()
    layer = busy[len(busy) // 2] if layer is None else layer
    if layer not in trace.layers:
        raise LagunaError(
            f"The trace {trace.name} has no layer {layer!r}; it has {trace.layers[0]} to {trace.layers[-1]}."
        )
    if layer not in busy:
        raise LagunaError(f"The trace {trace.name} uses no expert of layer {layer}.")
    kept = trace.picks_in(layer)
    weights = trace["weights"][kept].astype(float) if len(trace["weights"]) else np.ones(kept.sum())
    return layer, trace.pick_tokens[kept], trace["experts"][kept], np.nan_to_num(weights, nan=1, posinf=1, neginf=1)
