"""The driver's side of the sequences' states. Their keys and values never leave the stages."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from laguna_lab.errors import StageLost
from .actors import Actors
from .stage import Reply

_NUMBERS = itertools.count()


def number_for(owner: Any, actors: Actors) -> int:
    """A new id for an object on the stages. They drop that object once `owner` is garbage-collected."""
    weakref.finalize(owner, actors.post, "drop", number := next(_NUMBERS)).atexit = False
    return number


@dataclass(eq=False)
class RemoteSnapshot:
    """Stands for a snapshot on every stage."""

    length: int
    earliest: list[int]
    resets: int  # `RemoteStates.resets` when it was taken. The next reset makes it invalid
    number: int = 0


class RemoteStates:
    """All of a cluster's states. It keeps them in step with the stages' replies and resets."""

    def __init__(self, actors: Actors, drop_passes: Callable[["RemoteState"], None]) -> None:
        """`drop_passes` ends the passes that a state is in."""
        self.actors, self.drop_passes = actors, drop_passes
        self.by_number: weakref.WeakValueDictionary[int, RemoteState] = weakref.WeakValueDictionary()
        self.resets = 0  # how often the stages have been cleared
        actors.on_reply.append(self._note_earliest)
        actors.on_reset.append(self._lose_all)

    def _note_earliest(self, stage: int, reply: Reply) -> None:
        for number, earliest in reply.earliest.items():
            if state := self.by_number.get(number):
                state.earliest[stage] = earliest

    def _lose_all(self, error: StageLost) -> None:
        self.resets += 1
        for state in list(self.by_number.values()):
            state.length, state.earliest, state.lost = 0, [0] * self.actors.count, error
            state.resize(state.kv_capacity)


class RemoteState:
    """A backend's State, as the driver's record of it: its length, and how far each stage can cut it back.

    So the methods only post orders, and need no reply. Their lines are ordered so that after Ctrl-C the record may
    claim fewer tokens than the stages hold, but never more.
    """

    def __init__(self, states: RemoteStates) -> None:
        self._states, self._actors, self._post = states, states.actors, states.actors.post
        self.number, self.length, self.kv_capacity = number_for(self, self._actors), 0, 0
        self.earliest = [0] * self._actors.count  # by stage: the shortest length, besides 0, that it can be cut back to
        self.lost: StageLost | None = None  # the error that its next pass raises, unless it is cut back first
        states.by_number[self.number] = self
        self.resize(0)

    def resize(self, kv_capacity: int) -> None:
        self.kv_capacity = 0
        self._post("resize", self.number, kv_capacity)
        self.kv_capacity = kv_capacity

    def cut_back(self, length: int) -> bool:
        self._wait_for_stages(drop_passes=True)
        if length and not max(self.earliest) <= length <= self.length:
            return False
        self.length, self.lost = length, None
        self._post("cut_back", self.number, length)
        self.earliest = [each if length else 0 for each in self.earliest]
        return True

    def save(self) -> RemoteSnapshot:
        snapshot = RemoteSnapshot(self.length, list(self.earliest), self._states.resets)
        snapshot.number = number_for(snapshot, self._actors)
        self._post("save", self.number, snapshot.number)
        return snapshot

    def restore(self, snapshot: RemoteSnapshot) -> None:
        self._wait_for_stages(drop_passes=True)
        self.length = 0
        if snapshot.resets == self._states.resets:
            self._post("restore", self.number, snapshot.number)
            self.earliest, self.length = list(snapshot.earliest), snapshot.length

    def copy(self) -> "RemoteState":
        """If the state is in a pass, some stages are ahead of `length`. The copy is always cut back before use."""
        self._wait_for_stages(drop_passes=False)
        twin = RemoteState(self._states)
        self._post("copy", self.number, twin.number)
        twin.earliest, twin.kv_capacity, twin.length = list(self.earliest), self.kv_capacity, self.length
        return twin

    def _wait_for_stages(self, drop_passes: bool) -> None:
        """Wait until no stage is working on this state, so that `earliest` is up to date."""
        self._actors.recover()
        if drop_passes:
            self._states.drop_passes(self)
        with suppress(StageLost):  # the state is then empty
            while any(self.number in call.states for call in self._actors.calls.values()):
                self._actors.wait()
