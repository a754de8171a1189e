"""When things happened in a model: each layer's parts, each read of an expert, and each stall. A *timer* is told.

Unlike a listener (probes.py), a timer changes nothing that runs: batches, drafts, prefetch and graphs stay as they are.
Times are nanoseconds of `time.perf_counter_ns`.
"""

import struct
import time
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

R = TypeVar("R")

# What a mark can begin. Each part lasts until the next mark. "onnx" is a layer's graph in an export.
PARTS = "mixer", "experts", "mlp", "onnx", "head", "end"
END = PARTS.index("end")  # only ends the part before it
MOST_MARKS = 1 << 15  # in one Work

Positions = tuple[tuple[int, int], ...]  # of each sequence in a pass: its first position, and its number of tokens


class Work(NamedTuple):
    """What the model computed in one go: a pass of decode, a draft, or one layer of a pass with prefill."""

    kind: str  # "decode", "draft", "prefill", or "mixed" for a batch with both decode and prefill
    positions: Positions
    began: int
    ended: int
    marks: bytes  # packed, since this is made for every token

    def parts(self) -> list[tuple[str, int, int, int]]:
        """Each part's name, its layer or -1, and when it began and ended."""
        marks = pairwise([*struct.iter_unpack("3q", self.marks), (0, 0, self.ended)])
        return [(PARTS[part], layer, began, ended) for (part, layer, began), (_, _, ended) in marks if part != END]


class ExpertRead(NamedTuple):
    """A read that has ended. It is reported on its reader thread."""

    number: int  # unique in this process
    key: tuple[int, int]  # layer, expert
    cause: str  # "miss", "prefetch", "read-ahead" or "warming"
    priority: int  # when it began
    positions: Positions  # of the Work that asked for it
    thread: int
    began: int
    ended: int
    nbytes: int  # 0 if it failed


class Stall(NamedTuple):
    """The model waited for a read. It is reported before the Work that it lies in."""

    read: ExpertRead
    began: int
    ended: int


class Used(NamedTuple):
    """A layer has asked for the experts of these prefetches or read-aheads, which may not have ended yet."""

    numbers: list[int]


Timed = Work | ExpertRead | Stall | Used
Timer = Callable[[Timed], None]  # any thread may call it, and it must not raise


class Timing:
    """A model's timers. Callers test `timers` first, so timing costs nothing while there is none."""

    def __init__(self) -> None:
        self.timers: list[Timer] = []
        self.positions: Positions = ()  # of the Work that is running

    @cached_property
    def marks(self) -> np.ndarray:
        """Those of the Work that is running, as kernels/runtime/clock.py writes them."""
        return np.zeros((MOST_MARKS, 3), np.int64)

    def report(self, event: Timed) -> None:
        for timer in tuple(self.timers):
            timer(event)

    def run(self, work: Callable[[], R], kind: str, positions: Positions) -> R:
        """Call `work`, and report it, even if it is interrupted."""
        self.positions, self.marks[0, 0], began = positions, 0, time.perf_counter_ns()
        try:
            return work()
        finally:
            self.positions, ended = (), time.perf_counter_ns()
            self.report(Work(kind, positions, began, ended, self.marks[1 : self.marks[0, 0] + 1].tobytes()))
