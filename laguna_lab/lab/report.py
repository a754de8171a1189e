"""Self-contained HTML reports: no script, and nothing fetched from anywhere."""

import base64
import html
import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from laguna_lab.api import machine
from laguna_lab.errors import LagunaError
from . import plots
from .result_text import Cells, ab_table, ab_verdicts, html_table, sweep_table, trace_notes
from .simulator import Replay
from .trace import Trace

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; color: #222 }
h1 { font-size: 1.4em } img { max-width: 100%; margin-top: 1.5em } .note { color: #666; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25em .8em; text-align: right; border-bottom: 1px solid #ddd }
td { white-space: nowrap } th:first-child, td:first-child { text-align: left; padding-left: 0 }
"""


def ab_report(result: dict[str, Any]) -> str:
    method = (
        f"Each setting ran {result['rounds']} times, in alternating order, from the same starting cache and without "
        f"the usage profile. Every run was fed the same {result['prompt_tokens']:,} tokens of prompts and "
        f"{result['decode_tokens']:,} of answers ({', '.join(result['topics'])}). Speeds are of decode. Intervals are "
        "Student's t on their logarithms; a ratio pairs the runs of one round."
    )
    figures = [partial(plots.speeds, result)]
    if any(row["lossy"] for row in result["settings"]):
        figures.append(partial(plots.speed_against_kl, result))
    sizes = ("{name}: {expert_slots:,} slots, {threads} threads".format_map(row) for row in result["settings"])
    facts = {
        "Model": "{model} in {0} on {backend}, checksum {checksum:.12}".format(
            ", ".join(result["precision"]), **result
        ),
        "Settings": "; ".join(sizes),
        "Machine": result["machine"],
        "To repeat it": result["command"],
    }
    return _page(f"Live comparison on {result['model']}", ab_verdicts(result), ab_table(result), method, facts, figures)


def trace_report(
    trace: Trace, rows: Sequence[dict[str, Any]], replays: Sequence[Replay], command: str = "", source: str = ""
) -> str:
    """`rows` come from `sweep`, and `replays` from `simulate`. `command` would make them again.

    `source` names the trace, as its file does. `trace.name` is the model's name, or a CSV file's.
    """
    about = f"{len(trace['tokens']):,} tokens, through {len(trace.layers)} layers of {trace.shape[1]} experts."
    method = (
        "These are replays, not runs. Gap closed is the share of LRU's misses beyond Belady's that a policy avoids. "
        "MB a token is of decode, and counts every wrong guess as read. Intervals are from leaving out each tenth of "
        "the trace in turn."
    )
    of_cache = [partial(plot, *replays) for plot in (plots.hit_rate, plots.hit_rate_by_layer)]
    of_trace = (
        *(plots.reuse_distance, plots.expert_heat_map, plots.load_skew, plots.routing_ema),
        *(plots.experts_by_topic, plots.experts_by_token, plots.lookahead_recall, plots.timeline),
    )
    figures = [partial(plots.miss_curves, rows, trace.name), *of_cache, *(partial(plot, trace) for plot in of_trace)]
    recorded = (f"{name}={trace.live[name]}" for name in ("policy", "prefetch", "route_bias") if name in trace.live)
    facts = {
        "Trace": source,
        "Model": "" if trace.name == source else trace.name,
        "Recorded with": ", ".join(recorded),
        "Replayed on": machine(),
        "To repeat it": command,
    }
    lead = [about, *trace_notes(trace)]
    title = f"Cache policies on {trace.name}" + (f": {source}" if source not in ("", trace.name) else "")
    return _page(title, lead, sweep_table(rows), method, facts, figures)


def _page(
    title: str,
    lead: list[str],
    table: Cells,
    method: str,
    facts: dict[str, str],
    figures: Sequence[Callable[[], Figure]],
) -> str:
    def tag(name: str, text: str, attributes: str = "") -> str:
        return f"<{name}{attributes}>{html.escape(text)}</{name}>"

    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"{tag('title', title)}<style>{_STYLE}</style>{tag('h1', title)}",
        tag("p", " ".join(lead)),
        html_table(table[1:], table[0]),
        tag("p", method, ' class="note"'),
        *(f'<p class="note">{tag("b", name)}: {tag("code", text)}</p>' for name, text in facts.items() if text),
    ]
    for draw in figures:
        try:
            figure = draw()
        except LagunaError as missing:  # the trace lacks what this plot shows
            parts.append(tag("p", f"One plot is left out. {missing}", ' class="note"'))
            continue
        figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        parts.append(f'<img alt="{html.escape(figure.get_suptitle())}" src="{source}">')
    return "\n".join([*parts, "</html>\n"])
