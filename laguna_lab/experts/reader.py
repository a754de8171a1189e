"""Reads experts on a pool of threads, each expert in one read straight into its slot. Misses go before prefetches.

Ctrl-C can interrupt the model's thread between any two lines. So that thread uses only plain locks and a SimpleQueue,
which cannot be left half held, and only a reader thread changes the state of a RUNNING read.
"""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.stats import DEMAND
from laguna_lab.timing import ExpertRead, Positions, Timing
from .policy import Key

QUEUED, RUNNING, DONE, FAILED = "queued", "running", "done", "failed"  # FAILED includes cancelled

THREADS = 4  # for each drive
IDLE_DEPTH = 2  # a prefetch starts only while fewer reads than this run on each drive, so that it does not delay a miss


class Read:
    """The read of one expert into `slot`, which begins at byte `start` of its pool."""

    _numbers = itertools.count()

    def __init__(
        self, key: Key, start: int, slot: np.ndarray, priority: int, cause: str = "miss", positions: Positions = ()
    ) -> None:
        """`cause` and `positions` are for timers, as in `ExpertRead`."""
        self.key, self.start, self.slot, self.priority = key, start, slot, priority
        self.number, self.cause, self.positions = next(self._numbers), cause, positions
        self.timed: ExpertRead | None = None  # what any timers were told when it ended
        self.state = QUEUED
        self.error: Exception | None = None
        self.finished = threading.Lock()  # held until the read ends
        self.finished.acquire()


class Reader:
    """The threads that read experts, and a queue for each priority."""

    def __init__(self, read: Callable[[Key, np.ndarray], None], drives: int = 1) -> None:
        """`read` fills a slot with an expert, or raises."""
        self.bytes_read = 0
        self.timing: Timing | None = None  # the cache sets it
        self.threads = THREADS * drives
        self._read, self._idle_depth, self._process = read, IDLE_DEPTH * drives, os.getpid()
        self._queues: tuple[deque[Read], ...] = deque(), deque(), deque()  # DEMAND, PREFETCH, WARMING
        self._running: set[Read] = set()
        self._lock = threading.Lock()
        self._wake: SimpleQueue[bool] = SimpleQueue()  # True wakes a thread, and False ends one
        for thread in range(self.threads):
            threading.Thread(target=self._work, args=[thread], name="expert-reader", daemon=True).start()

    def submit(self, read: Read) -> None:
        if os.getpid() != self._process:
            raise LagunaError("A model cannot read its experts in a forked process. Load it there again.")
        self._queues[read.priority].append(read)
        self._wake.put(True)

    def hurry(self, read: Read) -> None:
        """Raise a prefetch to the highest priority, because the model now needs its expert."""
        if read.state == QUEUED:
            read.priority = DEMAND
            self.submit(read)  # its entry in the old queue will be skipped

    def cancel(self, read: Read) -> bool:
        """Returns whether the slot is free now. A running read cannot be stopped, and keeps its slot until it ends."""
        with self._lock:
            if read.state == QUEUED:
                read.state = FAILED
            return read.state != RUNNING

    def wait(self, read: Read) -> None:
        while read.state in (QUEUED, RUNNING):
            read.finished.acquire(timeout=0.2)  # Windows delivers Ctrl-C only between waits

    def settle(self) -> None:
        """Drop the queued reads and wait for the running ones. After that, no thread writes to any slot."""
        if os.getpid() != self._process:
            return
        with self._lock:
            for queue in self._queues:
                queue.clear()
            running = list(self._running)
        for read in running:
            self.wait(read)

    def close(self) -> None:
        self.settle()
        for _ in range(self.threads):
            self._wake.put(False)

    def _work(self, thread: int) -> None:
        while self._wake.get():
            while read := self._next():
                began, priority = time.perf_counter_ns(), read.priority
                try:
                    self._read(read.key, read.slot)
                except Exception as error:  # raised on the model's thread, if the model ever needs this expert
                    read.error = error
                nbytes = 0 if read.error else len(read.slot)
                if self.timing and self.timing.timers:
                    what = read.number, read.key, read.cause, priority, read.positions
                    read.timed = ExpertRead(*what, thread, began, time.perf_counter_ns(), nbytes)
                    self.timing.report(read.timed)
                with self._lock:
                    self._running.remove(read)
                    self.bytes_read += nbytes
                    read.state = FAILED if read.error else DONE
                read.finished.release()

    def _next(self) -> Read | None:
        """Take the most urgent read that may start now."""
        with self._lock:
            for queue in self._queues if len(self._running) < self._idle_depth else self._queues[:1]:
                while queue:
                    if (read := queue.popleft()).state == QUEUED:
                        read.state = RUNNING
                        self._running.add(read)
                        return read
            return None
