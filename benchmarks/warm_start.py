"""Seconds from the start of a new process to its first token, with the kernels already compiled.

python benchmarks/warm_start.py [MODEL]
"""

import statistics
import subprocess
import sys
import time


def seconds_to_first_token(model: str) -> float:
    command = ["laguna-lab", "run", model, "The capital of France is", "--max-tokens", "1"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - began
        _, errors = process.communicate()
    if not first or process.returncode:
        sys.exit(f"laguna-lab run failed:\n{errors.decode()}")
    return seconds


if __name__ == "__main__":
    _, *runs = (seconds_to_first_token(sys.argv[1] if sys.argv[1:] else "granite") for _ in range(6))
    print(f"{statistics.median(runs):.2f} s ({min(runs):.2f}-{max(runs):.2f})")
