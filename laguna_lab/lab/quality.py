"""Perplexity on a text, and the KL divergence of a model's predictions from those of a reference model."""

import itertools
import math
import sys
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from laguna_lab.api import Model
from laguna_lab.errors import ContextError, LagunaError, whole_number


def evaluate(
    model: Model,
    text: str,
    reference: Model | None = None,
    window: int = 512,
    max_windows: int | None = None,
    *,
    decode: bool = False,
) -> dict[str, Any]:
    """Cut the text into windows, and score the second half of each, so that every prediction has some context.

    With `decode`, the model gets its tokens one by one. Then the route bias and hooks act as in generation.
    A reference is scored under its own route bias, unless it is the model itself: then its unbiased prefill is used.
    """
    if model.cache.route_bias and not decode:
        raise LagunaError("The route bias acts only in decode, so this would not score it. Add decode=True (--decode).")
    whole_number("window", window, 4)
    tokenizer = model.require_tokenizer()
    step = window - len(tokenizer.start_ids)
    most = None if max_windows is None else step * whole_number("max-windows", max_windows, 1)
    ids = _first_tokens(model, text, most)
    if len(ids) < 2:
        raise LagunaError("The text is too short to score: it needs at least two tokens.")
    if reference and (reference.vocab_size != model.vocab_size or _first_tokens(reference, text, most) != ids):
        raise LagunaError(f"{model.name} and {reference.name} have different vocabularies, so they cannot be compared.")
    starts = range(0, len(ids) - 1, step)

    sums = np.zeros(4)  # over tokens: loss, and with a reference its loss, the KL and whether their top tokens agree
    count = hits = misses = 0
    for start in track(starts, "Scoring", console=Console(stderr=True), transient=True):
        tokens = tokenizer.with_start(ids[start : start + step].tolist())
        if len(tokens) > (context := min(model.context, (reference or model).context)):
            raise ContextError(len(tokens), context)
        half = len(tokens) // 2
        expected = None
        if reference:
            rows = reference.logits(tokens[:-1]) if reference is model else each_logits(reference, tokens[:-1])
            expected = list(itertools.islice(rows, half - 1, None))
        logits = each_logits(model, tokens[:-1], decode)
        list(itertools.islice(logits, half - 1, half - 1))  # passes the first half
        before = model.stats
        for place, (row, token) in enumerate(zip(logits, tokens[half:], strict=True)):
            ours = log_softmax(row)
            sums[0] -= ours[token]
            if expected is not None:
                theirs = log_softmax(expected[place])
                sums[1:] += [-theirs[token], divergence(theirs, ours), ours.argmax() == theirs.argmax()]
        scored = model.stats - before
        count, hits, misses = count + len(tokens) - half, hits + scored.hits, misses + scored.misses

    means = (sums / count).tolist()
    result = {"model": model.name, "windows": len(starts), "scored_tokens": count, "perplexity": _exp(means[0])}
    if reference:
        result |= {"reference_perplexity": _exp(means[1]), "kl": means[2], "top_token_agreement": means[3]}
    if decode:
        cache = {"expert_slots": model.expert_slots, "route_bias": model.cache.route_bias}
        result |= {"hit_rate": hits / (hits + misses) if hits + misses else None, **cache}
    return result


def needs_decode(model: Model, decode: bool) -> bool:
    """Whether to give a model its tokens one by one. A prefill would bypass the route bias."""
    return decode or bool(model.cache.route_bias)


def each_logits(model: Model, ids: list[int], decode: bool = False) -> Iterator[np.ndarray]:
    """The logits [V] after each token."""
    return model.forced_logits(ids[:1], ids[1:]) if needs_decode(model, decode) else iter(model.logits(ids))


def _first_tokens(model: Model, text: str, most: int | None) -> "array[int]":
    """The text's first `most` tokens, at four bytes each. A list would take ten times that, outside the budget."""
    return array("i", itertools.islice(model.require_tokenizer().encode_lazily(text), most and min(most, sys.maxsize)))


def divergence(expected: np.ndarray, ours: np.ndarray) -> float:
    """The KL divergence from `expected`, in nats. Both are log-probabilities [V]."""
    return float((np.exp(expected) * (expected - ours)).sum())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())


def _exp(loss: float) -> float:
    return math.exp(loss) if loss < 709 else math.inf
