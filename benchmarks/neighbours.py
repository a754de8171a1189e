"""A server with the default `ram`, whose neighbours take the free memory. It fails unless every answer is the same.

systemd-run --scope -p MemoryMax=2G -p MemorySwapMax=0 python benchmarks/neighbours.py granite

Run it in a cgroup with a memory limit, as above, or it takes the whole machine's memory. The neighbour is this process.
"""

import argparse
import json
import time
import urllib.request

import numpy as np
import psutil
from serving import server

from laguna_lab.system.available import available_memory
from laguna_lab.system.memory import mapped_zeros

LEFT_BYTES = 150_000_000  # that the neighbour leaves free
STEP_BYTES = 50_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    args = parser.parse_args()
    taken: list[np.ndarray] = []
    answers: set[str] = set()

    def take_all_that_is_free() -> None:
        for _ in range((available_memory() - LEFT_BYTES) // STEP_BYTES):
            taken.append(mapped_zeros((STEP_BYTES,)))
            taken[-1][:] = 1

    def report(when: str) -> None:
        sizes = psutil.Process(pid).memory_info().rss, len(taken) * STEP_BYTES, available_memory()
        print("{}: server {:.2f} GB, neighbour {:.2f} GB, free {:.2f} GB".format(when, *np.divide(sizes, 1e9)))

    def ask() -> None:
        body = {"prompt": "".join(f"{n} times {n} is {n * n}. " for n in range(30)), "max_tokens": 24, "temperature": 0}
        began = time.perf_counter()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode()) as response:
            answers.add(json.load(response)["choices"][0]["text"])
        report(f"Answered in {time.perf_counter() - began:.1f} s")

    with server(args.model, "--no-profile") as (port, pid):
        report("Loaded")
        for _ in range(2):  # first while the cache is empty, and then while it is full
            take_all_that_is_free()
            time.sleep(1)
            report("The neighbour has taken the free memory")
            ask()
            taken.clear()
            time.sleep(1)
            ask()
    if len(answers) != 1:
        raise SystemExit(f"The answers differ: {answers}")


if __name__ == "__main__":
    main()
