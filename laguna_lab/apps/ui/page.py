"""The page: a status line over three tabs.

The browser owns the open chat (static/conversation.js). It asks for answers through chat_routes.py.
"""

import json
from collections.abc import Callable
from dataclasses import asdict

import gradio as gr

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.bundled import NANO
from .cache_panel import CachePanel
from .chat_routes import ChatRoutes
from .host import Host
from .lab_tab import LabTab
from .models_tab import ModelsTab
from .parts import QUIET, Values, warn, widget
from .settings_panel import KEPT, SettingsPanel


def news(host: Host, seen: str | None) -> str:
    """What static/status.js polls for: the status, and the live view's frame unless the page has seen that one."""
    number, frame = host.live.look()
    model = host.model
    about = model and f"{model.name} · {model.backend} · context of {model.context:,} tokens"
    if model and model.cache.route_bias:
        about = f"{about} · route bias {model.cache.route_bias:g}"
    status = {**asdict(host.status), "model": about, "tuning": host.tuning(), "number": number}
    status |= {"cancelling": host.cancelling, "changes": host.changes}
    return f'{{"status": {json.dumps(status)}' + ("}" if seen == str(number) else f', "frame": {frame}}}')


class Page:
    """The app's one page: its tabs, and the status of the model above them."""

    def __init__(self, host: Host) -> None:
        self.routes = ChatRoutes(host)
        # Uploads and downloads are deleted after a day, and when the app ends.
        with gr.Blocks(title="laguna-lab", analytics_enabled=False, fill_width=True, delete_cache=(600, 86400)) as page:
            status = widget("status")
            with gr.Tab("Chat"), gr.Row():
                with gr.Column(scale=3, min_width=340, elem_id="talk"):
                    with gr.Column(elem_id="conversation"):
                        saved = widget("history")  # its value is the open conversation, as JSON
                        widget("chat")
                        widget("box")
                    # A closed gr.Accordion leaves its controls out of the page, where static/settings.js reads them.
                    with gr.Column(elem_id="options"):
                        widget("system")
                        with gr.Column(elem_id="settings"):
                            self.settings = settings = SettingsPanel(host)
                with gr.Column(scale=2, min_width=340):
                    widget("live")
                    cache = CachePanel(host)
            with gr.Tab("Lab", render_children=True) as lab_tab:
                self.lab = LabTab(host, saved, lab_tab)
            with gr.Tab("Models", render_children=True) as models_tab:
                self.models = models = ModelsTab(host)

            def refresh(kept: str, on_page: Values) -> Values:
                return {status: str(host.changes)} | settings.shown(kept) | cache.shown(on_page) | models.refreshed()

            # static/status.js triggers `select` when host.changes has grown, and `input` when the cache was tuned.
            outputs = [status, *settings.outputs, *cache.outputs, *models.outputs]
            gr.on([page.load, status.select], refresh, [settings.kept, cache.on_page], outputs, js=KEPT, **QUIET)
            status.input(cache.follow, cache.on_page, cache.outputs, **QUIET)
            status.stop(host.cancel, **QUIET)
            status.apply(lambda: _warn_on_error(host.agree), **QUIET)
            status.submit(lambda: _warn_on_error(lambda: host.switch(NANO)), **QUIET)
            models_tab.select(models.refreshed, None, models.outputs, **QUIET)
            for jobs in (self.lab.jobs, models.jobs):
                page.unload(jobs.stop_for_page)
        self.blocks = page.queue(default_concurrency_limit=None)  # Host lends the model to one job at a time

    def stop_all(self) -> None:
        for jobs in (self.routes.jobs, self.lab.jobs, self.models.jobs):
            jobs.stop_all()


def _warn_on_error(action: Callable[[], object]) -> None:
    try:
        action()
    except LagunaError as error:
        warn(str(error))
