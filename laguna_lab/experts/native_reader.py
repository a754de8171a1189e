"""A Reader whose threads never take Python's lock, for direct reads of one copy on Linux.

They only call `pread` and, for an expert's first read, xxHash. The model's thread takes in their results, and hands
any trouble to the plain `read`.
"""

import ctypes
import itertools
import os
import threading
from collections import deque

import numpy as np
import xxhash._xxhash

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.ops import reads
from laguna_lab.kernels.ops.reads import FREE, PRIORITY, TAKEN, next_finished, rerank, serve_reads
from laguna_lab.stats import DEMAND, HISTORY
from laguna_lab.system.events import EventFd
from laguna_lab.weights.container.expert_files import ExpertFiles, OpenFile
from . import reader
from .reader import DONE, FAILED, FORKED, QUEUED, Read


class NativeReader:
    """See Reader for the methods. Here a read counts as QUEUED until `collect` has seen it end."""

    def __init__(self, files: ExpertFiles, most_reads: int) -> None:
        self.bytes_read, self.threads = 0, reader.THREADS
        self._files, self._process = files, os.getpid()
        self._jobs, self._ranks = np.zeros((most_reads, len(reads.JOB_COLUMNS)), np.int64), np.full(most_reads, FREE)
        self._wake, self._done = EventFd(one_at_a_time=True), EventFd(one_at_a_time=False)
        self._shared = np.array([0, 0, reader.IDLE_DEPTH, self._wake.descriptor, self._done.descriptor, 0])
        self._numbers: dict[Read, int] = {}  # of the reads that have not been collected
        self._reads: dict[int, tuple[Read, OpenFile]] = {}
        self._unused, self._places = list(range(most_reads))[::-1], itertools.count()
        self._history: deque[tuple[int, float, float]] = deque(maxlen=HISTORY)
        self._pool: list[threading.Thread] = []
        self._hasher = _address_of_xxh3()

    def submit(self, read: Read) -> None:
        if os.getpid() != self._process:
            raise LagunaError(FORKED)
        while len(self._pool) < self.threads:  # only now, since their kernel may be loaded after this was made
            arrays = self._jobs, self._ranks, self._shared
            self._pool.append(threading.Thread(target=serve_reads, args=arrays, name="expert-reader", daemon=True))
            self._pool[-1].start()
        (layer, expert), size = read.key, len(read.slot)
        file = self._files.file(layer)
        offset, hasher = file.offset + expert * size, 0 if file.is_checked(expert) else self._hasher
        number = self._numbers[read] = self._unused.pop()
        self._reads[number] = read, file
        self._jobs[number, : reads.GOT] = file.disk.descriptor, offset, read.slot.ctypes.data, size, hasher
        self._shared[reads.USED] = max(self._shared[reads.USED], number + 1)
        self._queue(read)

    def hurry(self, read: Read) -> None:
        if read.state == QUEUED and read.priority != DEMAND and self._ranks[self._numbers[read]] < FREE:
            read.priority = DEMAND
            self._queue(read)

    def cancel(self, read: Read) -> bool:
        if read.state == QUEUED and rerank(self._ranks, self._numbers[read], FREE):
            self._forget(self._numbers[read], FAILED)
        return read.state != QUEUED

    def collect(self) -> None:
        while self._reads and (number := next_finished(self._ranks, self._shared.item(reads.USED))) >= 0:
            read, file = self._reads[number]
            hasher, got, began, ended, hashed = self._jobs[number, reads.HASHER :].tolist()
            found = f"{hashed % 2**64:016x}" if hasher else None
            try:
                if got != len(read.slot) or not file.is_sound(read.key[1], read.slot, found):
                    self._files.read(read.key, read.slot)
                self.bytes_read += len(read.slot)
            except Exception as error:  # raised when the model needs this expert, if it ever does
                read.error = error
            self._history.append((read.priority, began / 1e9, ended / 1e9))
            self._forget(number, FAILED if read.error else DONE)

    def wait(self, read: Read) -> None:
        self.collect()
        while read.state == QUEUED:
            self._done.wait()
            self.collect()

    def settle(self) -> None:
        """It also puts the books right, wherever Ctrl-C has left them."""
        if os.getpid() != self._process:
            return
        for number in range(self._shared[reads.USED]):
            rerank(self._ranks, number, FREE)
        while (self._ranks == TAKEN).any():
            self._done.wait()
        self.collect()
        for read, _ in self._reads.values():
            read.state = FAILED if read.state == QUEUED else read.state
        self._numbers, self._reads, self._unused = {}, {}, list(range(len(self._ranks)))[::-1]
        self._pool = [thread for thread in self._pool if thread.ident]

    def history(self) -> list[tuple[int, float, float]]:
        return list(self._history.copy())

    def close(self) -> None:
        if os.getpid() == self._process and not self._shared[reads.CLOSED]:
            self.settle()
            self._shared[reads.CLOSED] = 1
            for _ in self._pool:
                self._wake.signal()
            for thread in self._pool:
                thread.join()
            self._wake.close()
            self._done.close()

    def _queue(self, read: Read) -> None:
        if rerank(self._ranks, self._numbers[read], read.priority * PRIORITY + next(self._places)):
            self._wake.signal()

    def _forget(self, number: int, state: str) -> None:
        self._ranks[number] = FREE
        read = self._reads[number][0]
        read.state = state
        del self._reads[number], self._numbers[read]
        self._unused.append(number)


def _address_of_xxh3() -> int:
    """Of the C function behind `xxhash.xxh3_64`, which a thread can call with no Python."""
    return ctypes.cast(ctypes.CDLL(xxhash._xxhash.__file__).XXH3_64bits, ctypes.c_void_p).value or 0
