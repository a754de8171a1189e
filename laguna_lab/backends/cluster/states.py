"""The driver's side of the sequences' states. Their keys and values never leave the stages."""

import itertools
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from laguna_lab.errors import StageLost
from .actors import Actors

if TYPE_CHECKING:
    from .pipeline import Pipeline

_NUMBERS = itertools.count()


def number_for(owner: Any, actors: Actors) -> int:
    """The name of something on the stages, which they drop once `owner` is gone."""
    weakref.finalize(owner, actors.post, "drop", number := next(_NUMBERS)).atexit = False
    return number


@dataclass(eq=False)
class RemoteSnapshot:
    """Stands for a snapshot on every stage."""

    length: int
    earliest: list[int]
    resets: int  # how often the stages had been cleared. It does not outlive the next time
    number: int = 0


class RemoteState:
    """A backend.State, as books. They know how far back each stage can go, so no method needs an answer.

    Each changes the books so that Ctrl-C leaves them with less than the stages have, and never with more.
    """

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline, self._post = pipeline, pipeline.actors.post
        self.number, self.length, self.kv_capacity = number_for(self, pipeline.actors), 0, 0
        self.earliest = [0] * pipeline.stages  # by stage: the least length, but for 0, that it can be cut back to
        self.lost: StageLost | None = None  # what its next pass fails with, unless it is first cut back
        pipeline.states[self.number] = self
        self.resize(0)

    def resize(self, kv_capacity: int) -> None:
        self.kv_capacity = 0
        self._post("resize", self.number, kv_capacity)
        self.kv_capacity = kv_capacity

    def cut_back(self, length: int) -> bool:
        self._pipeline.settle(self, end_passes=True)
        if length and not max(self.earliest) <= length <= self.length:
            return False
        self.length, self.lost = length, None
        self._post("cut_back", self.number, length)
        self.earliest = [each if length else 0 for each in self.earliest]
        return True

    def save(self) -> RemoteSnapshot:
        snapshot = RemoteSnapshot(self.length, list(self.earliest), self._pipeline.resets)
        snapshot.number = number_for(snapshot, self._pipeline.actors)
        self._post("save", self.number, snapshot.number)
        return snapshot

    def restore(self, snapshot: RemoteSnapshot) -> None:
        self._pipeline.settle(self, end_passes=True)
        self.length = 0
        if snapshot.resets == self._pipeline.resets:
            self._post("restore", self.number, snapshot.number)
            self.earliest, self.length = list(snapshot.earliest), snapshot.length

    def copy(self) -> "RemoteState":
        """It may be in a pass, and then some stages are ahead. The copy is cut back before it is used."""
        self._pipeline.settle(self, end_passes=False)
        twin = RemoteState(self._pipeline)
        self._post("copy", self.number, twin.number)
        twin.earliest, twin.kv_capacity, twin.length = list(self.earliest), self.kv_capacity, self.length
        return twin

    def lose(self, error: StageLost) -> None:
        """The stages have been cleared."""
        self.length, self.earliest, self.lost = 0, [0] * len(self.earliest), error
        self.resize(self.kv_capacity)
