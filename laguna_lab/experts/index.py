"""Which experts are in the cache: every decision, and no I/O. Nothing here depends on when a read finishes."""

import functools
import itertools
import reprlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, ParamSpec, TypeVar, cast

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.ops.routing import follow_layers, follow_routing
from .policies import Due
from .policy import Key, NewPolicy, Policy, Request
from .prefetch import Lookahead, NewPredictor, PausingLookahead, Payoff

EMA_RATE = 0.05  # per token


class Decision(NamedTuple):
    """The outcome of one request."""

    hits: list[Key]
    prefetched: list[Key]  # misses whose reads have been started already
    missing: list[Key]  # the other misses, in file order. Any that were not admitted are used once and dropped
    dropped: list[Key]  # evicted, or prefetched and not needed


@dataclass
class Counts:
    """Hits and misses, counted once for each distinct expert of each request."""

    hits: int = 0
    misses: int = 0
    prefetch_hits: int = 0  # misses that had been prefetched
    wasted_guesses: int = 0  # prefetched, and then not asked for
    device_hits: int = 0  # hits that a device served


P = ParamSpec("P")
R = TypeVar("R")


def _blaming_the_policy(method: Callable[P, R]) -> Callable[P, R]:
    """A user's policy or predictor that raises gets a LagunaError that names its line."""

    @functools.wraps(method)
    def guarded(*args: P.args, **options: P.kwargs) -> R:
        try:
            return method(*args, **options)
        except Exception as error:
            for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
                if isinstance(culprit := frame.f_locals.get("self"), Policy | Lookahead):
                    kind = "cache policy" if isinstance(culprit, Policy) else "predictor"
                    where = f"{type(culprit).__name__} failed at {frame.f_code.co_filename}, line {line}"
                    raise LagunaError(f"The {kind} {where}: {type(error).__name__}: {error}") from error
            raise

    return guarded


