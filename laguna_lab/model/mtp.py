"""Multi-token prediction: one more layer, which guesses the token after next.

Its entry p joins the hidden state at position p with the embedding of token p + 1, and predicts token p + 2. It has
keys and values of its own. Those need no experts, and are made late and many at once, so a token that is not drafted
from costs next to nothing.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.ops.pointwise import add, rms_norm, side_by_side
from laguna_lab.kernels.runtime.graph import host
from laguna_lab.kernels.runtime.placeholders import as_output
from laguna_lab.weights.container.manifest import Manifest
from .batch import Batch, Phase, Span
from .graphs import Graphs
from .inputs import Inputs
from .layer import Layer
from .mtp_state import RECENT
from .weights import BLOCK, Weights

MOST_WAITING = 8  # entries that a draft's first pass makes on its way. Each count has a graph


class Mtp:
    """The MTP layer, with the embedding, the final norm and the head that it borrows. It is a DraftModel."""

    def __init__(self, manifest: Manifest, weights: Weights, experts: ExpertCache, graphs: Graphs) -> None:
        spec, number = manifest.spec, len(manifest.spec.layers)
        self.layer = Layer(manifest, number, own := weights.under(f"layers.{number}"), experts)
        self.numbers, self.eps, self.join = range(number, number + 1), self.layer.eps, own.linear("mtp.join")
        self.embedding_norm, self.hidden_norm = own.vector("mtp.embedding_norm"), own.vector("mtp.hidden_norm")
        self.norm, self.final_norm = own.vector("mtp.norm"), weights.vector("norm")
        self.embedding, self.embedding_scale = weights.linear("embedding"), spec.embedding_scale
        self.head = weights.linear("embedding" if spec.tied_head else "head")
        self.vocab_size, self.graphs, self.probes = spec.vocab_size, graphs, experts.probes

    def draft(self, state: Any, token: int, count: int) -> list[int]:
        return [int(logits.argmax()) for logits in islice(self.logits(state, token), count)]

    def logits(self, state: Any, token: int) -> Iterator[np.ndarray]:
        """The logits [V] of each token after `token`, which the state lacks yet. Each follows the likeliest before."""
        recent, last = state.layers[-1], state.length - 1
        residuals, ids = recent.waiting(state.length)  # [N, D]
        following = [*ids[1:], token]
        if len(ids) > MOST_WAITING:
            self._catch_up(state, last + 1 - len(ids), residuals[:-1], following[:-1])
            residuals, following = residuals[-1:], [token]
        batch = self._pass(self.from_residuals, state, last + 1 - len(following), following, residuals)
        recent.set_made(last)
        for position in range(last + 1, state.kv_capacity + 1):
            hidden = batch.residual.copy()
            yield batch.logits[0]
            if position < state.kv_capacity:
                batch = self._pass(self.from_draft, state, position, [int(batch.logits.argmax())], hidden)

    def from_residuals(self, inputs: Inputs) -> None:
        """A draft's first pass, on residuals that the model's last layer left."""
        self._predict(rms_norm(inputs.hidden, self.final_norm, self.eps), inputs)

    def from_draft(self, inputs: Inputs) -> None:
        """Each later pass, on this layer's own output."""
        self._predict(inputs.hidden, inputs)

    def _predict(self, hidden: np.ndarray, inputs: Inputs) -> None:
        """Every row makes its entry. Only the last goes on, through the experts and the head."""
        layer, x = self.layer, self._mix(hidden, inputs)[-1:]  # [1, D]
        x = add(x, layer.mlp(rms_norm(x, layer.mlp_norm, self.eps), inputs), layer.scale)
        inputs.residual = as_output(hidden := rms_norm(x, self.norm, self.eps))
        host(inputs.store_logits, 0, self.head(hidden))

    def _mix(self, hidden: np.ndarray, inputs: Inputs) -> np.ndarray:  # [T, D] -> [T, D]
        """Join hidden states with the tokens that follow them, and run the layer's first half, which makes entries."""
        embedded = rms_norm(self.embedding.rows(inputs.ids, self.embedding_scale), self.embedding_norm, self.eps)
        x = self.join(side_by_side(embedded, rms_norm(hidden, self.hidden_norm, self.eps)))
        return add(x, self.layer.mixer(rms_norm(x, self.layer.mixer_norm, self.eps), inputs), self.layer.scale)

    def _pass(self, forward: Callable[[Inputs], None], state: Any, start: int, ids: list[int], hidden: Any) -> Batch:
        batch = Batch([Span(state, start, ids, Phase.DECODE, 1)], np.empty((1, self.vocab_size), np.float32), hidden)
        list(self.graphs.replay_or_call(forward, batch, self.numbers))
        return batch

    def follow(self, span: Span, residuals: np.ndarray) -> None:
        """Keep a span's residuals [T, D], as the last layer left them. Catch up before the ring would overflow."""
        recent, end = span.state.layers[-1], span.start + len(span.ids)
        made = recent.made(span.start)
        if end - made > RECENT:
            earlier, ids = recent.waiting(span.start)
            self._catch_up(span.state, made, np.concatenate([earlier, residuals[:-1]]), (ids + span.ids)[1:])
            made = end - 1
        recent.add(residuals, span.ids, span.start)
        recent.set_made(made)

    def _catch_up(self, state: Any, first: int, residuals: np.ndarray, following: list[int]) -> None:
        """Make the entries from `first` on, and predict nothing."""
        for t in range(0, len(following), BLOCK):
            batch = Batch([Span(state, first + t, following[t : t + BLOCK], Phase.DECODE, 0)])
            inputs = Inputs(batch, self.probes).prepare(batch, self.numbers)
            self._mix(rms_norm(residuals[t : t + BLOCK], self.final_norm, self.eps), inputs)
