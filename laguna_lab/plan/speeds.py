"""Measures the machine: its disk, its memory and its arithmetic. Each takes about a second."""

import itertools
import os
import random
import tempfile
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import LagunaError
from ..experts.reader import THREADS
from ..kernels.activations import quantize_rows
from ..kernels.attention import attend, empty_cache
from ..kernels.jit import using_threads
from ..kernels.matmul import Groups, matmul, multiply_groups
from ..kernels.tiles import Layout
from ..stats import Speeds
from ..store.container import Container
from ..store.expert_files import ExpertFiles
from ..store.writer import write_file
from ..system.direct_io import DiskFile
from ..system.memory import mapped_zeros

DISK_SECONDS = 1.0
TRIAL_FILE_BYTES = 512 << 20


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
    manifest, records = container.manifest, container.manifest.records
    keys = [(layer, expert) for layer, moe in manifest.moe_layers.items() for expert in range(moe.experts)]

    def read(number: int, slot: np.ndarray) -> int:
        files.read(keys[number], slot[: (size := records[keys[number][0]].nbytes)])
        return size

    with closing(ExpertFiles(container, direct, check=False)) as files:
        return _read_speed(read, len(keys), max(r.nbytes for r in records.values()), THREADS * files.most_copies)


def folder_speed(folder: Path, size: int) -> float:
    """The same for a model that is not there yet, on a temporary file with records of `size` bytes."""
    count = max(TRIAL_FILE_BYTES // size, 1)
    try:
        with tempfile.TemporaryDirectory(prefix=".laguna-lab-", dir=folder) as trial:
            write_file(path := Path(trial, "speed"), itertools.repeat(os.urandom(size), count))
            with closing(DiskFile(path)) as file:

                def read(number: int, slot: np.ndarray) -> int:
                    file.read(number * size, slot)
                    return size

                return _read_speed(read, count, size, THREADS)
    except OSError as error:
        raise LagunaError(f"Cannot measure the disk of {folder}: {error.strerror}. Give --disk-speed.") from error


def _read_speed(read: Callable[[int, np.ndarray], int], count: int, size: int, threads: int) -> float:
    numbers = itertools.cycle(random.sample(range(count), count))
    slots = mapped_zeros((threads, size))
    slots[:] = 1  # so that page faults are not timed
    began = time.perf_counter()

    def work(slot: np.ndarray) -> int:
        total = 0
        for _ in range(2 * count):  # a tiny model need not take the whole time
            total += read(next(numbers), slot)
            if time.perf_counter() - began > DISK_SECONDS:
                break
        return total

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, slots)) / (time.perf_counter() - began)


def memory_speed(block: np.ndarray, threads: int) -> float:
    """Bytes per second over uint8 `block`: the best of a plain scan and our own one-token products.

    A limit must be the fastest way to read, and which that is depends on the CPU. On Zen 3 it is the product in int4.
    """
    block, x = block[: 1 << 30], np.ones((1, 4096), np.float32)
    parts = np.array_split(block, threads)
    with ThreadPoolExecutor(threads) as pool:
        speed = len(block) / _best_seconds(lambda: list(pool.map(np.max, parts)))
    for precision in ("int4", "int8"):
        if rows := len(block) // Layout(16, 4096, precision).nbytes * 16:
            layout = Layout(rows, 4096, precision)
            with using_threads(threads):
                speed = max(speed, layout.nbytes / _best_seconds(partial(matmul, block, layout, x)))
    return speed


def filled_memory(nbytes: int) -> np.ndarray:
    """For `memory_speed`. Pages that were never written are all one page of zeros, which the CPU would cache."""
    block = mapped_zeros((nbytes,))
    block[:] = 0x31
    return block


def product_speed(precision: str, threads: int) -> float:
    """Multiply-adds per second, on a batch of tokens."""
    x = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    layout = Layout(2048, 2048, precision)
    tiles = np.full(layout.nbytes, 0x31, np.uint8)
    with using_threads(threads):
        return 256 * x.size / _best_seconds(lambda: matmul(tiles, layout, x[:256]))


def one_token_speed(precision: str, threads: int) -> float:
    """The same for one token, on weights that stay in the CPU's cache: what decode would do if memory cost nothing."""
    layout, x = Layout(128, 2048, precision), np.ones((1, 2048), np.float32)
    tiles, turns = np.full(layout.nbytes, 0x31, np.uint8), np.arange(64 * threads + 1)  # one matrix, again and again
    zeros, out = np.zeros_like(turns[1:]), np.empty((len(turns), layout.rows), np.float32)
    with using_threads(threads):
        groups, inputs = Groups(zeros, turns, zeros, turns[1:]), quantize_rows(x, layout.code_columns)
        seconds = _best_seconds(lambda: multiply_groups(tiles, 0, layout, groups, inputs, out))
    return len(zeros) * layout.rows * layout.columns / seconds


def attention_speed(kv: str, threads: int) -> float:
    """The same for attention: 64 tokens of 32 heads against 2,048 keys and values."""
    qkv, cache = np.ones((64, 48, 128), np.float32), empty_cache(8, 128, 2048 + 64, kv)
    start = np.array([2048])
    with using_threads(threads):
        return 64 * 32 * 2048 * 2 * 128 / _best_seconds(lambda: attend(qkv, cache, start, 1 << 20, 0.1))


def _best_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(7):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
