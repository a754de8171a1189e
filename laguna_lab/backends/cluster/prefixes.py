"""Saved prefixes on a cluster. Each stage keeps files with its own layers' keys and values, on its own disk."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from laguna_lab.backends.saved_prefixes import DiskSpace, Match, SavedPrefixes
from laguna_lab.errors import StageLost
from laguna_lab.experts.route_bias import RouteBias
from .actors import Actors


class StagePrefixes(SavedPrefixes):
    """A file counts only if every stage has its like. A match's `source` is the tuple of their paths.

    If a stage has died, nothing is found, read or saved. The next pass reports the error.
    """

    def __init__(self, actors: Actors, space: DiskSpace) -> None:
        self._actors, self.space, self.paused = actors, space, False

    def set_route_bias(self, route_bias: RouteBias) -> None:
        self._actors.post("set_route_bias", route_bias)

    def forget(self) -> None:
        self._actors.post("forget_prefixes")

    def touch(self, matches: list[Match]) -> None:
        self._actors.post("touch_prefixes", matches)

    def find(self, tokens: np.ndarray) -> list[Match]:
        by_stage = [
            {(None if each.is_snapshot else each.first, each.shared, each.length): each for each in own}
            for own in self._ask("find_prefixes", tokens)
        ]
        everywhere = [key for key in by_stage[0] if all(key in own for own in by_stage)] if by_stage else []
        return [_joined([own[key] for own in by_stage]) for key in everywhere]

    def read(self, match: Match, state: Any) -> bool:
        state.length = 0  # it stays so if only some stages can read their file
        if not self._ask("read_prefix", match, state.number):
            return False
        state.length = match.length if match.is_snapshot else min(match.length, state.kv_capacity)
        return True

    def write(
        self, tokens: np.ndarray, start: int | None, state: Any, snapshot: Any, is_system: bool, spared: list[Match]
    ) -> Match | None:
        self._actors.recover()
        if state.lost or (snapshot and snapshot.is_lost):
            return None
        written = self._ask(
            "write_prefix", tokens, start, state.number, snapshot and snapshot.number, is_system, spared
        )
        return _joined(written) if written else None

    def _ask(self, *request: Any) -> list[Any]:
        """Every stage's result; or an empty list, if any stage has no result or has died."""
        with suppress(StageLost):
            return results if all(results := self._actors.ask(request)) else []
        return []


def _joined(by_stage: Sequence[Match]) -> Match:
    return by_stage[0]._replace(
        source=tuple(each.source for each in by_stage), first=max(each.first for each in by_stage)
    )
