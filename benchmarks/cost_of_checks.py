"""What checking the weights costs: this version against another, on the same files.

python benchmarks/cost_of_checks.py OTHER_VENV MODEL --ram 6GB

MODEL must be one that the other version wrote. An expert is hashed on its first read, so decode is timed twice: from an
empty cache, when most reads are first reads, and again after a prompt. For that, both versions are loaded at once, and
take turns token by token.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import laguna_lab
from laguna_lab.lab.intervals import confidence_interval

PROMPT_TOKENS, NEW_TOKENS = 256, 64
PHASES = {"Decode from an empty cache": NEW_TOKENS, "Prefill": 1, "Decode after that prompt": NEW_TOKENS}  # their turns
PAUSE_SECONDS = 0.03  # between turns, for the other side's threads to stop spinning and its reads to end
TOUCHED_BYTES = 4_000_000_000


def work(name: str, ram: str, seed: int) -> None:
    """Print the seconds of each token. Each but the first waits for a line of input."""
    ids = np.random.default_rng(seed).integers(20, 20_000, 1 + PROMPT_TOKENS + 2 * NEW_TOKENS)
    first, early, prompt, late = (part.tolist() for part in np.split(ids, np.cumsum([1, NEW_TOKENS, PROMPT_TOKENS])))
    with laguna_lab.load(name, ram=ram, profile=False) as model:
        began = time.perf_counter()
        for question, answer in (first, early), (prompt, late):
            for _ in model.forced_logits(question, answer):
                print(time.perf_counter() - began, flush=True)
                if not sys.stdin.readline():
                    return
                began = time.perf_counter()


@contextmanager
def started(python: Path, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    """A process that has loaded the model and made its first token."""
    command, pipe = [str(python), __file__, "--work", *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdout
        float(process.stdout.readline())
        yield process


def seconds_to_start(python: Path, *arguments: object) -> float:
    np.ones(TOUCHED_BYTES, np.uint8)  # a VM's host takes idle pages back, and is slow to return them
    began = time.perf_counter()
    with started(python, *arguments):
        return time.perf_counter() - began


def seconds_of_next_token(process: subprocess.Popen[str]) -> float:
    assert process.stdin
    assert process.stdout
    time.sleep(PAUSE_SECONDS)
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def order(number: int) -> tuple[int, int]:
    return (0, 1) if number % 2 else (1, 0)


def report(phase: str, seconds: np.ndarray) -> None:
    """`seconds` is [rounds, 2]: the other version's, and ours."""
    other, ours = np.log(seconds).T
    ratio, low, high = np.exp(confidence_interval(ours - other))
    means = f"{np.exp(other.mean()):.2f} s there, {np.exp(ours.mean()):.2f} s here"
    print(f"{phase}: {means}: {ratio:.3f} of the time ({low:.3f}-{high:.3f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a virtual environment in which the other version is installed")
    parser.add_argument("model")
    parser.add_argument("--ram", required=True)
    parser.add_argument("--starts", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=12, help="of decode")
    args = parser.parse_args()
    pythons = args.other / "bin" / "python", Path(sys.executable)

    starts = np.zeros((1 + args.starts, 2))  # the first compiles kernels and checks an older container
    for number in range(len(starts)):
        for side in order(number):
            starts[number, side] = seconds_to_start(pythons[side], args.model, args.ram, number)
    report("Start to first token", starts[1:])

    seconds = {phase: np.zeros((args.rounds, 2)) for phase in PHASES}
    for number in range(args.rounds):
        with ExitStack() as stack:
            processes = {
                side: stack.enter_context(started(pythons[side], args.model, args.ram, number))
                for side in order(number)
            }
            for phase, turns in PHASES.items():
                for turn in range(turns):
                    for side in order(number + turn):
                        seconds[phase][number, side] += seconds_of_next_token(processes[side])
    for phase in PHASES if args.rounds else ():
        report(phase, seconds[phase])


if __name__ == "__main__":
    work(sys.argv[2], sys.argv[3], int(sys.argv[4])) if sys.argv[1:2] == ["--work"] else main()
