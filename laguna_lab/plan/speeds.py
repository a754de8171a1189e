"""Measures the machine: its disk, its memory and its arithmetic. Each takes about a second."""

import itertools
import math
import os
import random
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.experts.reader import THREADS
from laguna_lab.kernels.formats.activations import quantize_rows
from laguna_lab.kernels.formats.tiles import Layout
from laguna_lab.kernels.jit import using_threads
from laguna_lab.kernels.ops.attention import attend, empty_cache
from laguna_lab.kernels.ops.matmul import Groups, matmul, multiply_groups
from laguna_lab.kernels.runtime.spans import one_span
from laguna_lab.stats import Speeds
from laguna_lab.system.available import available_memory
from laguna_lab.system.cores import SpareCores
from laguna_lab.system.direct_io import DiskFile
from laguna_lab.system.memory import mapped_zeros
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.expert_files import ExpertFiles
from laguna_lab.weights.container.writer import write_file
from .budget import Plan
from .forecast import Forecast

DISK_SECONDS = 1.0
TRIAL_FILE_BYTES = 512 << 20
ROUNDS, TURN_SECONDS = 7, 0.004  # a shorter trial is repeated within its turn
BUSY_CORES = 0.5  # the machine is busy if other programs leave this much less than a core for each thread

K = TypeVar("K")


class Trial(NamedTuple):
    """Work to time, and its amount in bytes or in multiply-adds."""

    amount: int
    work: Callable[[], object]


class Speedometer:
    """A callable that gives a loaded model's disk and memory speeds, measured on its first call.

    It does not keep the model's weights alive.
    """

    def __init__(self, container: Container | None, dense: np.ndarray | None, threads: int, direct: bool) -> None:
        self._container, self._threads, self._direct = container, threads, direct
        # The dense weights are scanned while they live, so that measuring takes no more memory.
        self._dense = None if dense is None else weakref.ref(dense.base)
        self._speeds: Speeds | None = None

    def __call__(self) -> Speeds:
        if self._speeds is None:
            container, block = self._container, self._dense() if self._dense else None
            if block is None:
                block = filled_memory(min(container.manifest.dense_bytes if container else 1 << 28, 1 << 28))
            disk = disk_speed(container, self._direct) if container and container.manifest.records else 0.0
            self._speeds = Speeds(disk, memory_speed(block, self._threads))
        return self._speeds


def disk_speed(container: Container, direct: bool = True) -> float:
    """Bytes per second, reading a container's own experts in random order."""
    records, moes = container.manifest.records, container.manifest.moe_layers
    sizes = {(layer, expert): records[layer].nbytes for layer, moe in moes.items() for expert in range(moe.experts)}
    with closing(ExpertFiles(container, direct, check=False)) as files:
        return _read_speed(files.read, sizes, THREADS * files.most_copies)


def folder_speed(folder: Path, size: int) -> float:
    """Like `disk_speed`, for a model that is not converted yet: on a temporary file with records of `size` bytes."""
    count = max(TRIAL_FILE_BYTES // size, 1)
    try:
        with tempfile.TemporaryDirectory(prefix=".laguna-lab-", dir=folder) as trial:
            write_file(path := Path(trial, "speed"), itertools.repeat(os.urandom(size), count))
            with closing(DiskFile(path)) as file:
                return _read_speed(file.read, {number * size: size for number in range(count)}, THREADS)
    except OSError as error:
        raise LagunaError(f"Cannot measure the disk of {folder}: {error.strerror}. Give --disk-speed.") from error


def _read_speed(read: Callable[[K, np.ndarray], object], sizes: dict[K, int], threads: int) -> float:
    """`read(place, buffer)` fills a buffer. `sizes` has the bytes at each place."""
    places = itertools.cycle(random.sample(list(sizes), len(sizes)))
    slots = mapped_zeros((threads, max(sizes.values())))
    slots[:] = 1  # so that page faults are not timed
    began = time.perf_counter()

    def work(slot: np.ndarray) -> int:
        total = 0
        for place in itertools.islice(places, 2 * len(sizes)):  # a tiny model need not take the whole time
            read(place, slot[: sizes[place]])
            total += sizes[place]
            if time.perf_counter() - began > DISK_SECONDS:
                break
        return total

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, slots)) / (time.perf_counter() - began)


def memory_speed(block: np.ndarray, threads: int) -> float:
    """Bytes per second over uint8 `block`."""
    return max(best_speeds(_memory_trials(block, threads), threads).values())


