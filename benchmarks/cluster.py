"""A split by layers: the cost of a hop, the gain of pipelining, and a forecast. docs/cluster.md has the method.

python benchmarks/cluster.py WORK_FOLDER ROUTING_TRACE        # beside a running Ray cluster

It fails if a stage outgrows its budget, or changes a bit of the logits.
"""

import argparse
import hashlib
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import laguna_lab
from laguna_lab import Model, lab
from laguna_lab.lab.bench import feed
from laguna_lab.lab.intervals import confidence_interval
from laguna_lab.plan.budget import Plan, make_plan
from laguna_lab.plan.forecast import Forecast
from laguna_lab.plan.split import plan_split, split_layers
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import shape_manifest
from laguna_lab.weights.container.synth import synthesize

DEPTH = 2048  # tokens of context, in the forecast
DISK, MEMORY = 3e9, 40e9  # bytes a second, of the forecast's machines
WIRE, ROUND_TRIP = 110e6, 0.0005  # gigabit Ethernet, in bytes a second and in seconds


def random_tokens(model: Model, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(model.vocab_size, size=count).tolist()


def hop_seconds(folder: Path, rounds: int) -> dict[int, float]:
    """By the number of stages: the part of a token's time in which no stage is at work."""
    idle = {}
    for stages in (1, 2, 4):
        with laguna_lab.load(folder, cluster="auto", stages=stages, ram="3GB", threads=1, profile=False) as model:
            runs = []
            for seed in range(rounds):
                tokens = random_tokens(model, 33, seed)
                next(steps := model.forced_logits(tokens[:1], tokens[1:]))
                before, busy = model.stats, sum(stage.busy_seconds for stage in model.stages)
                count = len(list(steps))
                busy = sum(stage.busy_seconds for stage in model.stages) - busy
                runs.append(((model.stats - before).decode_seconds - busy) / count)
        idle[stages], low, high = confidence_interval(np.array(runs))
        print(f"{stages} stages: {1e3 * idle[stages]:.2f} ms a token between stages ({1e3 * low:.2f}-{1e3 * high:.2f})")
    return idle


def pipelining(rounds: int) -> None:
    """Granite on two stages of one thread, which stand for two machines, against one of those machines."""

    def prefill(model: Model, seed: int) -> None:
        feed(model, random_tokens(model, 2048, seed), 2048)

    def answers(count: int) -> Callable[[Model, int], None]:
        def decode(model: Model, seed: int) -> None:
            with ThreadPoolExecutor(count) as pool:
                prompts = [random_tokens(model, 49, 10 * seed + number) for number in range(count)]
                list(pool.map(lambda tokens: list(model.forced_logits(tokens[:1], tokens[1:])), prompts))

        return decode

    works = {"a prefill of 2,048": prefill, "one answer": answers(1), "two answers": answers(2), "four": answers(4)}
    with (
        laguna_lab.load("granite", threads=1, ram="3GB", profile=False) as one,
        laguna_lab.load("granite", cluster="auto", stages=2, threads=1, ram="3GB", profile=False) as two,
    ):
        for model in (one, two):
            model.cache.read_all_if_they_fit()
        for name, work in works.items():
            seconds: dict[Model, list[float]] = {one: [], two: []}
            for seed in range(rounds):
                for model in (one, two) if seed % 2 else (two, one):
                    began = time.perf_counter()
                    work(model, seed)
                    seconds[model].append(time.perf_counter() - began)
            ratio, low, high = np.exp(confidence_interval(np.log(np.divide(seconds[one], seconds[two]))))
            alone = statistics.median(seconds[one])
            print(
                f"{name}: {alone:.2f} s in one process; two stages are {ratio:.2f} times as fast ({low:.2f}-{high:.2f})"
            )


def check_memory_and_bits(folder: Path) -> None:
    """Every stage streams, through a long prompt and an answer."""

    def digest(model: Model) -> str:
        tokens = random_tokens(model, 4096 + 64, 0)
        return hashlib.sha256(np.array(list(model.forced_logits(tokens[:4096], tokens[4096:]))).data).hexdigest()

    with laguna_lab.load(folder, profile=False) as model:
        expected = digest(model)
    for stages in (2, 3):
        with laguna_lab.load(folder, cluster="auto", stages=stages, ram="2.2GB", profile=False) as model:
            same = digest(model) == expected
            peaks = ", ".join(f"{stage.peak_rss_bytes / 1e9:.2f}" for stage in model.stages)
            print(f"{stages} stages of 2.2 GB peak at {peaks} GB, with {model.expert_slots} of 1,024 experts cached")
            if not same or any(stage.peak_rss_bytes > stage.ram for stage in model.stages):
                sys.exit("A stage outgrew its budget." if same else "The logits differ from those of one process.")


def hit_rate(trace: lab.Trace, plan: Plan) -> float:
    """Of a cache that holds the same share of the trace's experts, in the same layers. The first half only warms it."""
    layers, share = plan.manifest.layers, plan.slots(DEPTH) / sum(plan.streamed.values())
    kept = (trace["layer"] >= layers.start) & (trace["layer"] < layers.stop)
    columns = {name: trace[name][kept] for name in ("layer", "first_token", "token_count", "pick_count", "prefill")}
    columns |= {
        "guess_count": trace["guess_count"][kept],
        "experts": trace["experts"][kept.repeat(trace["pick_count"])],
    }
    part = lab.Trace(trace.name, trace.shape, columns | {"tokens": trace["tokens"]})
    replay = lab.simulate(part, "due", round(share * len(part.layers) * trace.shape[1]))
    counted = ~part["prefill"] & (np.arange(len(part)) >= len(part) // 2)
    hits, misses = replay.event_hits[counted].sum(), replay.event_misses[counted].sum()
    return 1.0 if share == 1 else float(hits / (hits + misses))


def forecast(trace: lab.Trace, idle: dict[int, float]) -> None:
    manifest = shape_manifest("laguna-s")
    spec = manifest.spec
    for ram in (8 * 10**9, 20 * 10**9):
        whole = make_plan(manifest, ram)
        for count in (1, 2, 4):
            plans = (
                plan_split(manifest, split_layers(manifest, [1] * count), [ram] * count).stages
                if count > 1
                else [whole]
            )
            hits = np.average([hit_rate(trace, plan) for plan in plans], weights=[len(plan.records) for plan in plans])
            # A stage elsewhere gets a residual and gives one, through the driver; the last gives logits, when asked.
            wire = (
                (count - 1) * (ROUND_TRIP + 8 * spec.hidden_size / WIRE) + 2 * ROUND_TRIP + 4 * spec.vocab_size / WIRE
            )
            hops = idle[count] + wire if count > 1 else 0.0
            slow, fast = (
                1 / (1 / each + hops) for each in Forecast(whole, DISK, MEMORY, {}, 0).decode_tok_s(hits, DEPTH)
            )
            cached = sum(plan.slots(DEPTH) for plan in plans) / whole.most_slots
            print(
                f"Forecast for {count} x {ram / 1e9:.0f} GB: {cached:.0%} cached, {hits:.0%} hits, "
                f"{1e3 * hops:.0f} ms of hops, {slow:.1f} to {fast:.1f} tokens/s"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for five synthetic layers of Laguna S, which are kept")
    parser.add_argument("trace", help="real routing of 48 layers, for the forecast")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not (folder := args.work / "laguna-s-5").exists():
        synthesize(shape_spec("laguna-s", 5), "laguna-s, 5 layers", [folder], Choice(), 0)
    idle = hop_seconds(folder, 2 * args.rounds)
    pipelining(args.rounds)
    check_memory_and_bits(folder)
    forecast(lab.read_trace(args.trace), idle)


if __name__ == "__main__":
    main()
