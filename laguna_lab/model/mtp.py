"""Multi-token prediction: one more layer, which guesses the token after next.

Its entry p joins the hidden state at position p with the embedding of token p + 1, and predicts token p + 2. It has
keys and values of its own. Those need no experts, and are made late and many at once, so a token that is not drafted
from costs next to nothing.
"""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from laguna_lab.kernels.ops.pointwise import rms_norm
from .batch import Batch, Phase, Span
from .weights import BLOCK, Weights

if TYPE_CHECKING:
    from .decoder import Decoder, Layer

RECENT = 64  # positions whose hidden states are kept


class Recent:
    """A ring with one sequence's latest tokens and residuals, from which the MTP layer catches up. It is a MixerState.

    It needs no snapshots. If a state is cut back to before it, one entry is made from zeros. That only costs drafts.
    """

    earliest = 0

    def __init__(self, hidden: int) -> None:
        self.oldest = 0
        # Residuals; each one's position and token; and how many of the MTP layer's entries are made.
        self.arrays = [np.zeros((RECENT, hidden), np.float32), np.full((RECENT, 2), -1), np.zeros(1, np.int64)]

    @staticmethod
    def nbytes(hidden: int, kv_capacity: int, precision: str) -> int:
        return RECENT * (4 * hidden + 16) + 8

    @staticmethod
    def snapshot_bytes(hidden: int, kv_capacity: int, precision: str) -> int:
        return 0

    @staticmethod
    def traffic(hidden: int, precision: str) -> dict[int | None, int]:
        return {}

    def made(self, length: int) -> int:
        """How many entries still hold, in a state of this length. The last token's needs the token that follows it."""
        return max(min(int(self.arrays[2][0]), length - 1), 0)

    def waiting(self, length: int) -> tuple[np.ndarray, list[int]]:
        """The residuals [N, D] of the positions that have no entry, and their tokens."""
        residuals, labels, _ = self.arrays
        positions = np.arange(self.made(length), length)
        slots = positions % RECENT
        return np.where(labels[slots, :1] == positions[:, None], residuals[slots], 0), labels[slots, 1].tolist()

    def add(self, residuals: np.ndarray, ids: list[int], start: int, made: int) -> None:
        for t in range(max(len(ids) - RECENT, 0), len(ids)):
            slot = (start + t) % RECENT
            self.arrays[0][slot], self.arrays[1][slot] = residuals[t], (start + t, ids[t])
        self.arrays[2][0] = made

    def resize(self, kv_capacity: int) -> None:
        """Its size is fixed."""

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def snapshot(self) -> None:
        return None

    def restore(self, snapshot: None) -> None:
        """It has no snapshots."""


class Mtp:
    """The MTP layer, with the embedding, the final norm and the head that it borrows. It is a backend.DraftModel."""

    def __init__(self, decoder: "Decoder", layer: "Layer", weights: Weights) -> None:
        self.layer, self.join, self.eps = layer, weights.linear("join"), layer.eps
        self.embedding_norm, self.hidden_norm, self.norm = map(
            weights.vector, ("embedding_norm", "hidden_norm", "norm")
        )
        self.embedding, self.final_norm, self.head = decoder.embedding, decoder.norm, decoder.head
        self.embedding_scale = decoder.spec.embedding_scale

    def draft(self, state: Any, token: int, count: int) -> list[int]:
        return [int(logits.argmax()) for logits in islice(self.logits(state, token), count)]

    def logits(self, state: Any, token: int) -> Iterator[np.ndarray]:
        """Those [V] of each token after `token`, which the state lacks yet. Each follows the likeliest before it."""
        recent = state.layers[-1]
        residuals, ids = recent.waiting(state.length)
        self._catch_up(state, recent.made(state.length), residuals[:-1], ids[1:])
        recent.add(residuals, [], state.length, made=state.length - 1)
        hidden = rms_norm(residuals[-1:], self.final_norm, self.eps)  # [1, D]
        for position in range(state.length - 1, state.kv_capacity):
            x = self.layer(self._joined(hidden, [token]), _batch(state, position, [token]))
            hidden = rms_norm(x, self.norm, self.eps)
            logits = self.head(hidden)[0]
            yield logits
            token = int(logits.argmax())

    def follow(self, span: Span, residuals: np.ndarray) -> None:
        """Take note of a span's residuals [T, D], as the last layer left them. Catch up before the ring is full."""
        recent, end = span.state.layers[-1], span.start + len(span.ids)
        made = recent.made(span.start)
        if end - made > RECENT:
            earlier, ids = recent.waiting(span.start)
            self._catch_up(span.state, made, np.concatenate([earlier, residuals[:-1]]), (ids + span.ids)[1:])
            made = end - 1
        recent.add(residuals, span.ids, span.start, made)

    def _catch_up(self, state: Any, first: int, residuals: np.ndarray, following: list[int]) -> None:
        """Make the entries from `first` on. Their keys and values are all that is needed of them."""
        for t in range(0, len(following), BLOCK):
            ids = following[t : t + BLOCK]
            x = self._joined(rms_norm(residuals[t : t + BLOCK], self.final_norm, self.eps), ids)
            self.layer.mixer(rms_norm(x, self.layer.mixer_norm, self.eps), _batch(state, first + t, ids))

    def _joined(self, hidden: np.ndarray, following: list[int]) -> np.ndarray:  # [T, D] -> [T, D]
        embedded = rms_norm(
            self.embedding.rows(np.array(following), self.embedding_scale), self.embedding_norm, self.eps
        )
        return self.join(np.concatenate([embedded, rms_norm(hidden, self.hidden_norm, self.eps)], axis=1))


def _batch(state: Any, start: int, ids: list[int]) -> Batch:
    return Batch([Span(state, start, ids, Phase.DECODE, 0)], np.empty((0, 0), np.float32))
