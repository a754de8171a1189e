"""A token's log-probability and its likeliest alternatives, as JSON."""

from laguna_lab.api import TokenScore
from laguna_lab.text.tokenizer import Tokenizer
from .request import Json


class Logprobs:
    """One token's logprobs. They become JSON only as they are sent, since twenty alternatives then take 14 kB."""

    __slots__ = ("_id", "_score", "_tokenizer", "offset")

    def __init__(self, tokenizer: Tokenizer, token: int, score: TokenScore | None, offset: int) -> None:
        """A prompt's first token has no `score`. `offset` is the length of the text before the token."""
        self._tokenizer, self._id, self._score, self.offset = tokenizer, token, score, offset

    @property
    def text(self) -> str:
        return self._tokenizer.decode([self._id])

    @property
    def logprob(self) -> float | None:
        return self._score.logprob if self._score else None

    def top_by_text(self) -> dict[str, float] | None:
        """For plain completions. Of two tokens that are decoded to the same text, the likelier counts."""
        if not self._score:
            return None
        top: dict[str, float] = {}
        for token, logprob in self._score.alternatives.items():
            top.setdefault(self._tokenizer.decode([token]), logprob)
        return top

    def entry(self) -> Json:
        """For chat completions and Responses."""
        top = self._score.alternatives.items() if self._score else ()
        return self._describe(self._id, self.logprob) | {"top_logprobs": [self._describe(*each) for each in top]}

    def _describe(self, token: int, logprob: float | None) -> Json:
        known = self._tokenizer.token_bytes
        spelling = list(known[token]) if token < len(known) else []  # a model's vocabulary may be padded
        return {"token": self._tokenizer.decode([token]), "logprob": logprob, "bytes": spelling}
