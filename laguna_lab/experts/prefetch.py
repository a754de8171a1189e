"""Which experts to read before they are asked for. Like a policy, a predictor does no I/O."""

from collections.abc import Callable, Container

import numpy as np

from .policy import Key, Request


class Lookahead:
    """Judges the candidates of router lookahead: the next layer's router, applied to this layer's state.

    A wrong guess wastes the disk's time, so a candidate is read only if its chance reaches `confidence`. That chance
    is how often missing candidates of its rank have lately been right in its layer, smoothed with its routing EMA.
    """

    RATE = 0.03  # of the moving average of being right

    def __init__(self, routing_ema: np.ndarray, confidence: float = 0.5, smoothing: float = 0.1) -> None:
        self.routing_ema, self.confidence, self.smoothing = routing_ema, confidence, smoothing
        self.right: dict[tuple[int, int], float] = {}  # by layer and rank
        self._judged: list[tuple[Key, int]] = []  # the missing candidates since the last request, and their ranks

    def guess(self, layer: int, candidates: list[int], cached: Container[Key]) -> list[tuple[Key, float]]:
        """Of one token's `candidates`, best first, the missing ones that are worth reading, each with its chance."""
        missing = [((layer, e), rank) for rank, e in enumerate(candidates) if (layer, e) not in cached]
        self._judged += missing
        guesses = []
        for key, rank in missing:
            right = self.right.setdefault((layer, rank), 0.9 - 0.5 * rank / len(candidates))
            chance = (1 - self.smoothing) * right + self.smoothing * float(self.routing_ema[key])
            if chance >= self.confidence:
                guesses.append((key, chance))
        return guesses

    def requested(self, request: Request) -> None:
        """Learn from every candidate, read or not, so that a rank that fell below the limit can rise again."""
        for (layer, expert), rank in self._judged:
            if layer == request.layer:
                self.right[layer, rank] += self.RATE * ((expert in request.experts) - self.right[layer, rank])
        self._judged = []

    def _listens(self) -> bool:
        """Would `requested` do anything now?"""
        return bool(self._judged) or type(self).requested is not Lookahead.requested


class PausingLookahead(Lookahead):
    """Lookahead that the cache pauses while its `Payoff` is poor. This is `prefetch=True`."""


class Payoff:
    """Whether prefetch is worth its cost. It goes by counts and no clock, so a replay pauses at the same events.

    A right guess is a read that starts early, and a wrong one a read too many. If a trial leaves less than the cost of
    looking ahead, prefetch pauses, and is then tried again.
    """

    TRIAL, PAUSE = 32, 224  # tokens
    COST = 200_000  # bytes that a disk reads in the time of one layer's lookahead. docs/policies.md has the measurement

    def __init__(self, layers: int) -> None:
        self.paused, self._layers = False, layers
        self._left, self._gain = self.TRIAL * layers, 0  # events of this trial or pause; bytes

    @property
    def stays_paused(self) -> bool:
        """For all of the next token."""
        return self.paused and self._left > self._layers

    def count(self, right: int, wrong: int, size: int) -> None:
        """One event of decode: its guesses, and the bytes of each."""
        self._gain += (right - wrong) * size - self.COST
        self._left -= 1
        if not self._left:
            self.paused = not self.paused and self._gain < 0
            self._left, self._gain = (self.PAUSE if self.paused else self.TRIAL) * self._layers, 0


NewPredictor = Callable[[np.ndarray], Lookahead]
