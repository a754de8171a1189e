"""Which experts are in the cache: every decision, and no I/O. Nothing here depends on when a read finishes."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import LagunaError
from .policies import NewPolicy
from .policy import Key, Request
from .prefetch import Lookahead

EMA_RATE = 0.05  # per token

NewPredictor = Callable[[np.ndarray], Lookahead]


class Decision(NamedTuple):
    present: list[Key]  # cached already, or guessed
    missing: list[Key]  # in file order. Those that were not admitted only pass through
    dropped: list[Key]  # evicted, or guessed wrongly


@dataclass
class Counts:
    hits: int = 0
    misses: int = 0
    prefetch_hits: int = 0  # misses that a guess had foreseen
    wasted_guesses: int = 0


def follow_routing(ema: np.ndarray, chosen: np.ndarray, rate: float) -> None:
    """Move one layer's average [E] on by the tokens of chosen [T, K]: ema = (1 - rate) * ema + rate * used."""
    tokens, top_k = chosen.shape
    ema *= (1 - rate) ** tokens
    if tokens == 1:
        ema[chosen[0]] += rate
    else:
        weights = rate * (1 - rate) ** np.arange(tokens)[::-1]
        ema += np.bincount(chosen.ravel(), weights.repeat(top_k), len(ema))


class Ledger:
    def __init__(
        self,
        sizes: Mapping[int, int],
        capacity: int,
        routing_ema: np.ndarray,
        new_policy: NewPolicy,
        new_predictor: NewPredictor | None = None,
        pinned: Iterable[Key] = (),
    ) -> None:
        """`capacity` is in bytes, as are `sizes`: an expert's size may differ from layer to layer."""
        self.sizes, self.capacity, self.used = sizes, capacity, 0
        self.counts = Counts()
        self.routing_ema = routing_ema.astype(np.float64)  # [layers, E]
        view = self.routing_ema.view()
        view.flags.writeable = False
        self.policy = new_policy(view)
        self.predictor = new_predictor(view) if new_predictor else None
        self.pinned = set(pinned)  # these stay, once they are in
        self.cached: set[Key] = set()
        self._evictable: set[Key] = set()  # cached and not pinned: all that the policy knows of
        self._in_use: set[Key] = set()  # the evictable experts of the request at hand
        self._guessed: set[Key] = set()  # these hold room, but are cached only once they are asked for

    def preload(self, hottest_first: Iterable[Key]) -> list[Key]:
        """Admit to a new ledger as many as fit."""
        keys = []
        for key in hottest_first:
            if self.used + self.sizes[key[0]] <= self.capacity:
                self.used += self.sizes[key[0]]
                keys.append(key)
        for key in reversed(keys):
            self._admit(key)
        return keys

    def request(self, request: Request) -> Decision:
        """All of the request's experts are looked up before any is admitted."""
        layer, counts = request.layer, self.counts
        follow_routing(self.routing_ema[layer], request.chosen, EMA_RATE)
        self.policy.requested(request)
        if self.predictor:
            self.predictor.requested(request)

        keys = [(layer, expert) for expert in request.experts]
        present = [key for key in keys if key in self.cached]
        counts.hits += len(present)
        counts.misses += len(keys) - len(present)
        self._in_use = self._evictable.intersection(present)
        if len(present) == len(keys) and not self._guessed:
            return Decision(present, [], [])

        dropped = sorted(self._guessed.difference(keys))
        self.used -= sum(self.sizes[key[0]] for key in dropped)
        foreseen, self._guessed = self._guessed.intersection(keys), set()
        counts.wasted_guesses += len(dropped)
        counts.prefetch_hits += len(foreseen)
        missing = [key for key in keys if key not in self.cached and key not in foreseen]
        for key in sorted(foreseen):
            self._admit(key)
            present.append(key)

        # A prompt touches most experts once. So that it cannot flush the cache, they displace only colder ones.
        for key in sorted(missing, key=self.routing_ema.__getitem__, reverse=True) if request.prefill else missing:
            if not self._take_room(key, dropped, self.routing_ema[key] if request.prefill else np.inf):
                break
            self._admit(key)
        return Decision(present, missing, dropped)

    def guess(self, layer: int, candidates: list[int]) -> tuple[list[Key], list[Key]]:
        """Hold room for the likely ones among a layer's candidates. Returns them, and what was evicted."""
        guesses: list[Key] = []
        evicted: list[Key] = []
        if self.predictor:
            self._in_use |= self._evictable.intersection((layer, expert) for expert in candidates)
            for key, chance in self.predictor.guess(layer, candidates, self.cached):
                # The eviction guard: a guess never displaces an expert that is likelier to be used than itself.
                if key not in self._guessed and self._take_room(key, evicted, chance):
                    self._guessed.add(key)
                    guesses.append(key)
        return guesses, evicted

    def resize(self, capacity: int) -> list[Key]:
        """Between requests. Returns what was dropped: guesses first, and pinned experts only as a last resort."""
        dropped, self._guessed, self._in_use = sorted(self._guessed), set(), set()
        self.used -= sum(self.sizes[key[0]] for key in dropped)
        self.capacity = capacity
        while self.used > capacity:
            key = self._victim() if self._evictable else min(sorted(self.cached), key=self.routing_ema.__getitem__)
            self._evict(key)
            dropped.append(key)
        return dropped

    def _take_room(self, key: Key, evicted: list[Key], worth: float) -> bool:
        """Take room for `key`, from experts that are not in use and whose routing EMA is below `worth`."""
        size = self.sizes[key[0]]
        if size > self.capacity:
            return False
        while self.used + size > self.capacity:
            if len(self._evictable) == len(self._in_use) or self.routing_ema[victim := self._victim()] >= worth:
                return False
            self._evict(victim)
            evicted.append(victim)
        self.used += size
        return True

    def _victim(self) -> Key:
        key = self.policy.victim(self._in_use)
        with suppress(TypeError):  # not even a key
            if key in self._evictable and key not in self._in_use:
                return int(key[0]), int(key[1])
        name, why = type(self.policy).__name__, "is in use or not in the cache"
        raise LagunaError(f"The cache policy {name} chose to evict {reprlib.repr(key)}, which {why}.")

    def _admit(self, key: Key) -> None:
        self.cached.add(key)
        if key not in self.pinned:
            self._evictable.add(key)
            self._in_use.add(key)
            self.policy.admitted(key)

    def _evict(self, key: Key) -> None:
        self.cached.remove(key)
        self.used -= self.sizes[key[0]]
        if key in self._evictable:
            self._evictable.remove(key)
            self.policy.evicted(key)