def measure_forecast(plan: Plan, disk: float, other_formats: Iterable[str], threads: int) -> tuple[Forecast, bool]:
    """A forecast from this processor's speeds, and whether other programs competed for the cores meanwhile.

    Decode is measured for `other_formats` too, so that they can be compared with the model's own.
    """
    formats, kv = plan.manifest.formats, plan.kv
    block = filled_memory(min(1 << 29, available_memory() // 4 + 4096))
    x = np.random.default_rng(0).standard_normal((256, 2048), np.float32)
    trials = {("memory", way): trial for way, trial in _memory_trials(block, threads).items()}
    trials |= {("products", name): _product_trial(name, x) for name in formats}
    trials |= {("one token", name): _one_token_trial(name, threads) for name in formats.union(other_formats)}
    trials["attention", kv] = _attention_trial(kv)
    spare_cores = SpareCores()
    speeds = best_speeds(trials, threads)

    def of(kind: str) -> dict[str, float]:
        return {name: speed for (each, name), speed in speeds.items() if each == kind}

    forecast = Forecast(
        plan, disk, max(of("memory").values()), of("products"), speeds["attention", kv], of("one token")
    )
    return forecast, spare_cores.since_start() < threads - BUSY_CORES


def best_speeds(trials: Mapping[K, Trial], threads: int) -> dict[K, float]:
    """Each trial's best speed. Trials are interleaved, so that load from other programs slows all of them alike."""
    least = dict.fromkeys(trials, math.inf)
    for _, (name, trial) in itertools.product(range(ROUNDS), trials.items()):
        with using_threads(threads):
            began = turn_began = time.perf_counter()
            while began - turn_began < TURN_SECONDS:
                trial.work()
                ended = time.perf_counter()
                least[name], began = min(least[name], ended - began), ended
    return {name: trial.amount / least[name] for name, trial in trials.items()}


def _memory_trials(block: np.ndarray, threads: int) -> dict[str, Trial]:
    """Trials of memory bandwidth, in bytes: a plain scan, and the one-token matmul.

    The bandwidth limit is the fastest of them, and which that is depends on the CPU. On Zen 3 it is the int4 matmul.
    """
    block, x = block[: 1 << 30], np.ones((1, 4096), np.float32)
    parts, pool = np.array_split(block, threads), ThreadPoolExecutor(threads)  # its threads end when it is dropped
    trials = {"scan": Trial(len(block), lambda: list(pool.map(np.max, parts)))}
    for precision in ("int4", "int8"):
        if rows := len(block) // Layout(16, 4096, precision).nbytes * 16:
            layout = Layout(rows, 4096, precision)
            trials[precision] = Trial(layout.nbytes, partial(matmul, block, layout, x))
    return trials


def filled_memory(nbytes: int) -> np.ndarray:
    """For `memory_speed`. Pages that were never written are all one page of zeros, which the CPU would cache."""
    block = mapped_zeros((nbytes,))
    block[:] = 0x31
    return block


def _product_trial(precision: str, x: np.ndarray) -> Trial:
    """Multiply-adds, on a batch of tokens [T, 2048]."""
    layout = Layout(2048, 2048, precision)
    tiles = np.full(layout.nbytes, 0x31, np.uint8)
    return Trial(layout.rows * x.size, partial(matmul, tiles, layout, x))


def _one_token_trial(precision: str, threads: int) -> Trial:
    """Multiply-adds for one token, on weights that stay in the CPU's cache: decode's speed if memory were free."""
    layout, x = Layout(128, 2048, precision), np.ones((1, 2048), np.float32)
    tiles, turns = np.full(layout.nbytes, 0x31, np.uint8), np.arange(64 * threads + 1)  # one matrix, again and again
    zeros, out = np.zeros_like(turns[1:]), np.empty((len(turns), layout.rows), np.float32)
    with using_threads(threads):
        groups, inputs = Groups(zeros, turns, zeros, turns[1:]), quantize_rows(x, layout.code_columns)
    work = partial(multiply_groups, tiles, 0, layout, groups, inputs, out)
    return Trial(len(zeros) * layout.rows * layout.columns, work)


def _attention_trial(kv: str) -> Trial:
    """Multiply-adds of attention: 64 tokens of 32 heads against 2,048 keys and values."""
    qkv, cache = np.ones((64, 48, 128), np.float32), empty_cache(8, 128, 2048 + 64, kv)
    return Trial(64 * 32 * 2048 * 2 * 128, lambda: attend(qkv, one_span(cache, 2048, 64), 8, None, 0.1))
