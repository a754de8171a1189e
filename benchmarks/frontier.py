"""The candidates for `--fast`: what each costs Granite in KL, and gains a synthetic Laguna S in speed.

python benchmarks/frontier.py WORK_FOLDER [quality] [speed] [plot]    # 20 GB of disk, and a quarter of an hour

Each part leaves its results in WORK_FOLDER. docs/fast.md gives the method.
"""

import argparse
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from calibration import tuning_texts
from matplotlib.ticker import AutoLocator
from peer import checkpoint_of
from ratios import ratio

import laguna_lab
from laguna_lab import Model
from laguna_lab.api import log_softmax
from laguna_lab.experts.route_bias import FAST_BIAS, RouteBias
from laguna_lab.kernels.ops.routing import ALWAYS_KEPT
from laguna_lab.lab.plots.style import BLUE, GREEN, GREY, ORANGE, RED, new_plot
from laguna_lab.lab.quality import divergence
from laguna_lab.model.router import Router
from laguna_lab.plan.budget import make_plan
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import AS_FOUND, Choice
from laguna_lab.weights.container.preview import shape_manifest
from laguna_lab.weights.container.synth import synthesize

BUDGET = 0.08
WINDOW, PROMPT = 384, 128  # tokens of Granite's: a prompt, and then the scored ones
CUT = 6  # S is cut to a sixth of its layers, its vocabulary and its cache
WEIGHTS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"fast": True},
    "int4 dense": {"fast": True, "dense": "int4"},
    "int3 experts": {"fast": True, "experts": "int3"},
}


class Candidate(NamedTuple):
    weights: str
    routing: str = "bias"  # or "skip" experts that are weak and missing; or "drop" all that are weak
    strength: float = 0.0  # the bias; or the weight under which an expert is weak, over an even share

    def __str__(self) -> str:
        return f"{self.weights}, {self.routing} {self.strength:g}"


CANDIDATES = [
    *(Candidate("default", "bias", bias) for bias in (0, 0.1, 0.2)),
    *(Candidate("fast", "bias", bias) for bias in (0, 0.08, 0.12, 0.16, 0.2)),
    *(Candidate("fast", routing, limit) for routing in ("skip", "drop") for limit in (0.5, 0.7)),
    Candidate("int4 dense"),
    Candidate("int3 experts"),
]
PATCHED = Candidate("fast", "drop", 0)  # it changes nothing, and shows what a numpy patch itself costs
FOLLOW_UP_BIASES = 0, 0.1, 0.15, 0.2


@contextmanager
def routed_by(model: Model, candidate: Candidate) -> Iterator[None]:
    """The engine has only the bias. The other ways are patched into the router."""
    exact = Router.choose

    def choose(router: Router, logits: np.ndarray, rows: int, *others: Any) -> tuple[np.ndarray, ...]:
        logits, scores, chosen = exact(router, logits, rows, *others)
        if rows == len(logits) == 1:
            weights = scores[0, chosen[0]]
            kept = (weights >= candidate.strength * weights.mean()) | (np.arange(len(weights)) < ALWAYS_KEPT)
            if candidate.routing == "skip":
                kept |= router.cache.index.cached_or_prefetched(router.layer)[chosen[0]]
            chosen = np.ascontiguousarray(chosen[:, kept])
        return logits, scores, chosen

    model.forget()
    model.cache.set_biases(RouteBias(candidate.strength if candidate.routing == "bias" else 0))
    with mock.patch.object(Router, "choose", exact if candidate.routing == "bias" else choose):
        yield


def in_turns(model: Model, ids: list[int], follow_up: int) -> Iterator[tuple[int, np.ndarray]]:
    """After the prompt, answers of 22 tokens and follow-ups take turns. Yields positions and their logits."""
    for start in range(PROMPT, len(ids) - 22, 22 + follow_up):
        yield from enumerate(model.forced_logits(ids[:start], ids[start : start + 22]), start - 1)


def quality(work: Path) -> dict[str, float]:
    """KL from float32, by decode with 288 slots, on prose and code that no final figure is scored on."""

    def granite(name: str, source: Path, **options: Any) -> Path:
        folder = work / f"granite {name}"
        return folder if (folder / "manifest.json").exists() else laguna_lab.convert(source, folder, **options)

    checkpoint, kl = checkpoint_of("granite"), {}
    with laguna_lab.load(granite("f32", checkpoint, experts="f32", dense="f32"), profile=False) as exact:
        texts = map(exact.require_tokenizer().encode, tuning_texts())
        windows = [ids[at : at + WINDOW] for ids in texts for at in (0, 512)]
        expected = [[np.float32(log_softmax(row)) for row in exact.logits(ids)] for ids in windows]

    def score(name: str, rows_by_window: Any) -> None:
        pairs = ((want[t], row) for want, rows in zip(expected, rows_by_window, strict=True) for t, row in rows)
        kl[name] = float(np.mean([divergence(want, log_softmax(row)) for want, row in pairs]))
        print(f"{name}: KL {kl[name]:.4f}", flush=True)

    for name, options in WEIGHTS.items():
        source = work / "granite default" if options and "experts" not in options else checkpoint
        folder = granite(name, source, calibrate="experts" in options, **options)
        with laguna_lab.load(folder, expert_slots=288, profile=False) as model:
            for candidate in (each for each in CANDIDATES if each.weights == name):
                with routed_by(model, candidate):
                    answers = (model.forced_logits(ids[:PROMPT], ids[PROMPT:]) for ids in windows)
                    score(str(candidate), (enumerate(rows, PROMPT - 1) for rows in answers))
            # 10 tokens make as many picks for each of Granite's experts as 64 do for each of S's.
            for bias in FOLLOW_UP_BIASES if name == "fast" else ():
                model.cache.set_biases(RouteBias(FAST_BIAS.decode, bias))
                score(f"follow-up {bias:g}", (in_turns(model, ids, 10) for ids in windows))
    return kl


