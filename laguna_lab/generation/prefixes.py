"""The conversations whose keys and values are kept: which one a call continues, and which one gives way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..backend import Backend, common_length
from ..model.kv_cache import room_for
from .saved_prefixes import SavedPrefixes

MOST_PREFIXES = 8
MOST_SNAPSHOTS = 4  # for each: its first, which often ends a system prompt, and its latest
FEW_TOKENS = 32  # not worth keeping, or copying


class Budget(NamedTuple):
    total: int  # bytes, for all conversations together
    cost: Callable[[int], int]  # of a state with room for so many tokens, and one snapshot
    snapshot: int
    lend: Callable[[int, int], None]  # is told the room of the state in use, and all other bytes, before they are taken


@dataclass(eq=False)
class Prefix:
    state: Any
    tokens: list[int] = field(default_factory=list)  # the state holds the first `state.length` of these
    snapshots: list[tuple[int, Any]] = field(default_factory=list)  # by length
    most_snapshots: int = 1
    passing: bool = False  # the last snapshot marks only how far a prefill has come
    prompt_length: int = 0
    last_used: int = 0
    saved_length: int = 0  # how much of it is on the disk
    files: list[Path] = field(default_factory=list)

    def shared_with(self, tokens: Sequence[int]) -> int:
        return min(common_length(self.tokens, tokens), self.state.length)

    def snapshot(self, passing: bool) -> None:
        if self.passing:
            del self.snapshots[-1:]
        self.trim(self.most_snapshots - 1)
        self.passing = passing
        self.snapshots.append((self.state.length, self.state.save()))

    def trim(self, count: int) -> None:
        while len(self.snapshots) > count:
            del self.snapshots[min(1, count)]

    def rewind(self, length: int) -> None:
        """Bring the state back to `length` tokens, or as close below that as it can go."""
        snapshots = self.snapshots
        self.snapshots = [each for each in snapshots if each[0] <= length]  # what the others stand on is overwritten
        self.passing &= len(self.snapshots) == len(snapshots)
        self.saved_length = min(self.saved_length, length)
        if self.state.cut_back(length):
            return
        # The first snapshot beyond `length` may still reach back to it. Failing that, the last one before it.
        for at, snapshot in [*snapshots[len(self.snapshots) :][:1], *self.snapshots[-1:]]:
            self.state.restore(snapshot)
            if self.state.cut_back(min(length, at)):
                return
        self.snapshots = []
        self.state.cut_back(0)


class Prefixes:
    def __init__(self, backend: Backend, budget: Budget | None, saved: SavedPrefixes | None) -> None:
        """With no budget, one conversation is kept."""
        self._new_state, self._context, self.saved = backend.new_state, backend.context, saved
        self._budget = budget or Budget(0, lambda room: 1, 1, lambda room, parked: None)
        self.kept: list[Prefix] = []  # the one in use comes last
        self._prompts = 0

    def choose(self, tokens: Sequence[int], reusable: int, new_prompt: bool = False) -> tuple[Prefix, int]:
        """A prefix whose state holds the start of `tokens` and no more; and how many tokens were known before."""
        self._prompts += new_prompt
        if self.kept and self.kept[-1].state.length == reusable and self.kept[-1].shared_with(tokens) == reusable:
            prefix, shared = self.kept[-1], reusable  # decode
        else:
            prefix, shared = self._find(tokens, reusable, new_prompt)
        prefix.rewind(shared)
        if new_prompt or prefix is not self.kept[-1] or not prefix.state.length <= len(tokens) <= prefix.state.room:
            self._make_room(prefix, len(tokens))
        prefix.tokens[prefix.state.length :] = tokens[prefix.state.length :]
        prefix.last_used = self._prompts
        if new_prompt:
            prefix.prompt_length = len(tokens)
        return prefix, shared

    def save(self, prefix: Prefix, whole: bool) -> None:
        """A file holds all of a state, so the longer it is, the more must be new to write it again."""
        length = prefix.state.length
        if self.saved and length - prefix.saved_length >= max(256, length // (8 if whole else 2)):
            self._write(prefix)

    def forget(self) -> None:
        for prefix in self.kept:
            prefix.tokens = []
        del self.kept[:-1]

    def close(self) -> None:
        for prefix in list(self.kept):
            self._drop(prefix)
        self._new_state = self.saved = None  # type: ignore[assignment]

    def _find(self, tokens: Sequence[int], reusable: int, new_prompt: bool) -> tuple[Prefix, int]:
        known = [(min(each.shared_with(tokens), reusable), each) for each in reversed(self.kept)]
        shared, best = max(known, key=lambda pair: pair[0], default=(0, None))
        if self.saved and new_prompt and (found := self.saved.find(tokens[:reusable], shared + FEW_TOKENS)):
            prefix = self._add(found.room)
            if self.saved.read(found, prefix.state):
                prefix.tokens, prefix.files, prefix.saved_length = found.tokens.tolist(), [found.path], found.length
                prefix.snapshot(passing=False)
                return prefix, min(prefix.shared_with(tokens), reusable)
            self.kept.remove(prefix)
            return self._find(tokens, reusable, new_prompt)
        if best is None:
            return self._add(len(tokens)), 0

        lost = min(best.state.length, len(best.tokens)) - shared
        next_turn = new_prompt and shared > max(best.prompt_length - FEW_TOKENS // 2, best.prompt_length // 2)
        if lost <= FEW_TOKENS or next_turn:
            return best, shared
        # Another conversation, or a branch of this one. Both are kept if they fit.
        spare = self._budget.total - self._bytes(best)
        if shared > FEW_TOKENS and self._bytes(best) + self._budget.cost(self._room(best.state, len(tokens))) <= spare:
            self._make_room(branch := Prefix(self._new_state(), snapshots=list(best.snapshots)), best.state.room, best)
            branch.state, branch.tokens = best.state.copy(), list(best.tokens)
            return branch, shared
        if shared < lost and self._budget.cost(room_for(len(tokens), 0, self._context)) <= spare:
            return self._add(len(tokens)), 0
        self._keep_on_disk(best)
        return best, shared

    def _add(self, tokens: int) -> Prefix:
        self._make_room(prefix := Prefix(self._new_state()), tokens)
        return prefix

    def _make_room(self, prefix: Prefix, tokens: int, spared: Prefix | None = None) -> None:
        """Put `prefix` in use, with room for `tokens`. Short and stale conversations give way first."""
        budget, room = self._budget, self._room(prefix.state, tokens)
        self.kept = [*(each for each in self.kept if each is not prefix and each.tokens), prefix]

        def spare() -> int:
            return budget.total - budget.cost(room) - sum(map(self._bytes, self.kept[:-1]))

        while (others := [each for each in self.kept[:-1] if each is not spared]) and (
            len(self.kept) > MOST_PREFIXES or spare() < 0
        ):
            self._drop(min(others, key=lambda each: each.state.length / (1 + self._prompts - each.last_used)))
        more = min(max(spare(), 0) // max(budget.snapshot, 1), MOST_SNAPSHOTS - 1, len(prefix.snapshots) + 1)
        prefix.most_snapshots = 1 + more
        prefix.trim(prefix.most_snapshots)
        budget.lend(room, sum(map(self._bytes, self.kept[:-1])) + more * budget.snapshot)

    def _room(self, state: Any, tokens: int) -> int:
        """The larger of what it has and what it needs, since a state shrinks only as it runs."""
        return max(room_for(tokens, state.room, self._context), state.room)

    def _bytes(self, prefix: Prefix) -> int:
        return self._budget.cost(prefix.state.room) + max(len(prefix.snapshots) - 1, 0) * self._budget.snapshot

    def _drop(self, prefix: Prefix) -> None:
        self._keep_on_disk(prefix)
        self.kept.remove(prefix)

    def _keep_on_disk(self, prefix: Prefix) -> None:
        if self.saved and prefix.saved_length < prefix.state.length >= 256 and prefix.tokens:
            prefix.rewind(prefix.state.length)  # it may have been interrupted
            self._write(prefix)

    def _write(self, prefix: Prefix) -> None:
        """The file before is kept too: the last answer may come back spelled otherwise."""
        assert self.saved
        prefix.saved_length = length = prefix.state.length
        if length and (path := self.saved.write(prefix.tokens[:length], prefix.state, prefix.files[:-1])):
            prefix.files = [*prefix.files[-1:], path]
