"""The style that all plots share, and labels that are drawn literally, never as TeX."""

import functools
import io
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from laguna_lab.experts.lookup import POLICIES
from laguna_lab.lab.trace import Trace

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, RED, GREEN, ORANGE, PINK, SKY, GREY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#777777"
HEAT = LinearSegmentedColormap.from_list("heat", ["#ffffff", SKY, BLUE, "#00233a"])
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_TOPIC_MARKS = 24


class Plot(Figure):
    """A figure that a notebook can show without pyplot, whose global list would keep it in memory."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def new_plot(title: str, x: str, y: str, of: str = "", height: float = 4.2) -> tuple[Figure, Axes]:
    figure = Plot((9, height), dpi=110, layout="constrained")
    axes = figure.subplots()
    figure.suptitle(title + (f": {literal(of, 60)}" if of else ""), x=0.01, ha="left", fontsize=11, **LITERAL)
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    return figure, axes


def line_styles(policies: Sequence[str]) -> list[dict[str, Any]]:
    """A built-in policy looks the same in every plot, unless it is drawn twice."""
    colours = BLUE, RED, GREEN, ORANGE, PINK, SKY, GREY
    fixed = list(dict.fromkeys(["lru", "due", "ema", *POLICIES]))
    spare = (number for number in itertools.count() if number >= len(fixed) or fixed[number] not in policies)
    styles = []
    for place, policy in enumerate(policies):
        first = policy not in policies[:place]
        if first and policy == "belady":
            styles.append({"color": "black", "linestyle": "--"})
        else:
            number = fixed.index(policy) if first and policy in fixed else next(spare)
            styles.append({"color": colours[number % 7], "linestyle": ("-", ":", "-.")[number // 7 % 3]})
    return styles


def percent_axis(axes: Axes, top: float | None = None) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, top)
    axes.grid(axis="y", color="#e5e5e5")
    axes.set_axisbelow(True)


def legend(axes: Axes, labels: Sequence[str], handles: Sequence[Any] = ()) -> None:
    """Without `handles`, the labels are of the first lines that were drawn."""
    handles = handles or axes.lines[: len(labels)]
    box = axes.legend(handles, ["x"] * len(labels), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=literal(label, 34), **LITERAL)


def heat_map(axes: Axes, values: np.ndarray, label: str, **options: Any) -> None:
    """Values are shares. The colours end at the 99.5th percentile, so that a few cannot wash out the rest."""
    top = float(np.quantile(values, 0.995)) or 1.0
    image = axes.imshow(values, HEAT, aspect="auto", interpolation="nearest", vmin=0, vmax=top, **options)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    extend = "max" if values.max() > top else "neither"
    axes.figure.colorbar(
        image, ax=axes, label=label, format=PercentFormatter(1, 0 if top > 0.08 else None), extend=extend, pad=0.015
    )


def mark_topics(axes: Axes, trace: Trace, tokens: np.ndarray) -> None:
    """Where each topic begins, on an x axis that counts the sorted `tokens`."""
    if 0 < len(trace.topics) <= MAX_TOPIC_MARKS:
        places = np.searchsorted(tokens, list(trace.topics))
        for place in places[places > 0]:
            axes.axvline(place, color=GREY, linewidth=0.7)
        top = axes.secondary_xaxis("top")
        slant: dict[str, Any] = {"rotation": 30, "rotation_mode": "anchor"} if len(places) > 8 else {}
        top.set_xticks(
            places, [literal(name, 14) for name in trace.topics.values()], ha="left", fontsize=8, **slant, **LITERAL
        )


def literal(text: str, longest: int) -> str:
    """Control characters, and characters that the font lacks, are written as escapes."""
    shown = "".join(c if c.isprintable() and ord(c) in _glyphs() else ascii(c)[1:-1] for c in text[: longest + 1])
    return shown if len(shown) <= longest else shown[: longest - 1] + "…"


@functools.cache
def _glyphs() -> set[int]:
    return set(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())
