"""The controls for thinking and sampling. The browser keeps what a visitor changes, for each model."""

import json
import re
from collections.abc import Mapping
from typing import Any

import gradio as gr

from laguna_lab.api import Model, Settings
from laguna_lab.errors import LagunaError
from .answering import thinks_by_default
from .parts import QUIET, Values

SLIDERS = {  # label, least, most, step
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_k": ("Top-k (0 is off)", 0, 200, 1),
    "top_p": ("Top-p", 0, 1, 0.01),
    "min_p": ("Min-p", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", 0.5, 2, 0.01),
    "presence_penalty": ("Presence penalty", 0, 2, 0.05),
}
NUMBERS = {
    "thinking_budget": "Thinking budget, in tokens (empty: no limit)",
    "max_tokens": "Most new tokens (empty: no limit)",
    "seed": "Seed (empty: random)",
}
LABELS = {name: label for name, (label, *_) in SLIDERS.items()} | NUMBERS
WHOLE_NUMBERS = {"top_k", *NUMBERS}
KEPT = "(_, state) => [lagunaSettings.read(), state]"  # static/settings.js


class SettingsPanel:
    """The controls for thinking and sampling."""

    def __init__(self) -> None:
        self.thinking = gr.Checkbox(label="Think before answering", interactive=True)
        with gr.Row():
            self.sliders = {  # a message may be sent before the model's own defaults arrive
                name: gr.Slider(
                    least,
                    most,
                    getattr(Settings(), name),
                    step=step,
                    label=label,
                    min_width=220,
                    buttons=[],
                    interactive=True,
                )
                for name, (label, least, most, step) in SLIDERS.items()
            }
            self.numbers = {
                name: gr.Textbox(label=label, min_width=220, interactive=True) for name, label in NUMBERS.items()
            }
        self.reset = gr.Button("Back to the model's defaults", size="md")
        self.model_name = gr.Textbox(visible=False)  # whose settings these are
        self.kept = gr.Textbox(visible=False)  # an input that KEPT replaces
        named: dict[str, Any] = {"thinking": self.thinking, **self.sliders, **self.numbers}
        self.outputs = [*named.values(), self.model_name]
        for name, control in named.items():
            control.elem_id = f"setting-{name}"  # by which static/settings.js finds the control
        self.model_name.change(None, self.model_name, js="(name) => lagunaSettings.belongTo(name)", **QUIET)
        self.reset.click(None, js="() => lagunaSettings.forget()", **QUIET)

    def shown(self, model: Model | None, kept: str | None = None) -> Values:
        """The controls' values: the model's defaults, overridden by the changes that the browser has `kept`."""
        if not model:
            return {self.model_name: ""}
        changes, values = _changes(kept, model.name), Values({self.model_name: model.name})
        for name, box in self.numbers.items():
            default = str(model.defaults.max_tokens or "") if name == "max_tokens" else ""
            values[box] = changes[name] if isinstance(changes.get(name), str) else default
        for name, slider in self.sliders.items():
            default, (_, least, most, _) = getattr(model.defaults, name), SLIDERS[name]
            least, most, value = min(least, default), max(most, default), changes.get(name)
            value = min(most, max(least, value)) if isinstance(value, int | float) else default  # as the slider does
            values[slider] = gr.update(value=value, minimum=least, maximum=most)
        if (thinks := thinks_by_default(model)) is None:
            values[self.thinking] = gr.update(value=False, interactive=False, info="This model has no such switch.")
        else:
            values[self.thinking] = gr.update(value=bool(changes.get("thinking", thinks)), interactive=True, info="")
        return values


def _changes(kept: str | None, model: str) -> dict[str, Any]:
    """Damaged settings count as none, and the controls then show the defaults."""
    try:
        return dict(json.loads(kept or "")[model])
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}


def chat_options(settings: Mapping[str, str | bool]) -> dict[str, Any]:
    """The keywords of `chat`, except `thinking`, from the text in each control. An error names the control's label."""
    options: dict[str, Any] = {}
    for name, label in LABELS.items():
        text, label = str(settings.get(name, "")).strip(), short_label(label)
        if name in settings and (text or name in SLIDERS):
            options[name] = _whole(label, text) if name in WHOLE_NUMBERS else _real(label, text)
    return options


def short_label(label: str) -> str:
    """A control's label without its unit or its remark, to begin an error with."""
    return re.sub(r"(,| \().*", "", label)


def _whole(label: str, text: str) -> int:
    if not re.fullmatch(r"\d{1,100}", text):
        raise LagunaError(f"{label} takes a whole number from 0, not {text!r:.30}.")
    return int(text)


def _real(label: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise LagunaError(f"{label} takes a number, not {text!r:.30}.") from None