class CacheIndex:
    """The cache's bookkeeping: which experts it holds, and the bytes that they take. The simulator uses it too."""

    reuses_hits = False  # may a prefill's miss take the slot of one of its hits? Not where reads overlap their use

    @_blaming_the_policy
    def __init__(
        self,
        sizes: Mapping[int, int],
        capacity: int,
        routing_ema: np.ndarray,
        new_policy: NewPolicy,
        new_predictor: NewPredictor | None = None,
        pinned: Iterable[Key] = (),
        on_device: Iterable[Key] = (),
        experts: Mapping[int, int] | None = None,
    ) -> None:
        """`capacity` is in bytes, as are `sizes`: an expert's size may differ from layer to layer.

        Experts `on_device`, in an export's graphs, count as cached for good, and take none of the capacity.
        `experts` is their number by layer, which after pruning may be less than E.
        """
        self.sizes, self.capacity, self.used = sizes, capacity, 0
        self.experts = experts or dict.fromkeys(sizes, int(routing_ema.shape[1]))
        self._total = sum(self.experts[layer] for layer in sizes)
        self.counts = Counts()
        self.routing_ema = routing_ema.astype(np.float64)  # [layers, E]
        self.cached_mask = np.zeros(routing_ema.shape, bool)  # `cached`, as [layers, E]
        self._cached_or_prefetched = self.cached_mask.copy()  # and `_prefetched`
        self.policy = new_policy(_read_only(self.routing_ema))
        self.policy._cached_mask = _read_only(self.cached_mask)
        self.predictor = new_predictor(_read_only(self.routing_ema)) if new_predictor else None
        self._payoff = Payoff(len(sizes)) if isinstance(self.predictor, PausingLookahead) else None
        self.pinned = set(pinned)  # never evicted, once admitted
        self.cached: set[Key] = set()
        self._evictable: set[Key] = set()  # cached and not pinned: all that the policy knows of
        self._in_use: set[Key] = set()  # the evictable experts of the current request
        self._prefetched: set[Key] = set()  # these hold room until their layer runs, and are cached if it asks for them
        self.on_device = frozenset(on_device)
        for key in self.on_device:
            self.cached.add(key)
            self.cached_mask[key] = self._cached_or_prefetched[key] = True

    @property
    def prefetches(self) -> bool:
        return self.predictor is not None and not (self._payoff and self._payoff.paused)

    @property
    def holds_all(self) -> bool:
        return len(self.cached) == self._total

    @property
    def may_prefetch_soon(self) -> bool:
        """Could the next token start a prefetch, or meet one that was started?"""
        paused = self.predictor is None or (self._payoff is not None and self._payoff.stays_paused)
        return bool(self._prefetched) or not (paused or self.holds_all)

    def cached_or_prefetched(self, layer: int) -> np.ndarray:
        """Which of a layer's experts [E] need no further read: the cached and the prefetched. It stays current."""
        return self._cached_or_prefetched[layer]

    @_blaming_the_policy
    def preload(self, hottest_first: Iterable[Key]) -> list[Key]:
        """Admit to a new index as many as fit."""
        keys = []
        for key in hottest_first:
            if key not in self.on_device and self.used + self.sizes[key[0]] <= self.capacity:
                self.used += self.sizes[key[0]]
                keys.append(key)
        for key in reversed(keys):
            self._admit(key)
        return keys

    @_blaming_the_policy
    def request(self, request: Request) -> Decision:
        """All of the request's experts are looked up before any is admitted."""
        layer, counts = request.layer, self.counts
        follow_routing(self.routing_ema[layer], request.chosen, EMA_RATE)
        self.policy.requested(request)
        if self.predictor:
            self.predictor.requested(request)

        keys = list(zip(itertools.repeat(layer), request.experts))
        hits = list(filter(self.cached.__contains__, keys))
        counts.hits += len(hits)
        counts.misses += len(keys) - len(hits)
        counts.device_hits += len(self.on_device.intersection(hits)) if self.on_device else 0
        self._in_use = set() if request.prefill and self.reuses_hits else self._evictable.intersection(hits)
        prefetched, dropped = self._settle_guesses(layer, keys) if self._prefetched else ([], [])
        if self._payoff and not request.prefill:
            self._payoff.count(len(prefetched), len(dropped), self.sizes[layer])
        if len(hits) == len(keys):
            return Decision(hits, [], [], dropped)

        missing = [key for key in keys if key not in self.cached and key not in prefetched]
        for key in prefetched:
            self._admit(key)

        # A prompt touches most experts once. So that it cannot flush the cache, they displace only colder ones.
        worth = self.policy.worth if request.prefill else None
        for key in sorted(missing, key=worth, reverse=True) if worth else missing:
            if not self._take_room(key, dropped, worth, worth(key) if worth else 0):
                break
            self._admit(key)
        return Decision(hits, prefetched, sorted(missing), dropped)

    @_blaming_the_policy
    def count_hits(self, layers: np.ndarray, chosen: np.ndarray) -> int:
        """The requests of several layers, all of them hits: chosen [len(layers), T, K]. Returns their bytes.

        Counts and policy state end up as after each `request`. The default policy takes all the layers in one call.
        The bytes are an estimate only if T is above 1 and the layers' experts differ in size.
        """
        numbers, counted = layers.tolist(), self.counts.hits
        if type(self.policy).requested is Due.requested and not (self.predictor and self.predictor._listens()):
            self.counts.hits += follow_layers(self.routing_ema, layers, chosen, EMA_RATE)
            cast(Due, self.policy)._all_requested(layers, chosen)
            for _ in numbers if self._payoff else ():
                cast(Payoff, self._payoff).count(0, 0, 0)
        else:
            for layer, rows in zip(numbers, chosen, strict=True):
                self.request(Request.of(layer, rows)._replace(prefill=False))
        return sum(map(self.sizes.__getitem__, numbers)) * (self.counts.hits - counted) // len(numbers)

    @_blaming_the_policy
    def prefetch(self, layer: int, candidates: list[int]) -> tuple[list[Key], list[Key]]:
        """Hold room for the predictor's guesses, given a layer's candidates. Returns them, and what was evicted."""
        guesses: list[Key] = []
        evicted: list[Key] = []
        if self.predictor and self.prefetches:
            self._in_use |= self._evictable.intersection((layer, expert) for expert in candidates)
            for key, chance in self._checked(self.predictor.guess(layer, candidates, self.cached)):
                if key in self.cached or key in self._prefetched or key in evicted:
                    continue
                # The eviction guard: a guess never displaces an expert that is likelier to be used than itself.
                if self._take_room(key, evicted, self.routing_ema.item, chance):
                    self._prefetched.add(key)
                    self._cached_or_prefetched[key] = True
                    guesses.append(key)
        return guesses, evicted

    @_blaming_the_policy
    def resize(self, capacity: int) -> list[Key]:
        """Between requests. Returns what was dropped: prefetched experts first, and pinned ones last."""
        dropped, self._prefetched, self._in_use = sorted(self._prefetched), set(), set()
        self.used -= sum(self.sizes[key[0]] for key in dropped)
        self.capacity, self._cached_or_prefetched[:] = capacity, self.cached_mask
        while self.used > capacity:
            if self._evictable:
                key = self._victim()
            else:
                key = min(sorted(self.cached - self.on_device), key=self.routing_ema.__getitem__)
            self._evict(key)
            dropped.append(key)
        return dropped

    def _settle_guesses(self, layer: int, keys: list[Key]) -> tuple[list[Key], list[Key]]:
        """The right and the wrong ones of a layer's prefetched experts, now that it asks for `keys`."""
        due = {key for key in self._prefetched if key[0] == layer}
        right, wrong = sorted(due.intersection(keys)), sorted(due.difference(keys))
        self._prefetched -= due
        self._cached_or_prefetched[layer] = self.cached_mask[layer]  # the right ones are admitted next
        self.used -= len(wrong) * self.sizes[layer]
        self.counts.prefetch_hits += len(right)
        self.counts.wasted_guesses += len(wrong)
        return right, wrong

    def _checked(self, guesses: Iterable[tuple[Key, float]]) -> list[tuple[Key, float]]:
        guesses = list(guesses) if isinstance(guesses, Iterator) else guesses  # so that its own errors show
        with suppress(TypeError, ValueError):  # not even such pairs
            guesses = [((int(layer), int(expert)), float(chance)) for (layer, expert), chance in guesses]
            if all(layer in self.sizes and 0 <= expert < self.experts[layer] for (layer, expert), _ in guesses):
                return guesses
        raise LagunaError(
            f"The predictor {type(self.predictor).__name__} guessed {reprlib.repr(guesses)}. A guess is "
            "((layer, expert), chance), for an expert that the model has."
        )

    def _take_room(self, key: Key, evicted: list[Key], worth: Callable[[Key], float] | None, limit: float) -> bool:
        """Make room for `key` by evicting idle experts. If `worth` is given, only those worth less than `limit`."""
        size = self.sizes[key[0]]
        if size > self.capacity:
            return False
        while self.used + size > self.capacity:
            if len(self._evictable) == len(self._in_use):
                return False
            victim = self._victim()
            if worth and worth(victim) >= limit:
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
        self.cached_mask[key] = self._cached_or_prefetched[key] = True
        if key not in self.pinned:
            self._evictable.add(key)
            self._in_use.add(key)
            self.policy.admitted(key)

    def _evict(self, key: Key) -> None:
        self.cached.remove(key)
        self.cached_mask[key] = self._cached_or_prefetched[key] = False
        self.used -= self.sizes[key[0]]
        if key in self._evictable:
            self._evictable.remove(key)
            self.policy.evicted(key)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
