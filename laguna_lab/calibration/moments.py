"""The second moments (Hessians) of the inputs of dense matrices and of experts, over the calibration text."""

import numpy as np

PRIOR = 0.25  # tokens of the whole layer that are added to an expert's own, for each column of its input
BATCH = 2048  # tokens that are added to a dense matrix's moment in one product
BAND = 1024  # columns of the moment that one product makes


class Moment:
    """The sum of x.T @ x over the inputs x [T, columns] of a dense matrix, which come a few tokens at a time."""

    def __init__(self, columns: int) -> None:
        self._sum = np.zeros((columns, columns), np.float32)  # the part above the diagonal is filled last
        self._bands = [(slice(first, first + BAND), slice(first, None)) for first in range(0, columns, BAND)]
        self._waiting: list[np.ndarray] = []

    def add(self, x: np.ndarray) -> None:
        self._waiting.append(x.copy())
        if sum(map(len, self._waiting)) >= BATCH:
            self._add_waiting()

    def total(self) -> np.ndarray:
        """[columns, columns]"""
        if self._waiting:
            self._add_waiting()
        for band, onwards in self._bands:
            self._sum[band, onwards] = self._sum[onwards, band].T
        return self._sum

    def _add_waiting(self) -> None:
        x, self._waiting = np.concatenate(self._waiting), []
        for band, onwards in self._bands:
            self._sum[onwards, band] += x[:, onwards].T @ x[:, band]


class LayerInputs:
    """The tokens that reach a layer's experts, and where the router sends them.

    A token is weighted by its routing weight, as its error will be. Each expert also gets a small prior from all the
    layer's tokens, so that a rarely used expert is fitted to the layer's typical input, and not to a few tokens.
    """

    def __init__(self, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> None:
        """x is [N, D]; chosen and weights are [N, K]."""
        self.x, self.chosen = x, chosen
        self.weights = weights / np.sqrt(np.square(weights).mean())  # a typical token counts as one
        self.prior_tokens = max(int(PRIOR * x.shape[1]), 1)
        self.prior = x.T @ x * np.float32(self.prior_tokens / len(x))  # [D, D]

    def into_gate_up(self, expert: int) -> np.ndarray:
        """[D, D]: the second moment of the input of an expert's gate_up."""
        x, weights = self._routed(expert)
        x *= weights
        return np.add(moment := x.T @ x, self.prior, out=moment)

    def into_down(self, expert: int, gate_up: np.ndarray) -> np.ndarray:
        """[F, F]: the same for its down, given its gate_up [2F, D]. The prior's tokens pass through gate_up too."""
        x, weights = self._routed(expert)
        others = self.x[np.linspace(0, len(self.x) - 1, self.prior_tokens).astype(int)]
        gate, up = np.split(np.concatenate([x, others]) @ gate_up.T, 2, axis=1)  # [n, F]
        hidden = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up  # SwiGLU
        hidden[: len(x)] *= weights
        return hidden.T @ hidden

    def _routed(self, expert: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens routed to an expert [n, D], and their weights [n, 1]."""
        tokens, ranks = np.nonzero(self.chosen == expert)
        return self.x[tokens], self.weights[tokens, ranks, None]
