"""Reads experts from a container. A record is already in the kernels' layout, so a miss is one read."""

import os
from contextlib import ExitStack, suppress

import numpy as np

from ..checkpoints.safetensors_file import open_raw, read_into
from ..store.container import Container
from .policy import Key


class ExpertReader:
    def __init__(self, container: Container) -> None:
        self._tensors = {layer: container.experts(layer) for layer in container.manifest.records}
        with ExitStack() as opened:
            self._files = {layer: opened.enter_context(open_raw(t.path)) for layer, t in self._tensors.items()}
            self.close = opened.pop_all().close

    def _span(self, key: Key) -> tuple[int, int]:
        tensor = self._tensors[key[0]]
        return tensor.offset + key[1] * tensor.shape[1], tensor.shape[1]

    def announce(self, key: Key) -> None:
        """Have the system start on a read that is soon to come, where it takes such advice."""
        with suppress(AttributeError, OSError):
            os.posix_fadvise(self._files[key[0]].fileno(), *self._span(key), os.POSIX_FADV_WILLNEED)

    def read(self, key: Key, slot: np.ndarray) -> None:
        read_into(self._files[key[0]], self._span(key)[0], slot)
