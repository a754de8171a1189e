"""What the tabs have in common."""

import html
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import resources
from typing import Any, TypeVar

import gradio as gr

from laguna_lab.errors import LagunaError
from .lending import StopFlag

# "multiple": by default, an event is dropped while the last of its kind still counts as running.
QUIET: dict[str, Any] = {"show_progress": "hidden", "trigger_mode": "multiple", "api_visibility": "private"}
# For a handler that neither yields nor shows a toast. Gradio's queue closes a page's stream when its last event ends,
# and can lose an event that begins in that moment. An event outside the queue gets its result in its own response.
DIRECT: dict[str, Any] = {**QUIET, "queue": False}

T = TypeVar("T")
Values = dict[Any, Any]  # by component


def static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def widget(name: str) -> gr.HTML:
    """A part of the page that draws itself, from static/NAME.html and static/NAME.js."""
    # Its value is JSON, and is never parsed as HTML. Gradio would warn whenever a chat mentions a script tag.
    warnings.filterwarnings("ignore", "A `<script>` tag was found", UserWarning)
    script = static(f"{name}.js")
    return gr.HTML("", html_template=static(f"{name}.html"), js_on_load=script, elem_id=name, apply_default_css=False)


def warn(message: str) -> None:
    gr.Warning(html.escape(message), title="Sorry")  # a toast takes HTML


def in_background(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Start the work in a thread, so that the handler can send progress to the page."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work, *arguments)
    pool.shutdown(wait=False)
    return future


class Jobs:
    """Long jobs of one kind. A job is stopped by its key. Where that is a page's session, a page has one job."""

    def __init__(self, busy: str) -> None:
        self._stops: dict[str | None, StopFlag] = {}
        self._busy = busy

    @contextmanager
    def one(self, key: str | None) -> Iterator[StopFlag]:
        stop = StopFlag()
        if self._stops.setdefault(key, stop) is not stop:
            raise LagunaError(self._busy)
        try:
            yield stop
        finally:
            stop.set()
            del self._stops[key]

    def stop(self, key: str | None) -> None:
        if stop := self._stops.get(key):
            stop.set()

    def stop_for_page(self, request: gr.Request) -> None:
        self.stop(request.session_hash)

    def stop_all(self) -> None:
        for stop in list(self._stops.values()):
            stop.set()
