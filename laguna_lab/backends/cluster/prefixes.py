"""Saved prefixes on a cluster. Each stage keeps a file with its own layers' keys and values, on its own disk."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.backends.saved_prefixes import Saved, SavedPrefixes
from laguna_lab.errors import StageLost
from laguna_lab.experts.route_bias import RouteBias
from .actors import Actors


class StagePrefixes(SavedPrefixes):
    """A prefix counts only if every stage has it. The first stage's path stands for the files on all stages.

    If a stage has died, nothing is found, read or saved. The next pass reports the error.
    """

    def __init__(self, actors: Actors) -> None:
        self._actors, self.paused, self._spared = actors, False, None
        self._found: list[Saved] = []  # by stage
        self._files: dict[Path, list[Path]] = {}

    def set_route_bias(self, route_bias: RouteBias) -> None:
        self._actors.post("set_route_bias", route_bias)

    def forget(self) -> None:
        self._actors.post("forget_prefixes")

    def find(self, tokens: Sequence[int], beyond: int) -> Saved | None:
        found = self._ask("find_prefix", list(tokens), beyond)
        if not found or not all(np.array_equal(each.tokens, found[0].tokens) for each in found):
            return None
        self._found, self._files[found[0].path] = found, [each.path for each in found]
        kv_capacity, earliest = max(each.kv_capacity for each in found), max(each.earliest for each in found)
        return found[0]._replace(kv_capacity=kv_capacity, earliest=earliest)

    def read(self, saved: Saved, state: Any) -> bool:
        if not self._ask("read_prefix", self._found, state.number):
            return False
        state.resize(saved.kv_capacity)
        state.length = saved.length
        return True

    def write(self, tokens: list[int], state: Any, replaced: list[Path]) -> Path | None:
        spared = self._files.get(self._spared) if self._spared else None
        old = [self._files[path] for path in replaced if path in self._files]
        if not (paths := self._ask("write_prefix", tokens, state.number, old, spared)):
            return None
        for path in replaced:
            self._files.pop(path, None)
        self._files[paths[0]] = paths
        return Path(paths[0])

    def _ask(self, *request: Any) -> list[Any]:
        """Every stage's result; or an empty list, if any stage has no result or has died."""
        with suppress(StageLost):
            return results if all(results := self._actors.ask(request)) else []
        return []
