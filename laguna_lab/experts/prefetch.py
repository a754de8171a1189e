"""Which experts to read before they are asked for. Like a policy, a predictor does no I/O."""

from collections.abc import Callable, Container

import numpy as np

from .policy import Key, Request


class Lookahead:
    """Picks what to prefetch from the lookahead's candidates: the next layer's router, run on this layer's state.

    A wrong guess wastes the disk's time, so a candidate is read only if its chance reaches `confidence`. That chance
    is the recent accuracy of uncached candidates with the same layer and rank, blended with the expert's routing EMA.
    """

    RATE = 0.03  # of the moving average of accuracy

    def __init__(self, routing_ema: np.ndarray, confidence: float = 0.5, smoothing: float = 0.1) -> None:
        self.routing_ema, self.confidence, self.smoothing = routing_ema, confidence, smoothing
        self.right: dict[tuple[int, int], float] = {}  # accuracy, by layer and rank
        self._judged: list[tuple[Key, int]] = []  # uncached candidates and their ranks, until the next request

    def guess(self, layer: int, candidates: list[int], cached: Container[Key]) -> list[tuple[Key, float]]:
        """The uncached `candidates` (one token's, best first) that are worth reading, each with its chance."""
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
    """Decides whether prefetch is worth its cost. It uses counts and no clock, so a simulation pauses identically.

    A right guess gains a read that starts early, and a wrong guess costs an extra read. If the net gain over a trial
    is less than the cost of looking ahead, prefetch pauses, and is tried again after the pause.
    """

    TRIAL, PAUSE = 32, 224  # tokens
    COST = 200_000  # bytes that a disk reads in the time of one layer's lookahead. docs/policies.md has the measurement

    def __init__(self, layers: int) -> None:
        self.paused, self._layers = False, layers
        self._left, self._gain = self.TRIAL * layers, 0  # requests left in this trial or pause; net bytes

    @property
    def stays_paused(self) -> bool:
        """Will the pause last for all of the next token?"""
        return self.paused and self._left > self._layers

    def count(self, right: int, wrong: int, size: int) -> None:
        """Count one layer's request in decode: its right and wrong guesses, of `size` bytes each."""
        self._gain += (right - wrong) * size - self.COST
        self._left -= 1
        if not self._left:
            self.paused = not self.paused and self._gain < 0
            self._left, self._gain = (self.PAUSE if self.paused else self.TRIAL) * self._layers, 0


NewPredictor = Callable[[np.ndarray], Lookahead]
