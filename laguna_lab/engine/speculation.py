"""Drafts the next tokens by finding the last few earlier in the text. A model that copies is easy to predict."""

MATCH = 3  # tokens that must agree for a place to be followed
LEAST_STREAK, MOST_STREAK = 3, 96
LONGEST = 31  # a draft; well inside the margin by which a sliding window can be cut back


class PromptLookup:
    """A drafter that copies from earlier in the text. It drafts only after a streak of right predictions."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the caller's own list, which grows
        self._follows: dict[tuple[int, ...], int] = {}  # a few tokens -> the place after their last appearance
        self._seen, self._source, self._streak, self._needed = 0, 0, 0, LEAST_STREAK
        self._step_seconds = 0.0

    def draft(self, most: int) -> list[int]:
        tokens, started = self._tokens, self._seen > 0
        for at in range(self._seen, len(tokens)):
            last = tuple(tokens[max(at + 1 - MATCH, 0) : at + 1])
            if started and self._source and tokens[self._source] == tokens[at]:
                self._source, self._streak = self._source + 1, self._streak + 1
            else:
                self._source, self._streak = self._follows.get(last, 0), 0
            self._follows[last] = at + 1
        self._seen = len(tokens)
        if self._streak < self._needed or not self._step_seconds:
            return []
        # With the token before it, a draft fills whole groups of four, which is how the kernels take tokens.
        return tokens[self._source : self._source + min(self._streak | 3, LONGEST, most)]

    def learn(self, drafted: int, accepted: int, seconds: float) -> None:
        """Judge a pass by the clock, which counts the wait for experts that only a wrong token needed."""
        if not drafted:
            self._step_seconds += (seconds - self._step_seconds) * (0.2 if self._step_seconds else 1)
        elif seconds < (accepted + 1) * self._step_seconds:
            self._needed = max(self._needed // 2, LEAST_STREAK)
        else:
            self._needed, self._streak = min(2 * self._needed, MOST_STREAK), -accepted - 1
