"""What each expert of one layer sees of the calibration text: the second moments of its two inputs."""

import numpy as np

PRIOR = 0.25  # tokens of the whole layer that are added to an expert's own, for each column of its input


class LayerInputs:
    """The tokens that reach a layer's experts, and where the router sends them.

    A token counts by its routing weight, as its error will. An expert also gets a small share of all the layer's
    tokens, so one that saw few or none is rounded for the layer's typical input, and not for a handful of accidents.
    """

    def __init__(self, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> None:
        """x is [N, D]; chosen and weights are [N, K]."""
        self.x, self.chosen = x, chosen
        self.weights = weights / np.sqrt(np.square(weights).mean())  # a typical token counts as one
        self.prior_tokens = max(int(PRIOR * x.shape[1]), 1)
        self.prior = x.T @ x * np.float32(self.prior_tokens / len(x))  # [D, D]

    def into_gate_up(self, expert: int) -> np.ndarray:
        """[D, D]"""
        x, weights = self._routed(expert)
        x *= weights
        return np.add(moment := x.T @ x, self.prior, out=moment)

    def into_down(self, expert: int, gate_up: np.ndarray) -> np.ndarray:
        """[F, F], given the expert's gate_up [2F, D]. Experts share no hidden units, so its prior passes that too."""
        x, weights = self._routed(expert)
        others = self.x[np.linspace(0, len(self.x) - 1, self.prior_tokens).astype(int)]
        gate, up = np.split(np.concatenate([x, others]) @ gate_up.T, 2, axis=1)  # [n, F]
        hidden = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up  # SwiGLU
        hidden[: len(x)] *= weights
        return hidden.T @ hidden

    def _routed(self, expert: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens [n, D], and their weights [n, 1]."""
        tokens, ranks = np.nonzero(self.chosen == expert)
        return self.x[tokens], self.weights[tokens, ranks, None]
