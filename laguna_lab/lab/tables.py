"""The results of a sweep and of a live comparison, as rows of text for a terminal or a page."""

from collections.abc import Sequence
from typing import Any

Table = list[list[str]]  # the first row is the header


def sweep_table(rows: Sequence[dict[str, Any]]) -> Table:
    columns = {
        "policy": ("Policy", "{}"),
        "slots": ("Slots", "{:,}"),
        "hit_rate": ("Hit rate", "{:.2%}"),
        "decode_hit_rate": ("In decode", "{:.2%}"),
        "gap_closed": ("Gap closed", "{:z.0%}"),
        "megabytes": ("MB a token", "{:.1f}"),
        "prefetch_hits": ("Right guesses", "{:,}"),
        "wasted_guesses": ("Wasted guesses", "{:,}"),
        "tok_s": ("Predicted tokens/s", "{:.2f}"),
    }
    rows = [{**row, "megabytes": row["bytes_per_token"] and row["bytes_per_token"] / 1e6} for row in rows]
    shown = [key for key in columns if key == "hit_rate" or any(row[key] for row in rows)]
    cells = [["" if row[key] is None else columns[key][1].format(row[key]) for key in shown] for row in rows]
    return [[columns[key][0] for key in shown], *cells]


def ab_table(result: dict[str, Any]) -> Table:
    table = [
        ["Setting", "Tokens/s (95%)", "Against the first (95%)", "Hit rate", "MB a token", "Stall, s", "Wasted guesses"]
    ]
    for number, row in enumerate(result["settings"]):
        speed = "{:.2f} ({:.2f}-{:.2f})".format(row["decode_tok_s"], *row["decode_tok_s_interval"])
        ratio = "{:.3f} ({:.3f}-{:.3f})".format(row["ratio"], *row["ratio_interval"]) if number else ""
        counts = f"{row['hit_rate']:.2%}", f"{row['bytes_per_token'] / 1e6:.1f}", f"{row['stall_seconds']:.2f}"
        table.append([row["name"], speed, ratio, *counts, f"{row['wasted_guesses']:,.0f}"])
    return table


def ab_verdicts(result: dict[str, Any]) -> list[str]:
    first, *others = result["settings"]
    lines = []
    for row in others:
        low, high = row["ratio_interval"]
        verdict = (
            "is faster than" if low > 1 else "is slower than" if high < 1 else "cannot be told apart in speed from"
        )
        lines.append(f"{row['name']} {verdict} {first['name']}.")
    same = result["logits_identical"]
    lines.append(
        "The logits of all runs were identical." if same else "THE LOGITS DIFFERED between runs, which is a bug."
    )
    return [*lines, SYNTHETIC] if result["synthetic"] else lines


SYNTHETIC = "These figures are synthetic: the model's weights are random."
