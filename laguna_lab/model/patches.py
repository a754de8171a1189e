"""Notices when a learner has patched the forward pass, since a graph would go on running the code that it recorded."""

import operator
import sys
from collections.abc import Sequence
from itertools import chain

PACKAGES = "laguna_lab.model.", "laguna_lab.kernels.ops."


class Definitions:
    """All that a patch may replace: the names in the model's modules and classes, and the attributes of its layers."""

    def __init__(self, layers: Sequence[object]) -> None:
        self._layers = layers
        self._owners = [*layers, *(module for name, module in sys.modules.copy().items() if name.startswith(PACKAGES))]
        seen = set(map(id, self._owners))
        for owner in self._owners:  # the list grows: by classes, and by the parts of each layer
            for value in list(vars(owner).values()):
                kind = value if isinstance(value, type) else type(value)
                if kind.__module__.startswith(PACKAGES) and hasattr(value, "__dict__") and id(value) not in seen:
                    seen.add(id(value))
                    self._owners.append(value)
        self._original, self._checked, self._patched = self._definitions(), list[object](), False

    def are_patched(self) -> bool:
        """Usually nothing at all has changed since the last call, and that is quick to see."""
        values = [*self._layers, *chain.from_iterable(vars(owner).values() for owner in self._owners)]
        if not _are_same(values, self._checked):
            self._checked, self._patched = values, not _are_same(self._definitions(), self._original)
        return self._patched

    def _definitions(self) -> list[object]:
        """Without the data that Python itself adds to a namespace, such as `__slotnames__`."""
        items = (item for owner in self._owners for item in vars(owner).items())
        return [*self._layers, *(value for name, value in items if name[:2] != "__" or callable(value))]


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
