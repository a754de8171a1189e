"""Which experts are used most, by the usage profile or a trace. That decides which go on a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laguna_lab.experts.policy import Key
from laguna_lab.experts.profile import Profile
from laguna_lab.weights.container.library import profile_path
from laguna_lab.weights.container.manifest import Manifest


@dataclass(frozen=True)
class Usage:
    """How often each of a model's experts has been chosen. An MTP layer's are left out, as they are of an export."""

    model: Manifest
    uses: np.ndarray  # [layers, E]
    source: str | None  # where `uses` came from, for messages. None if nothing is known

    @classmethod
    def of_profile(cls, model: Manifest, *alike: Manifest) -> "Usage":
        """Sum the usage profiles of this container, of `alike` containers of the same model, and of their exports."""
        layers, experts = model.without_mtp().spec.experts_shape  # after pruning, an MTP layer has the most experts
        runs = {each.identity: each for one in (model, *alike) for each in (one.without_mtp(), one)}.values()
        profiles = (Profile(profile_path(each), each.spec.experts_shape).read() for each in runs)
        uses = np.sum([profile[:layers, :experts] for profile in profiles], axis=0)
        return cls(model, uses, "the usage profile" if uses.any() else None)

    @cached_property
    def _rates(self) -> dict[int, np.ndarray]:
        """By layer, each expert's uses per token [E]. A layer with no recorded uses is taken to route uniformly."""
        rates = {}
        for index, layer in enumerate(self.model.spec.layers):
            if moe := layer.moe:
                row = self.uses[index, : moe.experts]
                rates[index] = moe.top_k * (row / row.sum() if row.any() else np.full(len(row), 1 / len(row)))
        return rates

    @cached_property
    def ranking(self) -> list[Key]:
        """All experts, the most used first. Among equals, the layers take turns."""
        rows = [
            (-rates[expert], place, layer, expert)
            for layer, rates in self._rates.items()
            for place, expert in enumerate(np.argsort(-rates, kind="stable").tolist())
        ]
        return [(layer, expert) for _, _, layer, expert in sorted(rows)]

    def hottest(self, count: int) -> tuple[Key, ...]:
        return tuple(sorted(self.ranking[:count]))

    def share(self, keys: Sequence[Key]) -> float:
        """The fraction of all uses that go to these experts."""
        total = sum(rates.sum() for rates in self._rates.values())
        return float(sum(self._rates[layer][expert] for layer, expert in keys) / total) if keys else 0.0
