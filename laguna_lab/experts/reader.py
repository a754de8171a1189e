"""Reads experts on a pool of threads, each in one read straight into its slot. Demand goes before prefetch.

Ctrl-C can strike the model's thread between any two lines. So that thread uses only plain locks and a SimpleQueue,
which cannot be left half held, and only the readers move a read from RUNNING on.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.stats import DEMAND, HISTORY
from .policy import Key

QUEUED, RUNNING, DONE, FAILED = "queued", "running", "done", "failed"  # FAILED includes cancelled
FORKED = "A model cannot read its experts in a forked process. Load it there again."

THREADS = 4  # for each drive
IDLE_DEPTH = 2  # a prefetch starts only while fewer reads than this are running, for each drive, or it would slow them


class Read:
    """One expert, and the slot that it is in or on its way to."""

    __slots__ = ("error", "finished", "key", "priority", "slot", "start", "state")

    def __init__(self, key: Key, start: int, slot: np.ndarray, priority: int) -> None:
        self.key, self.start, self.slot, self.priority = key, start, slot, priority
        self.state = QUEUED
        self.error: Exception | None = None
        self.finished = threading.Lock()
        self.finished.acquire()


class Reader:
    """The threads that read experts, and a queue for each priority."""

    def __init__(self, read: Callable[[Key, np.ndarray], None], drives: int = 1) -> None:
        """`read` fills a slot with an expert, or raises."""
        self.bytes_read = 0
        self.threads = THREADS * drives
        self._read, self._idle_depth, self._process = read, IDLE_DEPTH * drives, os.getpid()
        self._queues: tuple[deque[Read], ...] = deque(), deque(), deque()
        self._running: set[Read] = set()
        self._history: deque[tuple[int, float, float]] = deque(maxlen=HISTORY)
        self._lock = threading.Lock()
        self._wake: SimpleQueue[bool] = SimpleQueue()
        for _ in range(self.threads):
            threading.Thread(target=self._work, name="expert-reader", daemon=True).start()

    def submit(self, read: Read) -> None:
        if os.getpid() != self._process:
            raise LagunaError(FORKED)
        self._queues[read.priority].append(read)
        self._wake.put(True)

    def hurry(self, read: Read) -> None:
        """The model now waits for what was only prefetched."""
        if read.state == QUEUED:
            read.priority = DEMAND
            self.submit(read)  # its old place in a queue is skipped

    def cancel(self, read: Read) -> bool:
        """Is the slot free now? A read that is running keeps it until it ends."""
        with self._lock:
            if read.state == QUEUED:
                read.state = FAILED
            return read.state != RUNNING

    def collect(self) -> None:
        """Bring the reads' states up to date. These threads do so themselves."""

    def wait(self, read: Read) -> None:
        while read.state in (QUEUED, RUNNING):
            read.finished.acquire(timeout=0.2)  # Windows delivers Ctrl-C only between waits

    def settle(self) -> None:
        """Drop all that is queued, and return once nothing can write to a slot."""
        if os.getpid() != self._process:
            return
        with self._lock:
            for queue in self._queues:
                queue.clear()
            running = list(self._running)
        for read in running:
            self.wait(read)

    def history(self) -> list[tuple[int, float, float]]:
        """The latest reads' priorities, and when they began and ended."""
        with self._lock:
            return list(self._history)

    def close(self) -> None:
        self.settle()
        for _ in range(self.threads):
            self._wake.put(False)

    def _work(self) -> None:
        while self._wake.get():
            while read := self._next():
                began, priority = time.perf_counter(), read.priority
                try:
                    self._read(read.key, read.slot)
                except Exception as error:  # raised on the model's thread, if it ever needs this expert
                    read.error = error
                with self._lock:
                    self._running.remove(read)
                    self._history.append((priority, began, time.perf_counter()))
                    self.bytes_read += 0 if read.error else len(read.slot)
                    read.state = FAILED if read.error else DONE
                read.finished.release()

    def _next(self) -> Read | None:
        with self._lock:
            for queue in self._queues if len(self._running) < self._idle_depth else self._queues[:1]:
                while queue:
                    if (read := queue.popleft()).state == QUEUED:
                        read.state = RUNNING
                        self._running.add(read)
                        return read
            return None
