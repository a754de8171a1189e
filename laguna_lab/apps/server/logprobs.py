"""A token's log-probability, and its likeliest alternatives."""

from array import array

import numpy as np

from laguna_lab.api import log_softmax
from laguna_lab.text.tokenizer import Tokenizer
from .request import Json


class Logprobs:
    """One token's logprobs, as two small arrays. As JSON objects, twenty alternatives would take 14 kB."""

    __slots__ = ("_ids", "_tokenizer", "_values", "offset")

    def __init__(self, tokenizer: Tokenizer, token: int, logits: np.ndarray, top: int, offset: int) -> None:
        """`offset` is the length of the text before the token."""
        logprobs = log_softmax(logits)
        best = np.argpartition(-logprobs, min(top, len(logprobs) - 1))[:top].tolist()
        ids = [token, *sorted(best, key=lambda i: -logprobs[i])]
        self._tokenizer, self.offset = tokenizer, offset
        self._ids, self._values = array("i", ids), array("d", logprobs[ids].tolist())

    def chosen(self) -> Json:
        return self._describe(0)

    def top(self) -> list[Json]:
        return [self._describe(rank) for rank in range(1, len(self._ids))]

    def entry(self) -> Json:
        return self.chosen() | {"top_logprobs": self.top()}

    def _describe(self, rank: int) -> Json:
        token, known = self._ids[rank], self._tokenizer.token_bytes
        spelling = list(known[token]) if token < len(known) else []  # a model's vocabulary may be padded
        return {"token": self._tokenizer.decode([token]), "logprob": self._values[rank], "bytes": spelling}
