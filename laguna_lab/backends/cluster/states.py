"""The driver's side of the sequences' states. Their keys and values never leave the stages."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from laguna_lab.errors import StageLost
from .actors import Actors
from .stage import Reply

_NUMBERS = itertools.count()


def number_for(owner: Any, actors: Actors) -> int:
    """A new id for an object on the stages. They drop that object once `owner` is garbage-collected."""
    weakref.finalize(owner, actors.post, "drop", number := next(_NUMBERS)).atexit = False
    return number


class RemoteCopy:
    """Stands for a snapshot, or for rows, on every stage."""

    def __init__(self, states: "RemoteStates", length: int, earliest_by_stage: list[int]) -> None:
        self.number, self.length, self.earliest_by_stage = number_for(self, states.actors), length, earliest_by_stage
        self._states, self._resets = states, states.resets
        states.copies[self.number] = self

    @property
    def earliest(self) -> int:
        return max(self.earliest_by_stage)

    @property
    def is_lost(self) -> bool:
        """Have the stages been cleared since it was made?"""
        return self._resets != self._states.resets


class RemoteStates:
    """All of a cluster's states. It keeps them in step with the stages' replies and resets."""

    def __init__(self, actors: Actors, drop_passes: Callable[["RemoteState"], None]) -> None:
        """`drop_passes` ends the passes that a state is in."""
        self.actors, self.drop_passes = actors, drop_passes
        self.by_number: weakref.WeakValueDictionary[int, RemoteState] = weakref.WeakValueDictionary()
        self.copies: weakref.WeakValueDictionary[int, RemoteCopy] = weakref.WeakValueDictionary()
        self.resets = 0  # how often the stages have been cleared
        actors.on_reply.append(self._note_earliest)
        actors.on_reset.append(self._lose_all)

    def _note_earliest(self, stage: int, reply: Reply) -> None:
        for number, earliest in reply.earliest.items():
            if owner := self.by_number.get(number) or self.copies.get(number):
                owner.earliest_by_stage[stage] = earliest

    def _lose_all(self, error: StageLost) -> None:
        self.resets += 1
        for state in list(self.by_number.values()):
            state.length, state.earliest_by_stage, state.lost = 0, [0] * self.actors.count, error
            state.resize(state.kv_capacity)


class RemoteState:
    """A backend's State, as the driver's record of it: its length, and how far each stage can cut it back.

    So the methods only post orders, and need no reply. Their lines are ordered so that after Ctrl-C the record may
    claim fewer tokens than the stages hold, but never more.
    """

    def __init__(self, states: RemoteStates) -> None:
        self._states, self._actors, self._post = states, states.actors, states.actors.post
        self.number, self.length, self.kv_capacity = number_for(self, self._actors), 0, 0
        self.earliest_by_stage = [0] * self._actors.count
        self.lost: StageLost | None = None  # the error that its next pass raises, unless it is cut back first
        states.by_number[self.number] = self
        self.resize(0)

    @property
    def earliest(self) -> int:
        return max(self.earliest_by_stage)

    def resize(self, kv_capacity: int) -> None:
        self.kv_capacity = 0
        self._post("resize", self.number, kv_capacity)
        self.kv_capacity = kv_capacity

    def cut_back(self, length: int) -> bool:
        self._wait_for_stages(drop_passes=True)
        if length and not self.earliest <= length <= self.length:
            return False
        self.length, self.lost = length, None
        self._post("cut_back", self.number, length)
        self.earliest_by_stage = [each if length else 0 for each in self.earliest_by_stage]
        return True

    def save(self) -> RemoteCopy:
        snapshot = RemoteCopy(self._states, self.length, list(self.earliest_by_stage))
        self._post("save", self.number, snapshot.number)
        return snapshot

    def blank_snapshot(self, length: int) -> RemoteCopy:
        """Each stage replies with its `earliest`, once it has filled its part."""
        snapshot = RemoteCopy(self._states, length, [0] * self._actors.count)
        self._post("blank_snapshot", self.number, snapshot.number, length)
        return snapshot

    def restore(self, snapshot: RemoteCopy) -> None:
        self._wait_for_stages(drop_passes=True)
        self.length = 0
        if not snapshot.is_lost:
            self._post("restore", self.number, snapshot.number)
            self.earliest_by_stage, self.length = list(snapshot.earliest_by_stage), snapshot.length

    def save_rows(self, start: int, end: int) -> RemoteCopy:
        rows = RemoteCopy(self._states, end, [0] * self._actors.count)
        self._post("save_rows", self.number, rows.number, start, end)
        return rows

    def restore_rows(self, rows: RemoteCopy) -> None:
        """This waits for a reply, since only the stages know whether their layers now need a snapshot."""
        self._wait_for_stages(drop_passes=True)
        self.length = 0
        if not rows.is_lost:
            with suppress(StageLost):
                self._actors.ask(("restore_rows", self.number, rows.number))
                self.length = min(rows.length, self.kv_capacity)

    def copy(self, kv_capacity: int) -> "RemoteState":
        """If the state is in a pass, some stages are ahead of `length`. The copy is always cut back before use."""
        self._wait_for_stages(drop_passes=False)
        twin = RemoteState(self._states)
        self._post("copy", self.number, twin.number, kv_capacity)
        twin.earliest_by_stage, twin.kv_capacity = list(self.earliest_by_stage), kv_capacity
        twin.length = min(self.length, kv_capacity)
        return twin

    def _wait_for_stages(self, drop_passes: bool) -> None:
        """Wait until no stage is working on this state, so that `earliest` is up to date."""
        self._actors.recover()
        if drop_passes:
            self._states.drop_passes(self)
        with suppress(StageLost):  # the state is then empty
            while any(self.number in call.states for call in self._actors.calls.values()):
                self._actors.wait()
