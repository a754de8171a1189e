"""The Models tab: what is on disk, the plan for a model, and the switch to it."""

import html
from collections.abc import Iterator
from typing import Any

import gradio as gr

from ..checkpoints.hub import SHORT_NAMES
from ..errors import LagunaError
from ..store.catalog import find_entry
from .catalog import plan_rows, size
from .host import Host
from .markup import problem, table
from .parts import QUIET

EXPORTS = (
    "To change the backend, load an ONNX export. `laguna-export` makes one; those in the models folder are listed."
)


class ModelsTab:
    """The app's Models tab: the widgets that list, plan, fetch, load and remove models, and their handlers."""

    def __init__(self, host: Host) -> None:
        self.host = host
        kinds = "a short name, a hub id, a folder or a GGUF file" if host.allow_paths else "a short name or a hub id"
        with gr.Row():
            with gr.Column(min_width=340):
                gr.Markdown("### On disk")
                self.listing = gr.HTML(elem_id="catalog")
                gr.Markdown(EXPORTS)
            with gr.Column(min_width=340):
                gr.Markdown("### Switch")
                self.name = gr.Dropdown(label="Model", info=f"Choose one, or type {kinds}.", allow_custom_value=True)
                with gr.Row():
                    plan = gr.Button("Show the plan")
                    switch = gr.Button("Fetch and load", variant="primary")
                    remove = gr.Button("Remove…", visible=host.allow_paths)
                self.plan = gr.HTML(elem_id="plan")
                self.really = gr.Button(variant="stop", visible=False)
        self.doomed = gr.State("")
        self.of_the_disk = [self.listing, self.name]
        plan.click(self._plan, self.name, self.plan, **QUIET)
        switch.click(self._switch, self.name, self.plan, **QUIET)
        remove.click(self._ask_to_remove, self.name, [self.plan, self.really, self.doomed], **QUIET)
        self.really.click(self._remove, self.doomed, [self.plan, self.really, *self.of_the_disk], **QUIET)
        gr.on(
            [self.name.change, plan.click, switch.click], lambda: gr.update(visible=False), None, self.really, **QUIET
        )

    def refreshed(self) -> dict[Any, Any]:
        models = self.host.catalog()
        rows = [[m.title, m.backend, size(m.nbytes), "in use" if m.name == self.host.name else ""] for m in models]
        names = [m.name for m in models]
        choices = [*names, *(name for name in SHORT_NAMES if name not in names)]
        return {self.listing: table(rows, ["Model", "Backend", "Size", ""]), self.name: gr.update(choices=choices)}

    def _plan(self, name: str | None) -> Iterator[str]:
        yield '<p class="hint">Reading the config, and measuring this machine…</p>'
        try:
            name = self.host.permitted(name)
            with self.host.alone():  # an answer would disturb the measurements
                rows = plan_rows(name, self.host.ram, self.host.threads)
            yield f"<h3>{html.escape(name)}</h3>{table(rows)}"
        except LagunaError as error:
            yield problem(self.host.explain(error))

    def _switch(self, name: str | None) -> str:
        try:
            self.host.switch(self.host.permitted(name))
        except LagunaError as error:
            return problem(self.host.explain(error))
        return ""

    def _ask_to_remove(self, name: str | None) -> tuple[str, Any, str]:
        try:
            entry = find_entry(name := self.host.permitted(name))
        except LagunaError as error:
            return problem(self.host.explain(error)), gr.update(visible=False), ""
        return "", gr.update(value=f"Delete {entry.name} ({size(entry.nbytes)}) from this disk", visible=True), name

    def _remove(self, name: str) -> dict[Any, Any]:
        try:
            outcome = f"<p>{html.escape(self.host.remove(name))}</p>"
        except LagunaError as error:
            outcome = problem(self.host.explain(error))
        return {self.plan: outcome, self.really: gr.update(visible=False), **self.refreshed()}
