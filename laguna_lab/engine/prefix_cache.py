"""The prefix cache: the states (KV caches) of earlier sequences, kept so that no prefix is computed twice."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from laguna_lab.backends.protocol import Backend
from laguna_lab.backends.saved_prefixes import SavedPrefixes, common_length
from laguna_lab.model.state import capacity_for
from laguna_lab.plan.memory_budget import MemoryBudget

MAX_PREFIXES = 8  # unless more sequences are running
MAX_SNAPSHOTS = 4  # of one prefix: the first, which often ends a system prompt, and the latest ones
FEW_TOKENS = 32  # recomputing this many is cheaper than keeping or copying a state for them
MIN_SAVED_TOKENS = 256  # the fewest new tokens that are worth a file


@dataclass(eq=False)
class Prefix:
    """A backend's state and its tokens. Snapshots let a sliding window or a delta net rewind to earlier lengths."""

    state: Any
    tokens: list[int] = field(default_factory=list)  # the state holds the first `state.length` of these
    lent: bool = False  # to a running sequence. `tokens` is then that sequence's own list
    snapshots: list[tuple[int, Any]] = field(default_factory=list)  # (length, snapshot), shortest first
    max_snapshots: int = 1
    last_snapshot_is_temporary: bool = False  # it only marks a prefill's progress, and the next one replaces it
    prompt_length: int = 0
    last_used: int = 0
    saved_length: int = 0  # tokens that are also in a file
    files: list[Path] = field(default_factory=list)

    def shared_with(self, tokens: list[int]) -> int:
        return min(common_length(self.tokens, tokens), self.state.length)

    def snapshot(self, temporary: bool) -> None:
        if self.last_snapshot_is_temporary:
            del self.snapshots[-1:]
        self.trim(self.max_snapshots - 1)
        self.last_snapshot_is_temporary = temporary
        self.snapshots.append((self.state.length, self.state.save()))

    def trim(self, count: int) -> None:
        """Keep at most `count` snapshots: the first, and the latest ones."""
        while len(self.snapshots) > count:
            del self.snapshots[min(1, count)]

    def rewind(self, length: int) -> None:
        """Bring the state back to `length` tokens, or as close below that as it can go."""
        snapshots = self.snapshots
        self.snapshots = [each for each in snapshots if each[0] <= length]  # later ones become invalid
        self.last_snapshot_is_temporary &= len(self.snapshots) == len(snapshots)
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


