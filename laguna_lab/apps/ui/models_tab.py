"""The Models tab: what is on disk, the plan for a model, and the switch to it."""

import html
import json
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

import gradio as gr

from laguna_lab.backends.onnx.dependents import removal_warning, users_exports
from laguna_lab.errors import LagunaError
from laguna_lab.lab.result_text import html_table
from laguna_lab.system.children import call_in_child
from laguna_lab.weights.container.catalog import list_models
from laguna_lab.weights.hub.names import SHORT_NAMES
from .catalog import folders_in_use
from .fitting import DEFAULT_PRECISION, PRECISIONS
from .host import Host
from .lending import Stopped
from .markup import hint, problem, size
from .parts import DIRECT, QUIET, Jobs, Values, in_background, static
from .planning import plan_table

HUB_NAMES = "a hub id (`owner/name`, `owner/name@revision` or `owner/name:QUANT`), or a model's address on the hub"
DISTURBED = "A model was at work while this machine was measured, so the forecast may be too low."
PRECISION = "For a model that is not on this disk yet. Fewer bits need less memory and disk, and lose quality."
GPU = "The model is exported once for it. If all experts are left to onnxruntime, the live view cannot show them."
EXPORTS = "ONNX exports in the models folder are listed too. `laguna-export` makes one with a placement of your choice."


def _size_text(nbytes: int, shared_bytes: int) -> str:
    return size(nbytes) + (f", {size(shared_bytes)} shared" if shared_bytes else "")


class ModelsTab:
    """The app's Models tab: the widgets that list, plan, fetch, load and remove models, and their handlers."""

    def __init__(self, host: Host) -> None:
        self.host, self.jobs = host, Jobs("A plan is still being made. Cancel it, or wait for it.")
        kinds = f"a short name, {'a folder, a GGUF file, ' if host.visitors.allow_paths else ''}{HUB_NAMES}"
        with gr.Row():
            with gr.Column(min_width=340):
                gr.Markdown("## On disk")
                self.listing = gr.HTML(elem_id="catalog")
                gr.Markdown(EXPORTS)
            with gr.Column(min_width=340):
                gr.Markdown("## Switch")
                self.name = gr.Dropdown(
                    label="Model", info=f"Choose one, or type {kinds}.", allow_custom_value=True, elem_id="model-name"
                )
                self.precision = gr.Dropdown(list(PRECISIONS), label="Precision", info=PRECISION, filterable=False)
                self.gpu = gr.Checkbox(host.loader.on_gpu, label="Run on the GPU", info=GPU, elem_id="gpu")
                with gr.Row():
                    show = gr.Button("Show the plan")
                    switch = gr.Button("Fetch and load", variant="primary")
                    remove = gr.Button("Remove…", visible=host.visitors.allow_paths)
                self.plan = gr.HTML(elem_id="plan", js_on_load=static("model_name.js"))
                self.cancel = gr.Button("Cancel the plan", visible=False)
                self.confirm_removal = gr.Button(variant="stop", visible=False)
        self.to_remove = gr.State("")
        self.catalog_outputs = [self.listing, self.name]
        self.name.change(None, None, self.precision, js=f"() => {json.dumps(DEFAULT_PRECISION)}")
        inputs = [self.name, self.precision, self.gpu, self.plan]
        show.click(self._plan, inputs, [self.plan, self.cancel], **QUIET)
        self.cancel.click(self.jobs.stop_for_page, **DIRECT)
        switch.click(self._switch, inputs, self.plan, **DIRECT)
        remove.click(
            self._ask_to_remove, [self.name, self.plan], [self.plan, self.confirm_removal, self.to_remove], **DIRECT
        )
        self.confirm_removal.click(
            self._remove, self.to_remove, [self.plan, self.confirm_removal, *self.catalog_outputs], **DIRECT
        )
        gr.on(
            [self.name.change, show.click, switch.click],
            lambda: gr.update(visible=False),
            None,
            self.confirm_removal,
            **DIRECT,
        )

    def refreshed(self) -> Values:
        models, used = self.host.catalog(), folders_in_use(self.host.model)
        shared = {entry.folder.resolve(): entry.shared_bytes for entry in list_models()}
        rows = [
            [m.title, m.backend, _size_text(m.nbytes, shared.get(m.folder, 0)), "in use" if m.folder in used else ""]
            for m in models
        ]
        names = [m.name for m in models]
        choices = [*names, *(name for name in SHORT_NAMES if name not in names)]
        return {
            self.listing: html_table(rows, ["Model", "Backend", "Size", "State"]),
            self.name: gr.update(choices=choices),
        }

    def _plan(
        self, name: str | None, precision: str, gpu: bool, shown: str | None, request: gr.Request
    ) -> Iterator[Values]:
        """The hub may take minutes, so chats go on meanwhile. They disturb the measurements, which is then said."""
        host, steps, disturbed = self.host, ["Reading the config, and measuring this machine…"], False
        try:
            name = host.visitors.permitted(name)
            with self.jobs.one(request.session_hash) as stop:
                on_gpu = host.loader.gpu_request(name, False, host.model) if gpu else ()
                what, arguments = f"The plan for {name}", [name, host.loader.plan_options(name), precision, on_gpu]
                work = in_background(call_in_child, what, plan_table, arguments, stop.check, steps.append)
                while not work.done():
                    disturbed |= host.is_busy
                    step = "Cancelling…" if stop.is_set() else host.visitors.without_paths(steps[-1])
                    yield {self.plan: hint(step), self.cancel: gr.update(visible=True)}
                    wait([work], 0.25)
            rows, shortage, speeds, notes, titles = work.result()
            outcome = f"<h3>{html.escape(name)}</h3>{problem(shortage) if shortage else ''}"
            outcome += html_table([[title, host.visitors.without_paths(text)] for title, text in rows])
            if speeds:
                outcome += html_table(speeds, titles) + hint(host.visitors.without_paths(" ".join(notes)))
            outcome += hint(DISTURBED) if disturbed and not shortage else ""
        except Stopped:
            outcome = hint("The plan was cancelled.")
        except LagunaError as error:
            outcome = problem(host.visitors.explain(error), shown)
        yield {self.plan: outcome, self.cancel: gr.update(visible=False)}

    def _switch(self, name: str | None, precision: str, gpu: bool, shown: str | None) -> str:
        try:
            self.host.switch(self.host.visitors.permitted(name), precision=precision, gpu=gpu)
        except LagunaError as error:
            return problem(self.host.visitors.explain(error), shown)
        return ""

    def _ask_to_remove(self, name: str | None, shown: str | None) -> tuple[str, Any, str]:
        try:
            entry = self.host.removable(name := self.host.visitors.permitted(name))
        except LagunaError as error:
            return problem(self.host.visitors.explain(error), shown), gr.update(visible=False), ""
        exports = users_exports(entry.folder)
        warning = problem(removal_warning(entry.name, exports)) if exports else ""
        sizes = _size_text(entry.nbytes, entry.shared_bytes)
        question = f"Delete {entry.name} ({sizes}) from this disk{' anyway' if exports else ''}"
        return warning, gr.update(value=question, visible=True), name

    def _remove(self, name: str) -> Values:
        try:
            outcome = f"<p>{html.escape(self.host.remove(name))}</p>"
        except LagunaError as error:
            outcome = problem(self.host.visitors.explain(error))
        return {self.plan: outcome, self.confirm_removal: gr.update(visible=False), **self.refreshed()}
