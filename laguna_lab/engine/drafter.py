"""The Drafter seam: a cheap guess at the next tokens, which one pass of the model then checks together."""

from typing import Protocol

DRAFTERS = "lookup", "mtp"  # the names that `speculate` takes, in the order in which they are asked


class Drafter(Protocol):
    """Guesses for one sequence. A guess only decides which logits are computed early, so it changes no output."""

    def draft(self, most: int) -> list[int]:
        """Up to so many tokens that may follow the sequence's last; or none, if that would not pay."""

    def learn(self, drafted: int, accepted: int, seconds: float) -> None:
        """What came of the pass after the last call of `draft`."""


class FirstOf:
    """A drafter that asks several in turn, and takes the first draft."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self._drafters = drafters
        self._asked: list[Drafter] = []

    def draft(self, most: int) -> list[int]:
        self._asked = []
        for drafter in self._drafters:
            self._asked.append(drafter)
            if draft := drafter.draft(most):
                return draft
        return []

    def learn(self, drafted: int, accepted: int, seconds: float) -> None:
        """Those that declined learn what a token costs without them."""
        for drafter in self._asked[:-1]:
            drafter.learn(0, 0, seconds / (1 + accepted))
        for drafter in self._asked[-1:]:
            drafter.learn(drafted, accepted, seconds)
        self._asked = []
