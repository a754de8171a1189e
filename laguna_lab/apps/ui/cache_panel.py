"""The controls of the expert cache, and the fast switch. All visitors share them, so they follow the engine."""

from functools import partial
from typing import Any

import gradio as gr

from laguna_lab.errors import LagunaError
from .host import Host
from .parts import QUIET, Values, warn
from .settings_panel import short_label
from .tuning import LOSSY


class CachePanel:
    """The controls for the cache's size, its policy, the route bias and the fast switch."""

    def __init__(self, host: Host) -> None:
        self.host = host
        with gr.Row(elem_id="cache"):
            self.slots = gr.Slider(1, 2, 1, step=1, label="Cache size, in experts", scale=2, buttons=[])
            self.policy = gr.Dropdown(list(host.loader.policies), label="Policy", min_width=110, filterable=False)
        about = "Prefers cached experts: faster, but the answers then depend on what the cache holds."
        self.route_bias = gr.Slider(
            0, 0.5, 0, step=0.01, label="Route bias (0 is off)", info=about, buttons=[], elem_id="route-bias"
        )
        about = "Narrower dense weights and lossy routing: faster, at some loss of quality."
        self.fast = gr.Checkbox(label="Fast", info=about, elem_id="fast")
        self.on_page = gr.State({})  # what this page's controls were last set to, by name
        self._controls: dict[str, Any] = {"slots": self.slots, "policy": self.policy, "route_bias": self.route_bias}
        self._controls["fast"] = self.fast
        self.outputs = list(self._controls.values())
        # Gradio's preprocessing fails with a traceback on the None of an emptied box.
        latest: dict[str, Any] = {**QUIET, "trigger_mode": "always_last", "preprocess": False}
        for name, control in self._controls.items():
            event = control.release if isinstance(control, gr.Slider) else control.input
            event(partial(self._change, name), [control, self.on_page], control, **latest)

    def shown(self, on_page: dict[str, Any]) -> Values:
        """The controls, for the model that is loaded."""
        if not ((model := self.host.model) and (tuning := self.host.tuning())):
            return {control: gr.update(interactive=False) for control in self.outputs}
        on_page.update(tuning)
        slots, route_bias, cached = tuning["slots"], tuning["route_bias"], bool(model.plan.records)
        return {
            self.slots: gr.update(value=slots, maximum=max(model.plan.slots(0), 2), interactive=cached),
            self.policy: gr.update(value=tuning["policy"], interactive=cached),
            self.route_bias: gr.update(value=route_bias, maximum=max(route_bias, 0.5), interactive=cached),
            self.fast: gr.update(value=tuning["fast"], interactive=True),
        }

    def follow(self, on_page: dict[str, Any]) -> Values:
        """Update only the controls that another page has changed, since this visitor may be editing the rest."""
        changed = {name: value for name, value in self.host.tuning().items() if value != on_page.get(name)}
        on_page.update(changed)
        return {self._controls[name]: value for name, value in changed.items()} or gr.skip()

    def _change(self, name: str, value: Any, on_page: dict[str, Any]) -> Any:
        on_page[name] = value
        try:
            if value is None:
                raise LagunaError(f"{short_label(self._controls[name].label)} takes a number.")
            if name in LOSSY and self.host.activity().running:
                gr.Info("This takes effect once no answer is running.", title="The model is at work")
            self.host.tune(name, value)
        except LagunaError as error:
            warn(self.host.visitors.explain(error))
        else:
            if self.host.tuning().get(name) == value or name != "fast":
                return gr.skip()
            gr.Info("The status line, at the top of the page, shows the next step.", title="Another container")
        on_page[name] = self.host.tuning().get(name, value)
        return on_page[name]
