"""Drafts by the model's own MTP layer, as many tokens at a time as are measured to pay."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from laguna_lab.errors import LagunaError

log = logging.getLogger(__name__)

LONGEST = 7  # with the token before it, two of the kernels' groups of four
LEAST_GAP, MOST_GAP = 4, 48  # passes from one trial of another length to the next
GUESS = 0.3  # a guessed cost is worth so many measured ones
MOST_WASTE = 12  # a trial that is expected to waste several tokens' time stretches the gap as many times, up to this


@dataclass
class Mean:
    """A running mean that begins at a guess, and follows about the last `memory` values."""

    value: float
    memory: int
    count: float = 1  # at first, how many values the guess is worth

    def add(self, value: float) -> None:
        self.count = min(self.count + 1, self.memory)
        self.value += (value - self.value) / self.count


@dataclass
class Trials:
    """The timetable of one kind of trial. They grow rarer for as long as they change nothing."""

    wait: int = LEAST_GAP  # passes
    done: int = 0

    def is_due(self) -> bool:
        self.wait -= 1
        return self.wait <= 0

    def put_off(self, stretch: float = 1) -> None:
        self.wait, self.done = round(stretch * min(LEAST_GAP + 2 * self.done, MOST_GAP)), self.done + 1

    def next_of(self, lengths: Sequence[int]) -> int:
        return lengths[self.done % len(lengths)]


class DraftLength:
    """Chooses the length that gives the most tokens a second, which may be 0. All of a model's sequences share it.

    A longer pass needs more experts, so its cost depends on the cache and the disk, and only the clock can tell it. Now
    and then another length is tried. Costs are kept as ratios, which hold while the cache warms or the context grows.

    0 is no mere neighbour of 1: only a pass without a draft is replayed as a graph, so it can beat every length while 3
    beats 2. It is therefore always a candidate.
    """

    def __init__(self) -> None:
        self.best = self._best_draft = 1  # of all lengths, and of those above 0
        self._right = [Mean(0.5, 32) for _ in range(LONGEST)]  # how often a token is, if all before it were
        self._costs = [Mean(1 + 0.4 * length, 8, GUESS) for length in range(LONGEST + 1)]  # of drafting and the pass
        self._unit = Mean(0.0, 6, count=0)  # the seconds that a cost of 1 stands for
        self._neighbours = Trials()  # of the lengths beside the best
        self._switches = Trials()  # of none while it drafts, and of drafts while it does not
        self._planned: list[int] = []  # the lengths of a trial's passes that are still to come
        self._was_drafting = False

    def choose(self) -> int:
        if self._planned:
            return self._planned.pop()
        if self._switches.is_due():
            length = 0 if self.best else self._switches.next_of(self._near())
            waste = 2 * (self._costs[length].value * self._rate(self.best) - self._tokens(length))  # in tokens
            self._switches.put_off(min(max(waste, 1), MOST_WASTE))
            self._planned = [self.best, length]  # the first pass after each switch does not count
            return length
        if self.best and self._neighbours.is_due():
            self._neighbours.put_off()
            return self._neighbours.next_of([length for length in self._near() if length != self.best])
        return self.best

    def learn(self, drafted: int, accepted: int, seconds: float) -> None:
        for depth in range(min(accepted + 1, drafted)):
            self._right[depth].add(depth < accepted)
        switched, self._was_drafting = self._was_drafting != (drafted > 0), drafted > 0
        if switched:  # this pass also recorded a graph, or let the MTP layer catch up
            return
        cost = self._costs[drafted]
        if drafted == self.best:  # one long pause proves little
            self._unit.add(min(seconds / cost.value, 2 * self._unit.value or math.inf))
        elif self._unit.value:
            cost.add(min(seconds / self._unit.value, 4 * cost.value))
        if drafted or self.best:  # or else nothing that the choice rests on has changed
            self._rethink()

    def _rethink(self) -> None:
        self._best_draft = max(self._near(), key=self._rate)
        best = max(0, self._best_draft, key=self._rate)
        for length, cost in enumerate(self._costs[1:], 1):
            if not best or length not in self._near():  # it will be stale by its next trial
                cost.count = GUESS
        if best != self.best:
            self._switches = self._switches if best and self.best else Trials()
            self.best, self._neighbours, self._planned = best, Trials(), []

    def _near(self) -> range:
        return range(max(self._best_draft - 1, 1), min(self._best_draft + 1, LONGEST) + 1)

    def _tokens(self, length: int) -> float:
        """Those that a pass is expected to give."""
        return sum(accumulate((each.value for each in self._right[:length]), mul, initial=1.0))

    def _rate(self, length: int) -> float:
        return self._tokens(length) / self._costs[length].value


class MtpDrafter:
    """A drafter that runs the MTP layer."""

    def __init__(
        self,
        run: Callable[[int], tuple[list[int], float]],
        length: DraftLength | int,
        is_alone: Callable[[], bool],
    ) -> None:
        """`run` gives a draft of a length, and the seconds that it took. A number as `length` is kept, gain or not."""
        self._run, self._length, self._is_alone = run, length, is_alone
        self._seconds: float | None = None  # of drafting, for a pass that `length` is to learn from

    def draft(self, most: int) -> list[int]:
        length, self._seconds = self._length, None
        if not isinstance(length, int) and not self._is_alone():  # a batch already shares the weights' way from memory
            return []
        count = min(most, length if isinstance(length, int) else length.choose())
        try:
            draft, self._seconds = self._run(count) if count > 0 else ([], 0.0)
        except LagunaError as error:
            log.warning("The MTP layer failed, so this answer goes on without it. %s", error)
            draft, self._length = [], 0
        return draft

    def learn(self, drafted: int, accepted: int, seconds: float) -> None:
        if self._seconds is not None and not isinstance(self._length, int):
            self._length.learn(drafted, accepted, seconds + self._seconds)
        self._seconds = None
