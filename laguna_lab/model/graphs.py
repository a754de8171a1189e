"""Decode without Python: a pass is recorded as a graph for each number of rows, and replayed for any sequences.

A recording calls the layers' own code, so there is no second model here. A prefill calls the same code directly.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.runtime.graph import Arena, Graph
from laguna_lab.kernels.runtime.placeholders import NotRecordable
from .batch import Batch
from .inputs import Inputs
from .patches import Definitions

log = logging.getLogger(__name__)

MOST_ROWS = 32  # in a graph. With more rows, Python's overhead is negligible
MOST_STEPS = 20_000  # in all graphs, at about 1 kB each. A token of Laguna S has some 2,000
KEPT_BYTES = 8 << 20  # more scratch is freed for a prefill, next to which recording again costs little

Forward = Callable[[Inputs], Iterator[float] | None]


def call(forward: Forward, inputs: Inputs) -> Iterator[float]:
    yield from forward(inputs) or ()
    inputs.mark("end")


def record(forward: Forward, inputs: Inputs, graph: Graph) -> Graph:
    graph.record(lambda: deque(call(forward, inputs), maxlen=0))  # the generator is run to its end
    return graph


class Graphs:
    """A decoder's graphs, each with its own inputs. They are recorded when first needed, and share their scratch."""

    def __init__(self, cache: ExpertCache, layers: Sequence[object]) -> None:
        self._cache, self._probes, self._definitions = cache, cache.probes, Definitions(layers)
        self._recorded: dict[tuple, tuple[Inputs, Graph]] = {}
        self._arena: Arena = []
        self._patched = self._unrecordable = False

    def replay_or_call(self, forward: Forward, batch: Batch, layers: range) -> Iterator[float]:
        """Run forward(inputs) on a batch: by its graph, or else directly, and then it yields what `forward` yields."""
        if batch.has_prefill:
            self._before_prefill()
        self._cache.recover()  # steps read its `places`
        inputs, graph = self._find(forward, batch, layers) or (Inputs(batch, self._probes), None)
        try:
            inputs.prepare(batch, layers)
            inputs.routes.begin(must_fetch=batch.has_prefill or not self._cache.can_defer_hit_counting)
            if graph:
                graph.run()
            else:
                yield from call(forward, inputs)
            batch.routes, batch.residual = inputs.routes.finish(self._cache), inputs.residual
        finally:
            inputs.release()

    def _before_prefill(self) -> None:
        """Drop the graphs if the prefill needs their memory, or if a patch is in place, or was just removed."""
        was_patched, self._patched = self._patched, self._definitions.are_patched()
        if self._patched or was_patched or sum(map(len, self._arena)) > KEPT_BYTES:
            self._recorded, self._arena, self._unrecordable = {}, [], False

    def _find(self, forward: Forward, batch: Batch, layers: range) -> tuple[Inputs, Graph] | None:
        cache, probes = self._cache, self._probes
        if batch.has_prefill or len(batch.ids) > MOST_ROWS or self._unrecordable or probes.may_change_shapes:
            return None
        capacity = 1 << (max([span.state.kv_capacity for span in batch.spans]) - 1).bit_length()
        # The key has all that decides which steps there are, and which arrays they get.
        settings = cache.wants_lookahead, cache.route_bias and (cache.route_bias, cache.index), bool(probes.listeners)
        sizes = len(batch.ids), len(batch.outputs), capacity
        key = forward.__name__, sizes, settings, bool(probes.timing.timers), *[names for names, _ in probes.hooks]
        if not (found := self._recorded.pop(key, None)):
            inputs = Inputs(batch, probes, capacity).prepare(batch, layers)
            try:
                graph = record(forward, inputs, Graph(self._arena))
            except NotRecordable:
                log.warning("A layer has been patched with numpy, so Python runs the layers for each token.")
                self._unrecordable = True
                return None
            graph.compile()
            while sum(len(each.steps) for _, each in self._recorded.values()) > MOST_STEPS:
                del self._recorded[next(iter(self._recorded))]  # the least recently used
            found = inputs, graph
        self._recorded[key] = found
        return found
