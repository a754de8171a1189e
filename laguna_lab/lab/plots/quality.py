"""Plots of what a model predicts, and of what a lossy setting costs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, PercentFormatter

from laguna_lab.errors import LagunaError, whole_number
from .style import BLUE, GREY, HEAT, LITERAL, literal, new_plot


def speed_against_kl(result: dict[str, Any]) -> Figure:
    """For the result of `ab`: each setting with its 95% intervals, and a line through the route biases."""
    settings = result["settings"]
    x, y = "KL from exact routing, in nats", "Decode speed over the first setting's"
    figure, axes = new_plot("Speed against KL", x, y, result["model"], 4.8)
    curve = [settings[0], *sorted((row for row in settings[1:] if row["route_bias"]), key=lambda row: row["kl"])]
    axes.plot([row["kl"] for row in curve], [row["ratio"] for row in curve], color=GREY, linewidth=1)
    for row in settings:
        point = row["kl"], row["ratio"]
        axes.plot(
            row["kl_interval"], [row["ratio"]] * 2, [row["kl"]] * 2, row["ratio_interval"], color=BLUE, linewidth=1
        )
        axes.plot(*point, "o", color=BLUE)
        label = f"{literal(row['name'], 30)}\n{row['hit_rate']:.0%} hits"
        axes.annotate(label, point, (6, -5), textcoords="offset points", va="top", fontsize=8, **LITERAL)
    axes.xaxis.set_major_locator(AutoLocator())
    axes.margins(0.1)
    return figure


def logit_lens(rows: Sequence[dict[str, Any]], count: int = 12) -> Figure:
    """For the result of `lab.logit_lens`: each layer's likeliest next token, at the last `count` positions."""
    if not rows or not all(isinstance(row, dict) and "top_id" in row for row in rows):
        raise LagunaError("Give the result of lab.logit_lens(model, prompt).")
    layers = sorted({row["layer"] for row in rows})
    positions = sorted({row["position"] for row in rows})[-whole_number("count", count, 1, 16) :]
    figure, axes = new_plot(
        "Logit lens: the likeliest next token", "Token", "After layer", "", 1.8 + 0.24 * len(layers)
    )
    grid, labels, letters = np.zeros((len(layers), len(positions))), {}, min(110 // len(positions), 24)
    for row in (row for row in rows if row["position"] in positions):
        y, x = layers.index(row["layer"]), positions.index(row["position"])
        grid[y, x], labels[x] = row["probability"], _shown(row["text"], row["id"], letters)
        colour = "white" if row["probability"] > 0.5 else "black"
        top = _shown(row["top"], row["top_id"], letters)
        axes.text(x, y, top, ha="center", va="center", color=colour, fontsize=7, **LITERAL)
    image = axes.imshow(grid, HEAT, aspect="auto", origin="lower", vmin=0, vmax=1)
    figure.colorbar(image, ax=axes, label="Its probability", format=PercentFormatter(1), pad=0.015)
    axes.set_xticks(list(labels), list(labels.values()), fontsize=8, **LITERAL)
    axes.set_yticks(range(len(layers)), list(map(str, layers)), fontsize=8)
    return figure


def _shown(text: str | None, token: int, letters: int) -> str:
    return literal(f"#{token}" if text is None else text.replace(" ", "␣"), letters)
