"""Measures the saliency of a container's experts a layer at a time, so that the model need not fit in memory."""

import numpy as np

from laguna_lab.probes import Probes, Report
from laguna_lab.weights.checkpoints.tensors import read_rows
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.manifest import data_bytes, experts_file
from laguna_lab.weights.container.progress import progress_bar
from .saliency import Tally
from .stream import TextStream


class ContainerLayers:
    """A finished container's weights, as a TextStream reads them. Each is checked against its checksum."""

    def __init__(self, container: Container) -> None:
        self._container = container

    def read_dense(self, prefix: str) -> dict[str, np.ndarray]:
        names = [name for name in self._container.manifest.dense_shapes() if name.startswith(prefix)]
        return self._container.read_dense(names=names)[1]

    def read_expert(self, key: tuple[int, int], slot: np.ndarray) -> None:
        slot[:] = read_rows(self._container.checked_expert(*key)).ravel()


def tally_layerwise(container: Container, sequences: list[list[int]], report: Report | None = None) -> Tally:
    manifest, probes, tally = container.manifest, Probes(), Tally(container.manifest.spec)
    probes.hooks.append((frozenset(tally.names), tally.hook))
    container.checksums(report)  # before version 3 they are computed now, with their own progress bar
    stream, layers, entries = TextStream(manifest, sequences, probes), ContainerLayers(container), manifest.entries()
    sizes = [data_bytes(entries.get(experts_file(layer), {})) for layer in range(max(tally.moes) + 1)]
    with progress_bar("Ranking", sum(sizes), report) as advance, np.errstate(all="ignore"):
        for layer, size in enumerate(sizes):
            stream.through_layer(layer, layers)
            advance(size)
    return tally
