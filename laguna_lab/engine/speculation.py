"""Speculative decoding: a drafter guesses the next tokens cheaply, and one forward pass verifies them all.

A draft only decides which logits are computed early, so it never changes the output.
"""

import logging
import time
from collections.abc import Callable
from typing import Protocol

from laguna_lab.errors import LagunaError

log = logging.getLogger(__name__)

DRAFTERS = "lookup", "mtp"  # the names that `speculate` takes, in the order in which they are asked
# With the token before them, the longer drafts fill whole groups of four rows, which is how the kernels take rows.
# The longest is well inside the margin by which a sliding window can be cut back.
LENGTHS = 0, 1, 2, 3, 7, 15, 31
MAX_MTP_TOKENS = 7
MIN_TRIAL_GAP, MAX_TRIAL_GAP = 4, 128  # passes from one trial to the next
NGRAM = 3  # prompt lookup searches for this many tokens
MIN_STREAK = 3  # and drafts only after this many right predictions in a row


class DraftLength:
    """Chooses one drafter's draft length: the one with the most tokens a second, which is 0 if drafts do not pay.

    Each drafted token needs its own experts, so its cost depends on the cache and the disk, and has to be measured.
    To keep the measurements current, a trial now and then does the opposite: no draft while drafts pay, and a draft
    of 1 while they do not. Trials get rarer for as long as they change nothing.
    """

    def __init__(self, longest: int, fixed: bool = False) -> None:
        """With `fixed`, it always chooses `longest`, whether that pays or not."""
        self._lengths = [length for length in LENGTHS if length <= longest]
        self._fixed_length = longest if fixed else None
        self.acceptance_rate = 0.7  # the chance that a drafted token is right, if those before it were
        self.token_cost = 0.3  # the time that a drafted token adds to a pass, as a share of `plain_seconds`
        self.plain_seconds = 0.0  # the time of a pass without a draft; 0 until measured
        self.best = 0
        self._verified = 3  # the tokens behind `acceptance_rate`. The first guess counts as three
        self._trial_gap, self._until_trial = MIN_TRIAL_GAP, 0

    def choose(self) -> int:
        if self._fixed_length is not None:
            return self._fixed_length
        if self._until_trial > 0 or not self.plain_seconds:
            return self.best
        return 0 if self.best else 1

    def learn(self, drafted: int, accepted: int, seconds: float | None) -> None:
        """Update the moving averages from one pass. `seconds` includes drafting, and is None if it is not typical."""
        if self._fixed_length is not None:
            return
        for depth in range(min(accepted + 1, drafted)):  # tokens after the first wrong one are never verified
            self._verified = min(self._verified + 1, 32)
            self.acceptance_rate += ((depth < accepted) - self.acceptance_rate) / self._verified
        is_trial = self._until_trial <= 0 and seconds is not None and bool(drafted) != bool(self.best)
        weight = 0.6 if is_trial else 0.1  # trials are rare, so each counts for more
        if seconds and not drafted:  # min() keeps one long pause from counting for much
            old = self.plain_seconds or seconds
            self.plain_seconds = old + weight * (min(seconds, 2 * old) - old)
        elif seconds and self.plain_seconds:
            cost = (seconds / self.plain_seconds - 1) / drafted
            self.token_cost += weight * (min(cost, 2 * abs(self.token_cost) + 1) - self.token_cost)

        was_drafting = bool(self.best)
        if drafted:
            self.best = max(self._lengths, key=self.speedup)
        if bool(self.best) != was_drafting:
            self._until_trial = self._trial_gap = MIN_TRIAL_GAP
        elif is_trial:
            self._until_trial = self._trial_gap = min(2 * self._trial_gap, MAX_TRIAL_GAP)
        else:
            self._until_trial -= 1

    def speedup(self, length: int) -> float:
        """The expected tokens of a pass with a draft of this length, over its expected time in plain passes."""
        rate = min(self.acceptance_rate, 0.999)
        tokens = (1 - rate ** (length + 1)) / (1 - rate)  # 1 + rate + ... + rate ** length
        return tokens / (1 + max(self.token_cost, 0) * length)


class Drafter(Protocol):
    """Guesses one sequence's next tokens."""

    length: DraftLength
    drafts_in_batches: bool  # does it also draft while other sequences are running?

    def draft(self, count: int) -> list[int]:
        """Up to `count` tokens that may follow the sequence's last token; none if it has no good guess."""


class PromptLookup:
    """Drafts by copying: it finds the last few tokens earlier in the text, and takes what followed them there."""

    drafts_in_batches = True

    def __init__(self, tokens: list[int]) -> None:
        self.length = DraftLength(LENGTHS[-1])
        self._tokens = tokens  # the sequence's own list, which grows
        self._follows: dict[tuple[int, ...], int] = {}  # an n-gram -> the position after its last appearance
        self._indexed = 0  # tokens that are in `_follows`
        self._source = 0  # the position that predicts the next token; 0 if there is none
        self._streak = 0  # right predictions in a row

    def draft(self, count: int) -> list[int]:
        tokens, past_prompt = self._tokens, self._indexed > 0
        for at in range(self._indexed, len(tokens)):
            ngram = tuple(tokens[max(at + 1 - NGRAM, 0) : at + 1])
            if past_prompt and self._source and tokens[self._source] == tokens[at]:
                self._source, self._streak = self._source + 1, self._streak + 1
            else:
                self._source, self._streak = self._follows.get(ngram, 0), 0
            self._follows[ngram] = at + 1
        self._indexed = len(tokens)
        if self._streak < MIN_STREAK:
            return []
        trusted = max(length for length in LENGTHS if length <= self._streak)  # a young copy may soon end
        return tokens[self._source : self._source + min(count, trusted)]


class MtpDrafter:
    """Drafts with the model's own multi-token prediction (MTP) layer."""

    def __init__(self, run_layer: Callable[[int], list[int]], length: DraftLength | int) -> None:
        """`run_layer` returns a draft of a given length. A number as `length` fixes it."""
        self._run_layer, self._failed = run_layer, False
        self.length = DraftLength(length, fixed=True) if isinstance(length, int) else length
        self.drafts_in_batches = isinstance(length, int)  # a batch already shares each read of the weights

    def draft(self, count: int) -> list[int]:
        try:
            return [] if self._failed else self._run_layer(count)
        except LagunaError as error:
            log.warning("The MTP layer failed, so this answer goes on without it. %s", error)
            self._failed = True
            return []


class Speculator:
    """One sequence's drafters. It asks them in turn, takes the first draft, and tells them how the pass went."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self._drafters = drafters
        self._asked: list[Drafter] = []  # for the current pass
        self._draft_seconds = 0.0

    def draft(self, limit: int, in_batch: bool) -> list[int]:
        began, draft, self._asked = time.perf_counter(), [], []
        for drafter in self._drafters:
            if drafter.drafts_in_batches or not in_batch:
                self._asked.append(drafter)
                if (count := min(drafter.length.choose(), limit)) > 0 and (draft := drafter.draft(count)):
                    break
        self._draft_seconds = time.perf_counter() - began if draft else 0.0
        return draft

    def learn(self, drafted: int, accepted: int, pass_seconds: float | None) -> None:
        """The last drafter that was asked made the draft. The earlier ones learn what a token costs without them."""
        seconds = pass_seconds and pass_seconds + self._draft_seconds
        if self._asked:
            self._asked.pop().length.learn(drafted, accepted, seconds)
        while self._asked:
            self._asked.pop().length.learn(0, 0, seconds and seconds / (1 + accepted))
