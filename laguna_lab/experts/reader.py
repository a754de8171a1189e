"""Reads experts from a container. A record is already in the kernels' layout, so a miss is one read."""

import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np

from ..checkpoints.safetensors_file import open_raw, read_into
from ..errors import LagunaError
from ..store.container import Container
from .policy import Key


class ExpertReader:
    def __init__(self, container: Container, helpers: int) -> None:
        """`helpers` threads read beside the caller's own."""
        self._tensors = {layer: container.experts(layer) for layer in container.manifest.records}
        with ExitStack() as opened:
            self._files = {layer: opened.enter_context(open_raw(t.path)) for layer, t in self._tensors.items()}
            self._close_files = opened.pop_all().close
        self._pool = ThreadPoolExecutor(max(helpers, 1), "expert-reader")
        self._queue: deque[tuple[Key, np.ndarray]] = deque()
        self._busy = [threading.Lock() for _ in range(helpers)]  # each is held while its helper may write to a slot

    def read(self, slots: Mapping[Key, np.ndarray]) -> None:
        """Fill each slot with its expert, or raise. The caller reads too, so it never waits for a helper to wake."""
        self._queue = queue = deque(slots.items())
        done: set[Key] = set()

        def drain() -> None:
            with suppress(IndexError):  # the queue is empty
                while True:
                    key, slot = queue.popleft()
                    self._read(key, slot)
                    done.add(key)

        def help_out(busy: threading.Lock) -> None:
            with busy, suppress(LagunaError):
                drain()

        for busy in self._busy[: len(slots) - 1]:
            self._pool.submit(help_out, busy)
        drain()
        self.settle()
        for key in slots.keys() - done:  # a helper's read failed: repeat it here, where its error reaches the user
            self._read(key, slots[key])

    def settle(self) -> None:
        """Return once no helper can write to a slot. After a `read` that raised, call this before reusing any."""
        self._queue.clear()
        for busy in self._busy:
            with busy:
                pass

    def _read(self, key: Key, slot: np.ndarray) -> None:
        layer, expert = key
        read_into(self._files[layer], self._tensors[layer].offset + expert * len(slot), slot)

    def close(self) -> None:
        self.settle()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._close_files()
