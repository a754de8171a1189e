"""Plots of what a cache did."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import AutoLocator, LogLocator, StrMethodFormatter

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.lab.simulator import Replay, decode_distances
from laguna_lab.lab.trace import LAYER, STALL
from laguna_lab.lab.trace_files import TraceLike, read_trace
from laguna_lab.stats import DEMAND, PREFETCH, WARMING
from . import style
from .style import BLUE, GREEN, GREY, LITERAL, ORANGE, RED, legend, line_styles, literal, new_plot, percent_axis


def hit_rate(*replays: Replay, window: int = 32) -> Figure:
    """Decode's hit rate over time, for results of `simulate`."""
    y = f"Hit rate of the last {whole_number('window', window, 1)} tokens"
    figure, axes = new_plot("Hit rate over time", "Decoded token", y, _source(replays))
    for replay, look in zip(replays, line_styles([each.policy for each in replays]), strict=True):
        tokens, hits, total = _decode_counts(replay, "first_token")
        hits, total = (np.convolve(each, np.ones(min(window, len(each))))[: len(each)] for each in (hits, total))
        axes.plot(hits / total, linewidth=1.2, **look)
    axes.margins(x=0)
    percent_axis(axes, 1)
    style.mark_topics(axes, replays[-1].trace, tokens)
    legend(axes, _labels(replays))
    return figure


def hit_rate_by_layer(*replays: Replay) -> Figure:
    figure, axes = new_plot("Hit rate by layer", "Layer", "Hit rate in decode", _source(replays))
    for replay, look in zip(replays, line_styles([each.policy for each in replays]), strict=True):
        layers, hits, total = _decode_counts(replay, "layer")
        axes.plot(layers, hits / total, marker=".", **look)
    percent_axis(axes, 1)
    legend(axes, _labels(replays))
    return figure


def miss_curves(rows: Sequence[dict[str, Any]], title: str = "") -> Figure:
    """For the rows of `sweep`. Belady's floor is drawn whether or not it was among the policies."""
    figure, axes = new_plot("Misses by cache size", "Cache size, in experts", "Miss rate", title)
    curves: dict[str, dict[int, float]] = {}
    for row in rows:
        curves.setdefault(row["policy"], {})[row["slots"]] = 1 - row["hit_rate"]
    curves.pop("belady", None)
    curves["belady"] = floor = {row["slots"]: 1 - row["belady_hit_rate"] for row in rows}
    for curve, look in zip(curves.values(), line_styles(list(curves)), strict=True):
        axes.plot(sorted(curve), [curve[n] for n in sorted(curve)], marker=".", **look)
    axes.fill_between(sorted(floor), [floor[n] for n in sorted(floor)], color=GREY, alpha=0.12, linewidth=0)
    percent_axis(axes)
    legend(axes, [*list(curves)[:-1], "belady (the floor)"])
    return figure


def reuse_distance(trace: TraceLike) -> Figure:
    """The share of accesses within a distance is the hit rate of an LRU cache of that size."""
    trace = read_trace(trace)
    distances = decode_distances(trace)
    x = "Distinct experts used since this one's last use (log scale)"
    figure, axes = new_plot("Reuse distance", x, "Share of decode's accesses", trace.name)
    again = distances[distances >= 0] + 1
    if len(again):
        edges = np.unique(np.geomspace(again.min(), again.max() + 1, 40).round())
        shares = np.histogram(again, edges)[0] / len(distances)
        bars = axes.stairs(shares, edges, fill=True, color=BLUE)
        lines = axes.plot(edges, np.append(0, shares.cumsum()), color=RED)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter("")
        legend(axes, ["at this distance", "within it: LRU's hit rate"], [bars, *lines])
    percent_axis(axes, 1)
    return figure


