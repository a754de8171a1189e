"""From logits to a token: penalties and biases, then temperature, top-k, top-p and min-p, in transformers' order."""

import secrets
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .settings import Settings


class Sampler:
    """A sequence's random stream, and the tokens so far, which the penalties apply to."""

    def __init__(self, settings: Settings, prompt: Sequence[int]) -> None:
        self.settings = settings
        self.seed = secrets.randbits(64) if settings.seed is None else int(settings.seed)
        self.position = len(prompt)
        self.seen = set(prompt)  # the repetition penalty counts the prompt, as in transformers
        self.counts: Counter[int] = Counter()  # the presence and frequency penalties do not, as in OpenAI's API

    def __call__(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        """Choose the next token from logits [V], among the ids in `allowed` if that is given."""
        logits = self._penalize(logits)
        if allowed is not None:
            logits, unmasked = np.full_like(logits, -np.inf), logits
            logits[allowed] = unmasked[allowed]
        if self.settings.temperature == 0:
            token = int(logits.argmax())
        else:
            ids, weights = candidates(logits, self.settings)
            # Seeded by position, so a token's draw does not depend on how many draws came before it.
            draw = np.random.default_rng([self.position, self.seed]).random()
            cumulative = weights.cumsum()
            token = int(ids[cumulative.searchsorted(draw * cumulative[-1], side="right")])
        self.position += 1
        self.seen.add(token)
        self.counts[token] += 1
        return token

    def _penalize(self, logits: np.ndarray) -> np.ndarray:
        settings = self.settings
        if settings.repetition_penalty != 1:
            logits, ids, penalty = logits.copy(), list(self.seen), settings.repetition_penalty
            logits[ids] = np.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            logits, counts = logits.copy(), np.array(list(self.counts.values()))
            logits[list(self.counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if settings.logit_bias:
            logits = logits.copy()
            logits[list(settings.logit_bias)] += np.array(list(settings.logit_bias.values()), logits.dtype)
        return logits


def candidates(logits: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The ids that may be drawn from logits [V], and their unnormalized probabilities. The likeliest has 1."""
    ids = np.arange(len(logits))
    if 0 < settings.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
    with np.errstate(over="ignore"):  # a tiny temperature gives -inf, and so the right weight of 0
        weights = np.exp((logits[ids].astype(np.float64) - logits.max()) / settings.temperature)
    threshold = settings.min_p
    if settings.top_p < 1:  # the fewest tokens that together reach top_p
        total = weights.sum()
        # All weights below this add up to less than 1 - top_p of the total, so they need not be sorted.
        negligible = (1 - settings.top_p) * total / len(weights)
        descending = np.sort(weights[weights >= min(negligible, 1)])[::-1]
        threshold = max(threshold, descending[descending[:-1].cumsum().searchsorted(settings.top_p * total)])
    keep = weights >= threshold
    return ids[keep], weights[keep]
