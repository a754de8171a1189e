"""The time of a prefill, and of a token that is decoded alone, in this checkout over that in another install.

python benchmarks/against_checkout.py OTHER_VENV MODEL [--ram 6GB] [--rounds 16]    # Granite: 4 rounds take a minute

Each round starts one process of each install, and warms both up. They then take turns on the same prompts, a few tokens
at a time, so that both meet the same noise. Both installs must be able to open MODEL.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import laguna_lab

TURNS, TOKENS_A_TURN = 8, 8
PAUSE_SECONDS = 0.03  # between turns, for the other side's threads to stop spinning and its reads to end


def work(name: str, options: str, prompt_tokens: str) -> None:
    """One side. It runs under either Python, so it uses only the documented API.

    Each line of input is a seed, which starts a new prompt, or null, which decodes further.
    """
    with laguna_lab.load(name, profile=False, **json.loads(options)) as model:
        for seed in map(json.loads, sys.stdin):
            if seed is not None:
                prompt = np.random.default_rng(seed).integers(model.vocab_size, size=int(prompt_tokens)).tolist()
                sampling = {"temperature": 1, "top_k": 0, "seed": seed}  # a synthetic model's greedy answer would loop
                tokens = model.generate(prompt, max_tokens=1 + TURNS * TOKENS_A_TURN, stop_ids=[], **sampling)
            began = time.perf_counter()
            ids = [token.id for token in islice(tokens, TOKENS_A_TURN if seed is None else 1)]
            print(json.dumps({"seconds": time.perf_counter() - began, "ids": ids}), flush=True)


def ask(side: subprocess.Popen[str], seed: int | None) -> dict[str, Any]:
    assert side.stdin
    assert side.stdout
    time.sleep(PAUSE_SECONDS)
    print(json.dumps(seed), file=side.stdin, flush=True)
    if not (line := side.stdout.readline()):
        sys.exit(f"This process failed: {side.args!r}")
    return dict(json.loads(line))


def main() -> None:
    from ratios import order, ratio  # not at the top: it imports internals, which the other install may lack

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="a virtual environment in which the other checkout is installed")
    parser.add_argument("model")
    parser.add_argument("--ram", help="for each of the two processes")
    parser.add_argument("--expert-slots", type=int)
    parser.add_argument("--route-bias", type=float, default=0.0)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=16, choices=range(2, 1001), metavar="N")
    parser.add_argument("--prompts", type=int, default=2, help="that are timed in each round")
    args = parser.parse_args()
    options = json.dumps({"ram": args.ram, "expert_slots": args.expert_slots, "route_bias": args.route_bias})
    pythons = str(args.other / "bin" / "python"), sys.executable
    seconds = np.zeros((args.rounds, 1 + args.prompts, 1 + TURNS, 2))  # [round, prompt, turn, side]; turn 0 prefills
    ids: tuple[list[int], list[int]] = [], []

    for number in range(args.rounds):
        with ExitStack() as stack:
            commands = (
                [python, __file__, "--work", args.model, options, str(args.prompt_tokens)] for python in pythons
            )
            sides = [
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
                for command in commands
            ]
            for prompt, turn in np.ndindex(seconds.shape[1:3]):
                seed = None if turn else number * (1 + args.prompts) + prompt
                for side in order(number + prompt + turn):
                    reply = ask(sides[side], seed)
                    seconds[number, prompt, turn, side] = reply["seconds"]
                    ids[side].extend(reply["ids"])

    warm = seconds[:, 1:]  # a process's first prompt loads the kernels and fills the expert cache
    phases = {
        f"A prefill of {args.prompt_tokens} tokens": warm[:, :, 0].mean(axis=1),
        "A decoded token": warm[:, :, 1:].mean(axis=(1, 2)) / TOKENS_A_TURN,
    }
    for phase, by_round in phases.items():
        there, here = 1e3 * by_round.T
        print(f"{phase}: {there.mean():.3f} ms there, {here.mean():.3f} ms here: {ratio(here, there)} of the time")
    print("Both wrote the same tokens." if ids[0] == ids[1] else "The two wrote different tokens.")


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
