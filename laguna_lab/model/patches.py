"""Notices when a learner has patched the forward pass, since a graph would go on running the code that it recorded."""

import operator
import sys
from collections.abc import Sequence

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
        self._original = self._values()

    def are_patched(self) -> bool:
        now = self._values()
        return len(now) != len(self._original) or any(map(operator.is_not, now, self._original))

    def _values(self) -> list[object]:
        """Without the data that Python itself adds to a namespace, such as `__slotnames__`."""
        items = (item for owner in self._owners for item in vars(owner).items())
        return [*self._layers, *(value for name, value in items if name[:2] != "__" or callable(value))]
