"""Small pieces of the page's HTML. Whatever text they are given stays text."""

import html
import re
from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>" if cells else ""

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def hint(message: str) -> str:
    return f'<p class="hint" role="status">{html.escape(message)}</p>'


def problem(message: str, shown: str | None = None) -> str:
    """An error. If it is `shown` already, it is counted: otherwise a second try would seem to do nothing."""
    start = f'<p class="problem" role="alert">{html.escape(message)}'
    if same := re.fullmatch(rf"{re.escape(start)}(?: <b>\((\d{{1,9}}) times\)</b>)?</p>", shown or ""):
        return f"{start} <b>({int(same[1] or 1) + 1} times)</b></p>"
    return f"{start}</p>"
