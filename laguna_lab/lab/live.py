"""A/B runs on the real engine: the same tokens, the same starting cache, and the settings in turns."""

import hashlib
import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from .. import api
from ..errors import LagunaError, whole_number
from ..experts.lookup import DEFAULT_POLICY, find_predictor, policy_name
from ..experts.policy import Key
from ..stats import Stats
from .simulator import lab_policy
from .workload import Turn, forced_logits, read_prompts, run_turn

SETTINGS = "policy", "prefetch", "expert_slots", "ram", "threads", "direct_io"
FORMAT, VERSION = "laguna-lab ab", 1


def ab(
    model: str | os.PathLike[str],
    settings: Sequence[Any],
    *,
    rounds: int = 5,
    prompts: str | Mapping[str, str] = "test",
    new_tokens: int = 48,
    seed: int = 0,
    **loading: Any,
) -> dict[str, Any]:
    """Compare settings: each is a policy, or a dict of keywords for `load`. `loading` holds those that all share."""
    whole_number("rounds", rounds, 2, 1000)
    if not isinstance(settings, list | tuple) or len(settings) < 2:
        raise LagunaError("Give two or more settings to compare.")
    if "profile" in loading or "pin" in loading:
        raise LagunaError("A comparison runs without the usage profile, so it takes neither profile nor pin.")
    settings = [each if isinstance(each, Mapping) else {"policy": each} for each in settings]
    options = [_options(each, loading) for each in settings]
    topics = read_prompts(prompts) if isinstance(prompts, str) else prompts
    if not topics:
        raise LagunaError("There are no prompts.")

    with api.load(model, **options[0]) as loaded:
        loaded.cache.require("there is no cache to compare")
        # The routing EMA after another prompt picks the starting cache. It depends on no policy.
        run_turn(loaded, *next(iter(read_prompts("train").items())), min(new_tokens, 32), seed)
        ema = loaded.cache.routing_ema()
        turns = [run_turn(loaded, topic, prompt, new_tokens, seed) for topic, prompt in topics.items()]
        name, synthetic = loaded.name, loaded.plan.manifest.synthetic
    if all(len(turn.tokens) == turn.prompt_tokens for turn in turns):
        raise LagunaError("The model ended every answer at once, so there is no decode to measure. Give other prompts.")
    hottest_first = sorted(map(tuple, np.argwhere(ema).tolist()), key=ema.item, reverse=True)

    runs: list[list[dict[str, Any]]] = [[] for _ in settings]
    forward = list(range(len(settings)))
    order = [index for number in range(rounds) for index in (forward[::-1] if number % 2 else forward)]
    for index in track(order, "Comparing", console=Console(stderr=True), transient=True):
        with api.load(model, **options[index]) as loaded:
            runs[index].append(_run(loaded, turns, hottest_first, ema))  # type: ignore[arg-type]

    return {
        "format": FORMAT,
        "version": VERSION,
        "model": name,
        "synthetic": synthetic,
        "rounds": rounds,
        "order": order,
        "topics": [turn.topic for turn in turns],
        "prompt_tokens": sum(turn.prompt_tokens for turn in turns),
        "decode_tokens": sum(len(turn.tokens) - turn.prompt_tokens for turn in turns),
        "logits_identical": len({run["logits_sha256"] for each in runs for run in each}) == 1,
        "settings": [_summary(_label(setting), each, runs[0]) for setting, each in zip(settings, runs, strict=True)],
    }


def _options(setting: Mapping[str, Any], loading: dict[str, Any]) -> dict[str, Any]:
    for name in setting:
        if name not in SETTINGS:
            raise LagunaError(f"Unknown setting {reprlib.repr(name)}; supported: {', '.join(SETTINGS)}.")
    options = {**loading, **setting, "profile": False}
    find_predictor(options.get("prefetch", True))
    return options | {"policy": lab_policy(options.get("policy", DEFAULT_POLICY))}


def _label(setting: Mapping[str, Any]) -> str:
    parts = (
        policy_name(value) if name == "policy" else f"{name}={getattr(value, '__name__', value)}"
        for name, value in setting.items()
    )
    return ", ".join(parts) or "default"


def _run(model: api.Model, turns: list[Turn], hottest_first: list[Key], ema: np.ndarray) -> dict[str, Any]:
    model.cache.restart(hottest_first, ema)
    digest, before = hashlib.sha256(), model.stats
    for turn in turns:
        for logits in forced_logits(model, turn):
            digest.update(logits.data)  # between forward passes, so it is not timed
    stats: Stats = model.stats - before
    names = (
        "decode_tok_s",
        "prefill_tok_s",
        "hit_rate",
        "bytes_per_token",
        "stall_seconds",
        "prefetch_hits",
        "wasted_guesses",
    )
    return {
        **{name: getattr(stats, name) for name in names},
        "expert_slots": model.expert_slots,
        "logits_sha256": digest.hexdigest(),
    }


def _summary(name: str, runs: list[dict[str, Any]], baseline: list[dict[str, Any]]) -> dict[str, Any]:
    """Speeds are geometric means. A ratio pairs each run with the first setting's of the same round."""
    speeds, first = (np.log([run["decode_tok_s"] for run in each]) for each in (runs, baseline))
    means = {key: float(np.mean([run[key] for run in runs])) for key in runs[0] if key != "logits_sha256"}
    speed, *speed_interval = np.exp(confidence_interval(speeds)).tolist()
    ratio, *ratio_interval = np.exp(confidence_interval(speeds - first)).tolist()
    intervals = {"decode_tok_s_interval": speed_interval, "ratio": ratio, "ratio_interval": ratio_interval}
    return {
        "name": name,
        **means,
        "expert_slots": runs[0]["expert_slots"],
        "decode_tok_s": speed,
        **intervals,
        "runs": runs,
    }


def confidence_interval(samples: np.ndarray) -> tuple[float, float, float]:
    """The mean, and its 95% interval by Student's t."""
    freedom, mean = len(samples) - 1, float(samples.mean())
    # With t = sqrt(freedom) * tan(angle), the density of t becomes cos(angle) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    t = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges))
    margin = t * float(samples.std(ddof=1)) / math.sqrt(len(samples))
    return mean, mean - margin, mean + margin
