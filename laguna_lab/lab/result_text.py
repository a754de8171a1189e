"""The results of a sweep and of a live comparison, as rows of text for a terminal or a page."""

import html
from collections.abc import Sequence
from typing import Any

from .trace import Trace

SYNTHETIC = "These figures are synthetic: the model's weights are random."

Cells = list[list[str]]  # the first row is the header


def html_table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>" if cells else ""

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def sweep_table(rows: Sequence[dict[str, Any]]) -> Cells:
    columns = {
        "policy": ("Policy", "{}"),
        "slots": ("Slots", "{:,}"),
        "hit_rate": ("Hit rate", "{:.2%}"),
        "hit_rate_interval": ("(95%)", "{0[0]:.1%} to {0[1]:.1%}"),
        "decode_hit_rate": ("In decode", "{:.2%}"),
        "gap_closed": ("Gap closed", "{:z.0%}"),
        "gap_closed_interval": ("(95%)", "{0[0]:z.0%} to {0[1]:z.0%}"),
        "megabytes": ("MB a token", "{:.1f}"),
        "prefetch_hits": ("Right guesses", "{:,}"),
        "wasted_guesses": ("Wasted guesses", "{:,}"),
        "tok_s": ("Predicted tokens/s", "{:.2f}"),
    }
    rows = [{**row, "megabytes": row["bytes_per_token"] and row["bytes_per_token"] / 1e6} for row in rows]
    shown = [key for key in columns if key == "hit_rate" or any(row[key] for row in rows)]
    shown = [key for key in shown if key.removesuffix("_interval") in shown]  # no interval without its figure
    cells = [["" if row[key] is None else columns[key][1].format(row[key]) for key in shown] for row in rows]
    return [[columns[key][0] for key in shown], *cells]


def ab_table(result: dict[str, Any]) -> Cells:
    header = ["Setting", "Tokens/s (95%)", "Against the first (95%)", "KL (95%)"]
    table = [[*header, "Hit rate", "MB a token", "Stall, s", "Wasted guesses"]]
    for number, row in enumerate(result["settings"]):
        speed = "{:.2f} ({:.2f}-{:.2f})".format(row["decode_tok_s"], *row["decode_tok_s_interval"])
        ratio = "{:.3f} ({:.3f}-{:.3f})".format(row["ratio"], *row["ratio_interval"]) if number else ""
        kl = "{:.4f} ({:.4f}-{:.4f})".format(row["kl"], *row["kl_interval"]) if row["lossy"] else "0"
        counts = f"{row['hit_rate']:.2%}", f"{row['bytes_per_token'] / 1e6:.1f}", f"{row['stall_seconds']:.2f}"
        table.append([row["name"], speed, ratio, kl, *counts, f"{row['wasted_guesses']:,.0f}"])
    has_kl = any(row["lossy"] for row in result["settings"])
    return table if has_kl else [cells[:3] + cells[4:] for cells in table]


def ab_verdicts(result: dict[str, Any]) -> list[str]:
    first, *others = result["settings"]
    lines = []
    for row in others:
        low, high = row["ratio_interval"]
        verdict = (
            "is faster than" if low > 1 else "is slower than" if high < 1 else "cannot be told apart in speed from"
        )
        lines.append(f"{row['name']} {verdict} {first['name']}.")
    if not result["logits_identical"]:
        lines.append("THE LOGITS DIFFERED between runs that should agree. That is a bug, or a hook that is random.")
    elif any(row["lossy"] for row in result["settings"]):
        lines.append("Each setting gave the same logits in every round. KL is from the model without lossy settings.")
    else:
        lines.append("The logits of all runs were identical.")
    for row in result["settings"]:
        lines += [f"{row['name']} ran with the hook {name}." for name in row["hooks"] if name not in row["name"]]
    for part in ("weights", "routing"):
        if names := [row["name"] for row in result["settings"] if row[f"fast_{part}"]]:
            lines.append(f"With fast {part}: {'; '.join(names)}.")
    if any(row["route_bias"] or row["fast_routing"] for row in result["settings"]):
        lines.append("With lossy routing, the output depends on what the cache holds.")
    return [*lines, SYNTHETIC] if result["synthetic"] else lines


def trace_notes(trace: Trace) -> list[str]:
    """Caveats that a reader of this trace's replays must know."""
    biased = f"Recorded with a route bias of {trace.route_bias:g}: the routing followed that run's cache, not these."
    hooked = f"Recorded with the hook {', '.join(trace.hooks)}, which may have followed that run's cache, not these."
    notes = (biased, trace.route_bias), (hooked, trace.hooks), (SYNTHETIC, trace.synthetic)
    return [note for note, holds in notes if holds]
