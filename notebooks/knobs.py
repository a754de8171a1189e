"""Pictures with sliders."""

import base64
import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
from IPython.display import display


class Panel(ipywidgets.VBox):
    """A slider for each argument of a function that draws, and its picture. The sliders start at the defaults."""

    def __init__(self, draw: Callable[..., None], choices: dict[str, Sequence[Any]]) -> None:
        parameters = inspect.signature(draw).parameters
        self.draw = draw
        self.sliders = {
            name: ipywidgets.SelectionSlider(
                options=values, value=parameters[name].default, description=name, continuous_update=False
            )
            for name, values in choices.items()
        }
        self.picture = ipywidgets.Image(format="png", layout={"max_width": "min(100%, 900px)"})
        super().__init__([*self.sliders.values(), self.picture])
        for slider in self.sliders.values():
            slider.observe(self.redraw, "value")
        self.redraw()

    def redraw(self, _: object = None) -> None:
        self.draw(**{name: slider.value for name, slider in self.sliders.items()})
        plt.savefig(png := io.BytesIO(), format="png")
        plt.close()
        self.picture.value = png.getvalue()


PANELS: list[Panel] = []


def turn(draw: Callable[..., None], **choices: Sequence[Any]) -> None:
    """Show `draw`'s picture with sliders. Where widgets cannot run, as on a stored page, the picture stands alone."""
    PANELS.append(panel := Panel(draw, choices))
    still = {"image/png": base64.b64encode(panel.picture.value).decode(), "text/plain": "A picture with sliders"}
    display(panel._repr_mimebundle_() | still, raw=True)


def try_all() -> None:
    """Move each slider to both ends, and assert that its picture follows."""
    for panel in PANELS:
        for name, slider in panel.sliders.items():
            slider.index, before = 0, slider.index
            first = bytes(panel.picture.value)
            slider.index = len(slider.options) - 1
            assert bytes(panel.picture.value) != first, f"The slider {name} changes nothing."
            slider.index = before
