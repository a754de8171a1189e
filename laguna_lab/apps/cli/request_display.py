"""Shows a server's requests on standard error: those that are open, and a line for each that has ended."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue

from rich.console import Console
from rich.live import Live
from rich.text import Text

from laguna_lab.apps.server.progress import RequestStatus
from laguna_lab.apps.ui.markup import counted, time_left
from .terminal import note

REFRESH_SECONDS = 0.25
DATE = "%Y-%m-%d %H:%M:%S"
# In a redirected log, a request that is still open gets a line at these ages, and then one in each interval.
FIRST_LINES, LINE_INTERVAL = (1.0, 10.0), 30.0


@contextmanager
def show_requests() -> Iterator[None]:
    """For every server in this process. A thread of its own prints, so that a slow reader holds up no client."""
    from laguna_lab.apps.server.monitor import log, open_requests

    records, console = SimpleQueue[logging.LogRecord | None](), Console(stderr=True)
    display = LiveLines(console) if sys.stderr.isatty() and console.is_interactive else LogLines()

    def run() -> None:
        while True:
            with suppress(Empty):
                if (record := records.get(timeout=REFRESH_SECONDS)) is None:
                    return display.show([])
                display.print(f"{time.strftime(DATE, time.localtime(record.created))} {record.getMessage()}")
            display.show(open_requests())

    log.setLevel(logging.INFO)
    log.addHandler(handler := QueueHandler(records))
    (thread := threading.Thread(target=run, name="display", daemon=True)).start()
    try:
        yield
    finally:
        log.removeHandler(handler)
        records.put(None)
        thread.join()


class LiveLines:
    """On a terminal: a line for each open request, redrawn in place below the log. It is gone while none is open."""

    def __init__(self, console: Console) -> None:
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def print(self, line: str) -> None:
        self._live.console.print(Text(line), soft_wrap=True)

    def show(self, requests: list[RequestStatus]) -> None:
        self._live.update(Text("\n".join(map(describe, requests))))
        if requests:
            self._live.start()
            self._live.refresh()
        else:
            self._live.stop()


class LogLines:
    """In a file or a pipe: an occasional line for each request that takes a while."""

    def __init__(self) -> None:
        self._lines_due: dict[int, int] = {}  # by request, at the last look

    def print(self, line: str) -> None:
        note(line)

    def show(self, requests: list[RequestStatus]) -> None:
        before, self._lines_due = self._lines_due, {}
        for each in requests:
            due = sum(each.seconds >= age for age in FIRST_LINES) + int(each.seconds / LINE_INTERVAL)
            if due > before.get(each.id, 0):
                self.print(f"{time.strftime(DATE)} {describe(each)}")
            self._lines_due[each.id] = due


def describe(request: RequestStatus) -> str:
    prompt, reused = counted(request.prompt_tokens, "token"), f"{request.reused_tokens:,} reused"
    if request.state == "queued":
        parts = [f"queued with {prompt}"]
    elif request.state == "reading":
        parts = [f"read {100 * request.read_tokens // request.prompt_tokens}% of {prompt}", reused]
        parts += [] if request.seconds_left is None else [time_left(request.seconds_left)]
    else:
        parts = [f"writing, {counted(request.written_tokens, 'token')} so far"]
        parts += [f"{request.reasoning_tokens:,} of reasoning"] if request.reasoning_tokens else []
    return f"#{request.id} {request.route} {request.seconds:.0f} s: {', '.join(parts)}"
