"""What the status line says of a switch of models."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from laguna_lab.probes import Report
from .markup import time_left


@dataclass(frozen=True)
class LoadStatus:
    """What the page shows of a model that is being fetched, converted or loaded."""

    text: str = ""
    share: float | None = None  # of the work, where that is known
    busy: bool = False
    failed: bool = False
    asks: str | None = None  # the model whose large download, or fast container, awaits the visitor's consent
    agree_label: str = "Download it"
    times: int = 1  # how many switches in a row have ended with this text


def progress_of(name: str, show: Callable[[LoadStatus], None]) -> Report:
    """A function that turns the progress of the work on this model into a status."""
    began: dict[str, tuple[float, int]] = {}
    reached: dict[str, int] = {}

    def report(verb: str, done: int, total: int) -> None:
        if reached.get(verb) == done:  # no progress, so a warning stays
            return
        reached[verb] = done
        since, first = began.setdefault(verb, (time.monotonic(), done))
        seconds, text = time.monotonic() - since, f"{verb} {name}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
        if seconds > 1 and done > first:
            text += f", {time_left(seconds * (total - done) / (done - first))}"
        show(LoadStatus(text, done / max(total, 1), busy=True))

    return report
