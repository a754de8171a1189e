"""Small pieces of the page's text and HTML. Any text that goes into HTML is escaped."""

import html
import re


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.{0 if nbytes >= 1e7 else 1}f} MB"


def duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def time_left(seconds: float) -> str:
    return f"about {duration(seconds)} left"


def hint(message: str) -> str:
    return f'<p class="hint" role="status">{html.escape(message)}</p>'


def problem(message: str, shown: str | None = None) -> str:
    """An error. If the same one is `shown` already, a count is added, or a second try would seem to do nothing."""
    start = f'<p class="problem" role="alert">{html.escape(message)}'
    if same := re.fullmatch(rf"{re.escape(start)}(?: <b>\((\d{{1,9}}) times\)</b>)?</p>", shown or ""):
        return f"{start} <b>({int(same[1] or 1) + 1} times)</b></p>"
    return f"{start}</p>"