def timeline(trace: TraceLike, layers: int = 16) -> Figure:
    """The last `layers` of a recorded run: when the model computed or waited, and what the disk was reading."""
    trace = read_trace(trace)
    kind, began, ended = trace["timeline"].T * [[1], [1000], [1000]]
    marks = began[kind == LAYER][-whole_number("layers", layers, 1) - 1 :]
    if len(marks) < 2:
        raise LagunaError(f"The trace {trace.name} has no timeline. Only one that laguna-lab recorded has.")
    first, last = marks[0], marks[-1]
    figure, axes = new_plot("Compute against disk", "Milliseconds", "Who is busy", trace.name, 3.6)
    axes.broken_barh([(0, last - first)], (-0.4, 0.8), color=BLUE)
    colours, lanes = {DEMAND: ORANGE, PREFETCH: GREEN, WARMING: GREY, STALL: RED}, [first]  # when each lane is free
    for row in np.argsort(began):
        if kind[row] in colours and began[row] < last and ended[row] > first:
            lane = -1
            if kind[row] != STALL:
                lane = next((n for n, free in enumerate(lanes) if free <= max(began[row], first)), len(lanes))
                lanes[lane : lane + 1] = [ended[row]]
            span = began[row] - first, ended[row] - began[row]
            axes.broken_barh([span], (lane + 0.6, 0.8), facecolor=colours[kind[row]], edgecolor="white", linewidth=0.3)
    for mark in marks:
        axes.axvline(mark - first, color=GREY, linewidth=0.5, zorder=0)
    top = axes.secondary_xaxis("top")
    step = -(-len(marks) // 24)
    top.set_xticks((marks - first)[::step], trace["layer"][-len(marks) :][::step].astype(str), fontsize=8)
    top.set_xlabel("Layer that asks for its experts", fontsize=9)
    axes.set_yticks(range(len(lanes) + 1), ["model", *(f"read {n + 1}" for n in range(len(lanes)))])
    axes.xaxis.set_major_locator(AutoLocator())
    axes.set(xlim=(0, last - first), ylim=(len(lanes) + 0.6, -0.6))
    names = {"computing": BLUE, "stalled": RED, "reading a miss": ORANGE, "prefetching": GREEN, "warming": GREY}
    legend(axes, list(names), [Patch(color=colour) for colour in names.values()])
    return figure


def speeds(result: dict[str, Any]) -> Figure:
    """For the result of `ab`: each run, and each setting's mean with its 95% interval."""
    settings = result["settings"]
    x = "Decode, tokens/s: each run, and the mean with its 95% interval"
    figure, axes = new_plot("Live speed", x, "Setting", result["model"], 1.6 + 0.45 * len(settings))
    for row, setting in enumerate(settings):
        axes.plot([run["decode_tok_s"] for run in setting["runs"]], [row + 0.2] * len(setting["runs"]), "|", color=GREY)
        axes.plot(setting["decode_tok_s_interval"], [row, row], color=BLUE, linewidth=2)
        axes.plot(setting["decode_tok_s"], row, "o", color=BLUE)
    axes.set_yticks(range(len(settings)), [literal(setting["name"], 40) for setting in settings], **LITERAL)
    axes.xaxis.set_major_locator(AutoLocator())
    axes.set_ylim(len(settings) - 0.4, -0.6)
    return figure


def _source(replays: Sequence[Replay]) -> str:
    if not replays or not all(isinstance(replay, Replay) for replay in replays):
        raise LagunaError("Give one or more results of simulate().")
    return replays[0].trace.name


def _labels(replays: Sequence[Replay]) -> list[str]:
    return [f"{replay.policy}, {replay.slots:,} slots" for replay in replays]


def _decode_counts(replay: Replay, column: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values of a column in decode, and each one's hits and accesses."""
    decode = ~replay.trace["prefill"] & (replay.trace["pick_count"] > 0)
    if not decode.any():
        raise LagunaError(f"The trace {replay.trace.name} has no decode that uses an expert.")
    values, groups = np.unique(replay.trace[column][decode], return_inverse=True)
    hits, misses = (np.bincount(groups, counts[decode]) for counts in (replay.event_hits, replay.event_misses))
    return values, hits, hits + misses