def speed(work: Path, rounds: int) -> dict[str, list[float]]:
    """Each round's seconds for a decoded token, or for a follow-up of 64."""
    spec = shape_spec("laguna-s", 48 // CUT)
    spec, models, seconds = replace(spec, vocab_size=spec.vocab_size // CUT), {}, dict[str, list[float]]()
    random = np.random.default_rng(0)
    with ExitStack() as stack:
        for name, options in WEIGHTS.items():
            if not (folder := work / f"laguna-s {name}").exists():
                if options:
                    laguna_lab.convert(work / "laguna-s default", folder, **options)
                else:
                    synthesize(spec, "laguna-s", [folder], AS_FOUND, 0)
            whole = make_plan(shape_manifest("laguna-s", Choice(**options)), 20 * 10**9)
            slots = whole.slots(0) * len(spec.moe_layers) // len(whole.records)
            models[name] = stack.enter_context(laguna_lab.load(folder, ram="6GB", expert_slots=slots, profile=False))

        for _ in range(1 + rounds):  # the first fills the caches
            ids = random.integers(spec.vocab_size, size=96).tolist()
            for number in random.permutation(len(candidates := [*CANDIDATES, PATCHED])):
                with routed_by(model := models[candidates[number].weights], candidates[number]):
                    rows = model.forced_logits([0], random.integers(spec.vocab_size, size=24).tolist())
                    list(islice(rows, 5))
                    before = model.stats
                    list(rows)
                    seconds.setdefault(str(candidates[number]), []).append(1 / (model.stats - before).decode_tok_s)
            for bias in random.permutation(FOLLOW_UP_BIASES).tolist():
                (model := models["fast"]).cache.set_biases(RouteBias(FAST_BIAS.decode, bias))
                list(model.forced_logits(ids[:1], ids[1:16]))
                before = model.stats
                next(model.forced_logits(ids[:80]))
                seconds.setdefault(f"follow-up {bias:g}", []).append((model.stats - before).prefill_seconds)
                ids = random.integers(spec.vocab_size, size=96).tolist()
    return {name: each[1:] for name, each in seconds.items()}


def plot(kl: dict[str, float], seconds: dict[str, list[float]], path: Path) -> None:
    patch_cost, gains = np.divide(seconds[str(PATCHED)], seconds[str(Candidate("fast"))]), {}
    print("| Candidate | Granite's KL | Speed of S |\n|---|---|---|")
    for each in CANDIDATES:
        pair = seconds[str(CANDIDATES[0])], np.divide(seconds[str(each)], 1 if each.routing == "bias" else patch_cost)
        gains[each] = np.exp(np.log(np.divide(*pair)).mean())
        print(f"| {each} | {kl[str(each)]:.3f} | {ratio(*pair)} |")
    for name in (f"follow-up {bias:g}" for bias in FOLLOW_UP_BIASES):
        print(f"| {name} | {kl[name]:.3f} | {ratio(seconds['follow-up 0'], seconds[name])} |")

    x, y = "Granite's KL from float32, on the tuning texts", "Synthetic Laguna S: decode speed over the default's"
    figure, axes = new_plot("Speed against quality. Numbers are the bias, or the limit of a weak expert", x, y, "", 5)
    curves = {
        "Default weights, route bias": ("default", "bias", GREY, "o-"),
        "Fast weights, route bias": ("fast", "bias", BLUE, "o-"),
        "Fast weights, weak misses skipped": ("fast", "skip", GREEN, "s--"),
        "Fast weights, all weak experts dropped": ("fast", "drop", ORANGE, "^--"),
        "All dense weights at int4": ("int4 dense", "bias", RED, "D"),
        "Fast weights, and experts at int3": ("int3 experts", "bias", "black", "X"),
    }
    for label, (weights, routing, colour, style) in curves.items():
        own = [each for each in CANDIDATES if each[:2] == (weights, routing)]
        axes.plot([kl[str(each)] for each in own], [gains[each] for each in own], style, color=colour, label=label)
        for each in (each for each in own if each.strength):
            shipped = " (--fast)" * (each == Candidate("fast", "bias", FAST_BIAS.decode))
            label, point = f"{each.strength:g}{shipped}", (kl[str(each)], gains[each])
            axes.annotate(label, point, (-4, 6), textcoords="offset points", ha="right", fontsize=8)
    axes.axvline(BUDGET, color=GREY, linewidth=1, linestyle=":", label="The budget")
    axes.xaxis.set_major_locator(AutoLocator())
    axes.legend(frameon=False, loc="lower right", fontsize=9)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=["quality", "speed", "plot"])
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    logging.getLogger("laguna_lab.model").setLevel(logging.ERROR)  # it would report each patch
    kl, seconds = args.work / "kl.json", args.work / "seconds.json"
    args.work.mkdir(exist_ok=True)
    if "quality" in args.parts:
        kl.write_text(json.dumps(quality(args.work)))
    if "speed" in args.parts:
        seconds.write_text(json.dumps(speed(args.work, args.rounds)))
    if "plot" in args.parts:
        plot(json.loads(kl.read_text()), json.loads(seconds.read_text()), args.work / "frontier.png")


if __name__ == "__main__":
    main()
