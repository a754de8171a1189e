"""Decode inside `lab.record` or `lab.timeline` over plain decode, on the prompts of mtp.py.

python benchmarks/lab_speed.py [--timeline] [--model nano-mtp] [--expert-slots N] [--rounds 20]
python benchmarks/lab_speed.py --dask    # instead, checks that a sweep on a Dask cluster gives the same rows
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from mtp import NEW_TOKENS, answer, code_prompts
from ratios import order, ratio

import laguna_lab
from laguna_lab import lab


def recording_speed(
    model: laguna_lab.Model, blocks: list[list[list[int]]], rounds: int, record: Callable[..., AbstractContextManager]
) -> None:
    """The two ways take turns at each block of prompts. The whole block includes building the trace or the file."""
    seconds = np.zeros(((1 + rounds) * len(blocks), 2, 2))  # [turn, plain or recorded, decode alone or whole block]
    for turn, prompts in enumerate(blocks * (1 + rounds)):  # the first round compiles, and warms the cache
        answers = []
        for recorded in order(sum(divmod(turn, len(blocks)))):
            began = time.perf_counter()
            with record(model) if recorded else nullcontext():
                runs = [answer(model, prompt, temperature=0, speculate=False) for prompt in prompts]
            seconds[turn, recorded] = sum(run.seconds for run in runs), time.perf_counter() - began
            answers.append([run.answer for run in runs])
        if answers[0] != answers[1]:
            sys.exit("Recording changed the output.")
    tokens = len(blocks[0]) * (NEW_TOKENS - 1)
    for name, (plain, traced) in zip(("Decode alone", "The whole block"), seconds[len(blocks) :].T, strict=True):
        speeds = f"{tokens / plain.mean():,.0f} tokens/s plain, {tokens / traced.mean():,.0f} recorded"
        print(f"{name}: {speeds}: {ratio(plain, traced)} of the speed")


def sweep_on_dask() -> None:
    from distributed import Client, LocalCluster

    grid = "granite-test", ["ema", "s3-fifo", "static:granite-train"], [192, 384]
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        spread = lab.sweep(*grid, executor=client.get_executor())
    if spread != lab.sweep(*grid):
        sys.exit("A sweep on Dask gave other results.")
    print(f"A sweep on a local Dask cluster gave the same {len(spread)} rows.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--timeline", action="store_true")
    parser.add_argument("--model", default="nano-mtp")
    parser.add_argument("--expert-slots", type=int)
    parser.add_argument("--rounds", type=int, default=20, choices=range(2, 101), metavar="N")
    parser.add_argument("--dask", action="store_true")
    args = parser.parse_args()
    if args.dask:
        return sweep_on_dask()
    with (
        laguna_lab.load(args.model, expert_slots=args.expert_slots, profile=False) as model,
        tempfile.TemporaryDirectory() as folder,
    ):
        prompts = code_prompts(model)
        if args.timeline:  # its cost is small, and only many short turns make the interval narrower than that
            timeline = partial(lab.timeline, path=Path(folder, "run.json"))
            recording_speed(model, [[prompt[-16:]] for prompt in prompts], args.rounds, timeline)
        else:
            recording_speed(model, [prompts], args.rounds, lab.record)


if __name__ == "__main__":
    main()
