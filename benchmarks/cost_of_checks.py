"""What checking the weights costs: this version against another, each in a new process for every round.

python benchmarks/cost_of_checks.py OTHER_VENV MODEL --ram 6GB

Both read the same files, so MODEL must be one that the other version wrote. An expert is hashed on its first read, so
decode is timed twice: from an empty cache, when most reads are first reads, and again after a prompt.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import laguna_lab
from laguna_lab.lab.intervals import confidence_interval

PROMPT_TOKENS, NEW_TOKENS = 256, 48


def work(name: str, ram: str, seed: int, started: float) -> None:
    """Print the seconds of each phase. `started` is when this process was asked for."""
    ids = np.random.default_rng(seed).integers(20, 20_000, 1 + PROMPT_TOKENS + 2 * NEW_TOKENS)
    first, early, prompt, late = (part.tolist() for part in np.split(ids, np.cumsum([1, NEW_TOKENS, PROMPT_TOKENS])))
    times = [started]
    with laguna_lab.load(name, ram=ram, profile=False) as model:
        for question, answer in (first, early), (prompt, late):
            logits = model.forced_logits(question, answer)
            next(logits)
            times.append(time.time())
            list(logits)
            times.append(time.time())
    phases = "Start to first token", "Decode from an empty cache", "Prefill", "Decode after that prompt"
    print(json.dumps(dict(zip(phases, np.diff(times).tolist(), strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a virtual environment in which the other version is installed")
    parser.add_argument("model")
    parser.add_argument("--ram", required=True)
    parser.add_argument("--rounds", type=int, default=16)
    args = parser.parse_args()
    pythons, results = (args.other / "bin" / "python", sys.executable), list[list[dict[str, float]]]([[], []])
    for number in range(args.rounds + 1):  # the first compiles kernels and checks an older container, and is left out
        for side in (0, 1) if number % 2 else (1, 0):
            command = [pythons[side], __file__, "--work", args.model, args.ram, number, time.time()]
            results[side].append(json.loads(subprocess.check_output(list(map(str, command)))))
        print(number, *(np.round(list(each[-1].values()), 2) for each in results), file=sys.stderr, flush=True)
    for phase in results[0][0]:
        other, ours = np.log([[seconds[phase] for seconds in each[1:]] for each in results])
        ratio, low, high = np.exp(confidence_interval(ours - other))
        seconds = f"{np.exp(other.mean()):.2f} s there, {np.exp(ours.mean()):.2f} s here"
        print(f"{phase}: {seconds}: {ratio:.3f} of the time ({low:.3f}-{high:.3f})")


if __name__ == "__main__":
    work(sys.argv[2], sys.argv[3], int(sys.argv[4]), float(sys.argv[5])) if sys.argv[1:2] == ["--work"] else main()
