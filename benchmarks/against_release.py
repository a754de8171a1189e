"""One request alone, in this version and in an earlier one: tokens/s in Python and served, and Python calls a token.

python benchmarks/against_release.py RELEASE_VENV MODEL

Both stay loaded, and take turns. This file also runs under the release's Python, so it uses only the released API.
"""

import argparse
import json
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType

import numpy as np
from serving import server

import laguna_lab
from laguna_lab.lab.live import confidence_interval

PROMPT_TOKENS, NEW_TOKENS = 256, 128
Speeds = dict[str, float]


def prompt(number: int) -> list[int]:
    """Each round has its own, so that no prefix is reused."""
    return np.random.default_rng(number).integers(20, 500, PROMPT_TOKENS).tolist()


def work(name: str) -> None:
    """Answer each line of standard input, a round's number, with its speeds; and "calls" with those of a token."""
    with laguna_lab.load(name, profile=False) as model:
        for line in sys.stdin:
            counting = line.strip() == "calls"
            tokens = model.generate(prompt(0 if counting else int(line)), max_tokens=NEW_TOKENS + 1, stop_ids=[])
            began = time.perf_counter()
            next(tokens)
            first = time.perf_counter()
            if counting:
                figures = count_calls(partial(list, tokens))
            else:
                decode = len(list(tokens)) / (time.perf_counter() - first)
                figures = {"Prefill": PROMPT_TOKENS / (first - began), "Decode": decode}
            print(json.dumps(figures), flush=True)


def count_calls(decode: Callable[[], list[object]]) -> dict[str, float]:
    """Python frames entered for each token. A call of a kernel is reported as one too, so those are counted apart."""
    from laguna_lab.kernels.jit import KERNELS

    kernels = {(each.__code__.co_filename, each.__name__) for each in KERNELS}
    package, calls = str(Path(laguna_lab.__file__).parent), Counter[str]()

    def count(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            calls["kernels" if (file, function) in kernels else "ours" if package in file else "libraries"] += 1

    sys.setprofile(count)
    tokens = decode()
    sys.setprofile(None)
    return {kind: calls[kind] / len(tokens) for kind in ("ours", "libraries", "kernels")}


def ask(worker: subprocess.Popen[str], line: object) -> Speeds:
    assert worker.stdin
    assert worker.stdout
    print(line, file=worker.stdin, flush=True)
    return dict(json.loads(worker.stdout.readline()))


def post(port: int, number: int) -> Speeds:
    body = {"prompt": f"Chapter {number}. A long story about the sea:\n", "max_tokens": NEW_TOKENS, "seed": number}
    began = time.perf_counter()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode()) as response:
        return {"Served": json.load(response)["usage"]["completion_tokens"] / (time.perf_counter() - began)}


def compare(sides: list[Callable[[int], Speeds]], rounds: int) -> None:
    """`sides` are the release and this version. Two rounds warm the caches, and do not count."""
    results: list[list[Speeds]] = [[], []]
    for number in range(1, rounds + 3):
        for side in (0, 1) if number % 2 else (1, 0):
            results[side].append(sides[side](number))
    for name in results[0][0]:
        old, new = np.log([[speeds[name] for speeds in each[2:]] for each in results])
        ratio, low, high = np.exp(confidence_interval(new - old))
        speeds = f"{np.exp(old.mean()):.1f} tokens/s in the release, {np.exp(new.mean()):.1f} now"
        print(f"{name}: {speeds}: {ratio:.2f}x ({low:.2f}-{high:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a virtual environment in which it is installed")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=16)
    args = parser.parse_args()
    folders = args.release / "bin", Path(sys.executable).parent
    with ExitStack() as stack:
        commands = ([folder / "python", __file__, "--work", args.model] for folder in folders)
        workers = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            for command in commands
        ]
        compare([partial(ask, worker) for worker in workers], args.rounds)
        for name, worker in zip(("in the release", "now"), workers, strict=True):
            print(f"Calls a token, {name}:", ", ".join(f"{n:.0f} {kind}" for kind, n in ask(worker, "calls").items()))
    with ExitStack() as stack:
        servers = (
            server(args.model, "--no-profile", "--no-speculate", program=str(folder / "laguna-lab"))
            for folder in folders
        )
        compare([partial(post, stack.enter_context(each)[0]) for each in servers], args.rounds)


if __name__ == "__main__":
    work(sys.argv[2]) if sys.argv[1:2] == ["--work"] else main()
