"""The keyword `hook` of `load`: an experiment that stays on a model until it is closed."""

import inspect
import reprlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

from laguna_lab.errors import LagunaError
from laguna_lab.system.user_code import failure, is_in_a_file, load_from_file, name_of
from .model import Model

FORMS = (
    "A hook is a routing hook, `def mine(route)`, or a function of the model that returns what lab.hook does, "
    "such as `lambda model: lab.lower_top_k(model, 6)`"
)


class Experiment(NamedTuple):
    """A user's function, and its name in reports."""

    name: str
    function: Callable[[Any], Any]

    @classmethod
    def find(cls, hook: object) -> "Experiment":
        """From a function, or from `file.py:function`."""
        if isinstance(hook, str) and not is_in_a_file(hook):
            raise LagunaError(f"{FORMS}. Give it as file.py:function, not as {reprlib.repr(hook)}.")
        function = load_from_file(hook) if isinstance(hook, str) else hook
        with suppress(TypeError, ValueError):
            if callable(function) and inspect.signature(function).bind("one argument"):
                return cls(PurePath(hook).name if isinstance(hook, str) else name_of(hook), function)
        raise LagunaError(f"{FORMS}. {name_of(function) if callable(function) else reprlib.repr(hook)} is neither.")

    def start(self, model: Model) -> None:
        """The name of the function's parameter tells which of the two forms it has."""
        if next(iter(inspect.signature(self.function).parameters)) == "route":
            hooks = model.probes.rerouted(self.function)
        else:
            try:
                hooks = self.function(model)
            except Exception as error:
                message = f"The hook {self.name} {failure(error)}."
                if isinstance(error, AttributeError) and error.obj is model:
                    message += " It was given the model: name its parameter `route` if it is a routing hook."
                raise LagunaError(message) from error
        if not hasattr(hooks, "__enter__"):
            raise LagunaError(f"{FORMS}. {self.name} returned {reprlib.repr(hooks)}.")
        model.probes.start_experiment(self.name, hooks)
