"""From logits to log-probabilities, for all that scores tokens: the self-check, the lab and the server."""

import math

import numpy as np


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())
