"""Perplexity on a text, and how far a model's predictions lie from those of a reference."""

import math
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from ..api import Model
from ..errors import ContextError, LagunaError, whole_number


def evaluate(
    model: Model, text: str, reference: Model | None = None, window: int = 512, max_windows: int | None = None
) -> dict[str, Any]:
    """Cut the text into windows, and score the second half of each, so that every prediction has some context."""
    whole_number("window", window, 4)
    tokenizer = model.require_tokenizer()
    ids = tokenizer.encode(text)
    if len(ids) < 2:
        raise LagunaError("The text is too short to score: it needs at least two tokens.")
    if reference and (reference.vocab_size != model.vocab_size or reference.require_tokenizer().encode(text) != ids):
        raise LagunaError(f"{model.name} and {reference.name} have different vocabularies, so they cannot be compared.")
    step = window - len(tokenizer.start_ids)
    starts = range(0, len(ids) - 1, step)
    if max_windows is not None:
        starts = starts[: whole_number("max-windows", max_windows, 1)]

    rows = []  # for each token: loss, and with a reference its loss, the KL and whether their top tokens agree
    for start in track(starts, "Scoring", console=Console(stderr=True), transient=True):
        tokens = tokenizer.with_start(ids[start : start + step])
        if len(tokens) > (context := min(model.context, (reference or model).context)):
            raise ContextError(len(tokens), context)
        logits = model.logits(tokens[:-1])
        reference_logits = reference.logits(tokens[:-1]) if reference else None
        for position in range(len(tokens) // 2, len(tokens)):
            ours, token = log_softmax(logits[position - 1]), tokens[position]
            row = [-ours[token]]
            if reference_logits is not None:
                theirs = log_softmax(reference_logits[position - 1])
                row += [-theirs[token], (np.exp(theirs) * (theirs - ours)).sum(), ours.argmax() == theirs.argmax()]
            rows.append(row)

    means = np.mean(rows, axis=0).tolist()
    result = {"model": model.name, "windows": len(starts), "scored_tokens": len(rows), "perplexity": _exp(means[0])}
    if reference:
        result |= {"reference_perplexity": _exp(means[1]), "kl": means[2], "top_token_agreement": means[3]}
    return result


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())


def _exp(loss: float) -> float:
    return math.exp(loss) if loss < 709 else math.inf
