"""From logits to log-probabilities, for all that scores tokens: the self-check, the lab and the server."""

import math
from array import array
from collections import abc

import numpy as np

from laguna_lab.engine.sequence import Sequence, Token
from laguna_lab.engine.settings import Settings


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())


class TokenScore:
    """A token's log-probability, and those of some alternatives. It is compact, as a long prompt has many."""

    __slots__ = ("_ids", "_logprobs", "greedy_id")

    def __init__(self, logits: np.ndarray, token: int, top: int = 0, also: abc.Sequence[int] = ()) -> None:
        """`logits` [V] predict the token. Its alternatives are the `top` likeliest tokens, and those in `also`."""
        logprobs, self.greedy_id = log_softmax(logits), int(logits.argmax())
        best = np.argpartition(-logits, min(top, len(logits)) - 1)[:top].tolist() if top else []
        ids = [token, *sorted({*best, *also}, key=lambda i: (-logits[i], i))]
        self._ids, self._logprobs = array("i", ids), array("d", logprobs[ids].tolist())

    @property
    def id(self) -> int:
        return self._ids[0]

    @property
    def logprob(self) -> float:
        return self._logprobs[0]

    @property
    def is_greedy(self) -> bool:
        """Would greedy decoding have chosen this token?"""
        return self.id == self.greedy_id

    @property
    def alternatives(self) -> dict[int, float]:
        """Their log-probabilities by id, the likeliest first."""
        return dict(zip(self._ids[1:], self._logprobs[1:], strict=True))

    def __repr__(self) -> str:
        return f"TokenScore(id={self.id}, logprob={self.logprob:.4f}, is_greedy={self.is_greedy})"


class Scoring:
    """The scoring of `ids[first:]`, each after the tokens before it. No more than a few rows of logits exist at once.

    By prefill, all tokens go through the model as one prompt, which reads each expert once for many tokens.

    By decode, the tokens go one by one, as in an answer, so that lossy routing acts on them. The context's last token
    is decoded too: its logits predict the first scored token, which in many tasks is the only one.
    """

    def __init__(
        self, ids: list[int], first: int, context: int, top: int, also: abc.Sequence[int], *, by_decode: bool
    ) -> None:
        self._top, self._also = top, also
        self._prefilled = prefilled = list[TokenScore]()

        def on_logits(position: int, logits: np.ndarray) -> None:
            prefilled.append(TokenScore(logits, ids[position + 1], top, also))

        if by_decode:
            start = max(first - 1, 1)  # a sequence begins with a prompt of at least one token
            self._unscored, settings = first - start, Settings(max_tokens=len(ids) - start)
            self.sequence = Sequence(ids[:start], settings, context, forced=ids[start:], with_logits=True)
        else:
            self._unscored, settings = 0, Settings(max_tokens=1)
            self.sequence = Sequence(ids[:-1], settings, context, on_logits=on_logits, logits_from=first - 1)

    def scores(self, tokens: abc.Iterable[Token]) -> abc.Iterator[TokenScore]:
        """`tokens` is `Model.read(self.sequence)`, which yields the decoded tokens, or none after a prefill."""
        for index, token in enumerate(tokens):
            if index >= self._unscored and token.logits is not None:
                yield TokenScore(token.logits, token.id, self._top, self._also)
        yield from self._prefilled