class PrefixCache:
    """Lends each sequence the state that holds most of its tokens. Idle states are evicted when memory is short."""

    def __init__(self, backend: Backend, memory: MemoryBudget, saved: SavedPrefixes | None) -> None:
        self._new_state, self._context, self._memory, self.saved = backend.new_state, backend.context, memory, saved
        self.kept: list[Prefix] = []  # the most recently lent comes last
        self._prompts = 0  # counts new prompts, as the clock of `last_used`

    def fits(self, tokens: int, prefix: Prefix | None = None) -> bool:
        """Is there memory for a new state of `tokens`, or for `prefix` to grow to that, beside the lent states?"""
        others = self._lent_capacities(but=prefix)
        return not others or self._memory.spare_kv_bytes([*others, capacity_for(tokens, 0, self._context)]) >= 0

    def lend(self, tokens: list[int], reusable: int, new_prompt: bool) -> tuple[Prefix, int]:
        """A state that holds at most the first `reusable` of `tokens`, and the length of the match. Ask `fits` first.

        The state is shorter than the match if a sliding window or a delta net could not be rewound to exactly there.
        """
        self._prompts += new_prompt
        prefix, shared = self._find(tokens, reusable, new_prompt)
        prefix.rewind(shared)
        prefix.tokens, prefix.lent, prefix.last_used = tokens, True, self._prompts
        if new_prompt:
            prefix.prompt_length = len(tokens)
        self.grow(prefix, len(tokens))
        return prefix, shared

    def grow(self, prefix: Prefix, tokens: int) -> None:
        """Give a state the capacity for `tokens`. Ask `fits` first."""
        state = prefix.state
        capacity = capacity_for(tokens, state.kv_capacity, self._context)
        if not self.fits(capacity, prefix):  # an earlier sequence left it larger than this one needs
            capacity = capacity_for(tokens, 0, self._context)
        if capacity < state.kv_capacity:
            state.resize(capacity)
        self._make_room(prefix, capacity)
        if capacity > state.kv_capacity:
            state.resize(capacity)

    def take_back(self, prefix: Prefix) -> None:
        prefix.tokens, prefix.lent = prefix.tokens[: prefix.state.length], False

    def save(self, prefix: Prefix, prompt_is_done: bool) -> None:
        """Write a prefix to disk if enough is new. A file holds a whole state, so a long one is written less often."""
        length = prefix.state.length
        if self.saved and length - prefix.saved_length >= max(MIN_SAVED_TOKENS, length // (8 if prompt_is_done else 2)):
            self._write(prefix)

    def forget(self) -> None:
        """Drop every prefix in memory, without saving it. No prefix may be lent at the time."""
        for prefix in self.kept:
            prefix.tokens = []
        del self.kept[:-1]  # one empty state stays, so that the next sequence need not allocate

    def close(self) -> None:
        for prefix in list(self.kept):
            self._evict(prefix)
        self._new_state = self.saved = None  # type: ignore[assignment]

    def _find(self, tokens: list[int], reusable: int, new_prompt: bool, from_disk: bool = True) -> tuple[Prefix, int]:
        """The state to continue (from disk, kept, copied or new), and how many of `tokens` it matches."""
        known = [(min(each.shared_with(tokens), reusable), each) for each in reversed(self.kept)]
        shared, best = max(known, key=lambda pair: (pair[0], not pair[1].lent), default=(0, None))
        if from_disk and (prefix := self._read(tokens[:reusable], shared + FEW_TOKENS)):
            return prefix, min(prefix.shared_with(tokens), reusable)
        if best and best not in self.kept:  # it was evicted for a file that then could not be read
            return self._find(tokens, reusable, new_prompt, from_disk=False)
        if best and best.lent and not (shared > FEW_TOKENS and self._can_branch(best, len(tokens))):
            idle = [pair for pair in known if not pair[1].lent]
            shared, best = max(idle, key=lambda pair: pair[0], default=(0, None))
        if best is None:
            return self._add(Prefix(self._new_state()), 0), 0

        # Reuse it in place if that overwrites little, or if this prompt is the next turn of its conversation.
        lost = min(best.state.length, len(best.tokens)) - shared
        next_turn = new_prompt and shared > max(best.prompt_length - FEW_TOKENS // 2, best.prompt_length // 2)
        if not best.lent and (lost <= FEW_TOKENS or next_turn):
            return best, shared
        # Another conversation, or a branch of this one. Keep both states if they fit.
        if shared > FEW_TOKENS and self._can_branch(best, len(tokens)):
            branch = self._add(Prefix(self._new_state(), snapshots=list(best.snapshots)), best.state.kv_capacity, best)
            branch.state, branch.tokens = best.state.copy(), list(best.tokens)
            return branch, shared
        if shared < lost and self._spare(capacity_for(len(tokens), 0, self._context)) >= self._bytes(best):
            return self._add(Prefix(self._new_state()), 0), 0
        self._save_if_unsaved(best)
        return best, shared

    def _read(self, tokens: list[int], beyond: int) -> Prefix | None:
        """Load the file that matches most of `tokens`, if it matches more than `beyond`."""
        found = self.saved.find(tokens, beyond) if self.saved and len(tokens) > beyond else None
        if not self.saved or not found or not self.fits(found.kv_capacity):
            return None
        with self.saved.sparing(found.path):  # the states that are evicted for it are saved, and could evict its file
            prefix = self._add(Prefix(self._new_state()), found.kv_capacity)
        if not self.saved.read(found, prefix.state):
            self.kept.remove(prefix)
            return None
        prefix.tokens, prefix.files, prefix.saved_length = found.tokens.tolist(), [found.path], found.length
        prefix.snapshot(temporary=False)
        return prefix

    def _can_branch(self, prefix: Prefix, tokens: int) -> bool:
        """Would a copy with room for `tokens` fit? Copying an idle prefix must leave memory for a third state."""
        capacity = max(capacity_for(tokens, prefix.state.kv_capacity, self._context), prefix.state.kv_capacity)
        return self._spare(capacity) >= (0 if prefix.lent else 2 * self._bytes(prefix))

    def _add(self, prefix: Prefix, kv_capacity: int, spared: Prefix | None = None) -> Prefix:
        self._make_room(prefix, kv_capacity, spared)
        return prefix

    def _make_room(self, prefix: Prefix, kv_capacity: int, spared: Prefix | None = None) -> None:
        """Make `prefix` the most recent, and free memory for its capacity. Short and old prefixes are evicted first."""
        self.kept = [*(each for each in self.kept if each is not prefix and (each.tokens or each.lent)), prefix]
        others = self.kept[:-1]
        running = [*self._lent_capacities(but=prefix), kv_capacity]

        def idle_kv_bytes() -> int:
            return sum(self._bytes(each) - each.lent * self._state_bytes(each) for each in others)

        def spare() -> int:
            return self._memory.spare_kv_bytes(running) - idle_kv_bytes()

        while (idle := [each for each in others if not each.lent and each is not spared]) and (
            len(self.kept) > MAX_PREFIXES or spare() < 0
        ):
            victim = min(idle, key=lambda each: each.state.length / (1 + self._prompts - each.last_used))
            self._evict(victim)
            others.remove(victim)
        for each in others:  # if that was not enough, running sequences lose their extra snapshots
            if each.lent and spare() < 0:
                each.max_snapshots = 1
                each.trim(1)
        snapshot = self._memory.snapshot_bytes
        extra_snapshots = min(max(spare(), 0) // max(snapshot, 1), MAX_SNAPSHOTS - 1, len(prefix.snapshots) + 1)
        prefix.max_snapshots = 1 + extra_snapshots
        prefix.trim(prefix.max_snapshots)
        self._memory.hold_states(running, idle_kv_bytes() + extra_snapshots * snapshot)

    def _lent_capacities(self, but: Prefix | None = None) -> list[int]:
        return [each.state.kv_capacity for each in self.kept if each.lent and each is not but]

    def _spare(self, kv_capacity: int) -> int:
        """The bytes that would be left for idle states, if one more state of this capacity were lent."""
        return self._memory.spare_kv_bytes([*self._lent_capacities(), kv_capacity])

    def _state_bytes(self, prefix: Prefix) -> int:
        """The size of its state, with one snapshot."""
        return self._memory.state_bytes(prefix.state.kv_capacity)

    def _bytes(self, prefix: Prefix) -> int:
        """The size of its state, with all the snapshots that it has or, while it is lent, may take."""
        snapshots = prefix.max_snapshots if prefix.lent else len(prefix.snapshots)
        return self._state_bytes(prefix) + max(snapshots - 1, 0) * self._memory.snapshot_bytes

    def _evict(self, prefix: Prefix) -> None:
        self._save_if_unsaved(prefix)
        self.kept.remove(prefix)

    def _save_if_unsaved(self, prefix: Prefix) -> None:
        if self.saved and prefix.saved_length < prefix.state.length and len(prefix.tokens) >= MIN_SAVED_TOKENS:
            prefix.rewind(min(prefix.state.length, len(prefix.tokens)))  # its last pass may have been dropped
            self._write(prefix)

    def _write(self, prefix: Prefix) -> None:
        """Save this prefix to disk, and keep its previous file too.

        A client may send our last answer back tokenized differently, and then only the shorter prefix matches.
        """
        assert self.saved
        prefix.saved_length = length = prefix.state.length
        if length and (path := self.saved.write(prefix.tokens[:length], prefix.state, prefix.files[:-1])):
            prefix.files = [*prefix.files[-1:], path]
