"""The smaller precisions that are offered when a model does not fit the disk or the memory."""

from collections.abc import Callable
from dataclasses import replace

from .footprint import weights_bytes
from .manifest import Manifest
from .precision import Choice, choose_precision

# Experts and dense, from the least harm to the most. docs/models.md has the measurements.
SMALLER = ("int4", "int8"), ("int4", "int6"), ("int3", "int8"), ("int3", "int6"), ("int4", "int4"), ("int3", "int4")


def best_smaller(manifest: Manifest, fits: Callable[[Manifest], bool]) -> tuple[Choice, Manifest] | None:
    """The least harmful of the smaller precisions that fit, and the model in it."""
    for choice in (Choice(experts, dense) for experts, dense in SMALLER):
        smaller = replace(manifest, precision=choose_precision(manifest.spec, choice))
        if weights_bytes(smaller) < weights_bytes(manifest) and fits(smaller):
            return choice, smaller
    return None


def offer_smaller(manifest: Manifest, fits: Callable[[Manifest], bool]) -> str:
    """A sentence, with a space before it, that names the best precisions that fit. It is empty if none do."""
    if not (best := best_smaller(manifest, fits)):
        return ""
    choice, smaller = best
    flags = f"--experts {choice.experts} " * bool(manifest.records) + f"--dense {choice.dense}"
    return f" It fits if it is converted with {flags} ({weights_bytes(smaller) / 1e9:.1f} GB), at some loss."
