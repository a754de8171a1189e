"""Decode without Python: a pass is recorded as a graph for each number of rows, and replayed for any sequences.

A recording calls the layers' own code, so there is no second model here. A prefill calls the same code directly.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.runtime.graph import Arena, Graph
from laguna_lab.kernels.runtime.placeholders import NotRecordable
from .batch import Batch
from .inputs import Inputs

log = logging.getLogger(__name__)

MOST_ROWS = 32  # in a graph. Among more rows, Python's time no longer shows

Forward = Callable[[Inputs], Iterator[Any] | None]


def record(forward: Forward, inputs: Inputs, graph: Graph) -> Graph:
    graph.record(lambda: deque(forward(inputs) or (), maxlen=0))  # a generator is run to its end
    return graph


class Graphs:
    """A decoder's graphs, each with its own inputs. They are recorded when first needed, and share their scratch."""

    def __init__(self, cache: ExpertCache) -> None:
        self._cache, self._probes = cache, cache.probes
        self._recorded: dict[tuple, tuple[Inputs, Graph]] = {}
        self._arena: Arena = []
        self._patched = False  # numpy has been found in a layer

    @contextmanager
    def prepared(self, forward: Forward, batch: Batch, layers: range) -> Iterator[tuple[Inputs, Graph | None]]:
        """The batch's inputs, and the graph of `forward` on them. If there is no graph, the caller calls `forward`."""
        if batch.has_prefill:  # a prefill needs the scratch memory, and a patch to the layers counts from here on
            self._recorded, self._arena, self._patched = {}, [], False
        inputs, graph = self._find(forward, batch, layers) or (Inputs(batch, self._probes), None)
        inputs.routes.begin(must_fetch=batch.has_prefill or not self._cache.can_defer_hit_counting)
        try:
            yield inputs.prepare(batch, layers), graph
            batch.routes, batch.residual = inputs.routes.finish(self._cache), inputs.residual
        finally:
            inputs.release()

    def _find(self, forward: Forward, batch: Batch, layers: range) -> tuple[Inputs, Graph] | None:
        cache, probes = self._cache, self._probes
        if batch.has_prefill or len(batch.ids) > MOST_ROWS or self._patched or probes.may_change_shapes:
            return None
        capacity = 1 << (max([span.state.kv_capacity for span in batch.spans]) - 1).bit_length()
        # All that decides which steps there are, and which arrays they get.
        route_bias = cache.route_bias and (cache.route_bias, cache.index)
        hooked = [names for names, _ in probes.hooks]
        key = forward, len(batch.ids), capacity, cache.wants_lookahead, route_bias, bool(probes.listeners), *hooked
        if key not in self._recorded:
            inputs = Inputs(batch, probes, capacity).prepare(batch, layers)
            try:
                graph = record(forward, inputs, Graph(self._arena))
            except NotRecordable:
                log.warning("A layer has been patched with numpy, so Python runs the layers for each token.")
                self._patched = True
                return None
            graph.compile()
            self._recorded[key] = inputs, graph
        return self._recorded[key]
