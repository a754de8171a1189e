"""Where a decoded token's time goes, with all experts in memory, and what that forecasts for more cores. x86 only.

python benchmarks/decode_profile.py MODEL [DEPTH]

A step that reads the clock is recorded after each of the graph's own. The serial part is what more cores cannot
shorten: all that happens outside the graph, and its steps of a single task.
"""

import sys
import time
from collections import Counter
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

import laguna_lab
from laguna_lab.kernels import isa
from laguna_lab.kernels.runtime import graph, steps
from laguna_lab.lab.provenance import machine

TOKENS = 200
MACHINES = (8, 60e9), (16, 80e9), (16, 200e9)  # cores, and the bytes a second that their memory delivers
cycles = np.zeros(1 << 16, np.int64)  # the latest reading; then each step's total
names: list[tuple[str, bool]] = []  # of each step, and whether it is serial


@intrinsic
def _now(_: Any) -> Any:
    return types.int64(), lambda context, builder, *_: isa.call(builder, "llvm.readcyclecounter", isa.I64)


def _clock(task: int, tasks: int, cycles: np.ndarray, number: int) -> None:
    now = _now()
    cycles[number] += now - cycles[0]
    cycles[0] = now


class Stopwatch:
    """Times the steps of the graphs that are recorded from now on."""

    def __init__(self) -> None:
        self.in_graph = 0.0  # seconds
        clock, call, run = steps.Step(_clock, ()), steps.Step.__call__, graph.Graph.run

        def timed_call(step: steps.Step, tasks: int, *arguments: Any) -> None:
            if not (recorded := graph.RECORDING.get()):
                return call(step, tasks, *arguments)
            if not recorded.steps:
                names.clear()
                call(clock, 1, cycles, len(cycles) - 1)
            call(step, tasks, *arguments)
            name = step.kernel.__qualname__.strip("_")
            names.append((f"{name}: experts" if name == "multiply" and len(arguments[3]) > 1 else name, tasks == 1))
            call(clock, 1, cycles, len(names))

        def timed_run(recorded: graph.Graph, first: int, end: int) -> int:
            began, stop = time.perf_counter(), run(recorded, first, end)
            self.in_graph += time.perf_counter() - began
            return stop

        steps.Step.__call__, graph.Graph.run = timed_call, timed_run  # type: ignore


def main(name: str, depth: int) -> None:
    watch = Stopwatch()
    with laguna_lab.load(name, profile=False) as model:
        model.cache.read_all_if_they_fit()
        tokens = np.random.default_rng(0).integers(model.vocab_size, size=depth + 3 + TOKENS).tolist()
        logits = model.forced_logits(tokens[: depth + 1], tokens[depth + 1 :])
        for _ in range(3):
            next(logits)
        cycles[1:], watch.in_graph, before, began = 0, 0, model.stats, time.perf_counter()
        for _ in logits:
            pass
        whole, run, threads = (time.perf_counter() - began) / TOKENS, model.stats - before, model.threads
        memory_speed = run.speeds().memory

    seconds = cycles[1 : len(names) + 1] / cycles[1 : len(names) + 1].sum() * watch.in_graph / TOKENS
    parts: Any = Counter()
    for key, each in zip(names, seconds, strict=True):
        parts[key] += each
    parts["Python", True] = whole - sum(parts.values())
    print(f"{machine()}; {threads} threads; {len(names)} steps")
    for (part, is_serial), each in parts.most_common():
        print(f"{1e3 * each:7.3f} ms  {part}{' (serial)' * is_serial}")
    serial, moved = sum(each for key, each in parts.items() if key[1]), run.decode_memory_bytes / TOKENS
    print(f"All: {1e3 * whole:.2f} ms, {1e3 * serial:.2f} of it serial. The limit is {1e3 * moved / memory_speed:.2f}")
    for cores, speed in MACHINES:
        forecast = 1 / (serial + max((whole - serial) * threads / cores, moved / speed))
        print(f"Forecast for {cores} such cores and {speed / 1e9:.0f} GB/s: {forecast:.0f} tokens/s")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 512)
