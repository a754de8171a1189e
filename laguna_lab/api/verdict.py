"""What a self-check's loss means, and how it is reported. docs/container.md has the measurements behind the limits."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.isa import ISA
from laguna_lab.system.text_files import read_json
from laguna_lab.weights.container.manifest import Manifest, Score
from .environment import machine

# CPUs may differ in the last bit of attention. That can flip an activation's rounding, or a router's near tie.
CPU_TOLERANCE = 0.1  # in nats; and for a loss above 1, a share of it


def loss_limit(score: Score) -> float:
    """A model must give the right tokens twice the probability that guessing gives them."""
    return round(score.guessing - math.log(2), 2)


def passes(score: Score) -> bool:
    return score.loss is not None and score.loss <= loss_limit(score)


def same_loss(one: Score, other: Score) -> bool:
    """Whether two scores of the same tokens agree as well as two CPUs do."""
    if one.loss is None or other.loss is None:
        return one.loss is other.loss
    return abs(one.loss - other.loss) <= CPU_TOLERANCE * max(one.loss, 1)


def verdict(score: Score) -> dict[str, Any]:
    """`self_check` in the JSON of `show`."""
    figures = {"loss": score.loss, "limit": loss_limit(score), "guessing": score.guessing, "tokens": score.tokens}
    return {"passed": passes(score), **figures}


def verdict_text(figures: dict[str, Any]) -> str:
    """A `verdict` in words."""
    if figures["loss"] is None:
        return "failed, with NaN or infinite logits"
    outcome = "passed" if figures["passed"] else "failed"
    limits = f"the limit is {figures['limit']:.2f}, and guessing gives {figures['guessing']:.2f}"
    return f"{outcome}, with a loss of {figures['loss']:.2f} on {figures['tokens']} tokens; {limits}"


def pruning_text(pruning: dict[str, Any]) -> str:
    """A manifest's `pruning` in words."""
    kept, total, how = sum(map(len, pruning["kept"])), pruning["original_experts"], "as chosen with keep_experts"
    if pruning["method"] == "REAP":
        how = f"by dropping the {100 * pruning['share']:g}% with the lowest REAP scores"
        how += f" on {pruning['tokens']:,} tokens ({pruning['text']})"
    source = pruning["source"] + (f" ({pruning['checksum']})" if pruning["checksum"] else "")
    loss = "" if pruning["source_loss"] is None else f", whose self-check had a loss of {pruning['source_loss']:.2f}"
    return f"keeps {kept:,} of {total:,} experts, {how}; from {source}{loss}"


def failure_report(folder: Path, manifest: Manifest, score: Score) -> str:
    """The warning for a failed check. Unless pruning explains that, it has a block for a bug report, with no path."""
    pruning = manifest.pruning
    if pruning and score.loss is not None and (pruning.source_loss or 0) <= loss_limit(score):
        return (
            f"Pruning has probably ruined {pruning.source}: the self-check {verdict_text(verdict(score))}. "
            "The container is kept. Drop fewer experts, or rank them on a text that has code, as the check's does."
        )
    spec, source = manifest.spec, manifest.source
    moes = spec.moe_layers.values()
    rows = {
        "Self-check": verdict_text(verdict(score)),
        "Source": manifest.name + (f" at {source['revision']}" if source.get("revision") else ""),
        "Config": _config_summary(folder),
        "Options": ", ".join(key for key in ("fast", "calibration", "pruning", "derived_from") if source.get(key)),
        "Requantized": "; ".join(rounding) if isinstance(rounding := source.get("rounding"), dict) else "",
        "Matrices": _counted(manifest.precision.values()),
        "Shape": f"{len(spec.layers)} layers, hidden size {spec.hidden_size}, vocabulary {spec.vocab_size}",
        "Mixers": _counted(type(layer.attention).__name__.removesuffix("Spec") for layer in spec.layers),
        "MoE layers": _counted(f"{moe.router} top-{moe.top_k} of {moe.experts}" for moe in moes),
        "Machine": machine(),
        "Kernels": f"{ISA}; " + ", ".join(f"{name} {version(name)}" for name in ("numba", "numpy", "tokenizers")),
    }
    block = "\n".join(f"{title:13}{text}" for title, text in rows.items() if text)
    return (
        f"The conversion of {manifest.name} is probably wrong: the model fails to predict a simple text. Nothing was "
        f"deleted. If this model works in other programs, please paste this into a bug report:\n```\n{block}\n```"
    )


def _counted(names: Iterable[str]) -> str:
    return "; ".join(f"{count} x {name}" for name, count in Counter(names).most_common())


def _config_summary(folder: Path) -> str:
    """The checkpoint's family and quantization method. Other fields of its config may hold its maker's paths."""
    config: dict[str, Any] = {}
    with suppress(LagunaError):  # a GGUF file has no config
        config = read_json(folder / "config.json")
    if isinstance(quantization := config.get("quantization_config"), dict):
        config |= quantization
    keys = "model_type", "quant_method", "quant_algo", "format", "bits", "group_size"
    return ", ".join(f"{key} {config[key]}" for key in keys if key in config)
