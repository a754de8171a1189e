"""Decode without Python: a sequence's forward pass is recorded as a graph, and replayed for each token.

The recording calls the layers' own code, so there is no second model here. Only the expert cache makes decisions on
the way. Where it has one to make, the graph pauses for a `Detour`.
"""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np

from laguna_lab.experts.cache import ExpertCache, ExpertGroup
from laguna_lab.kernels.ops.experts import find_experts
from laguna_lab.kernels.runtime.graph import RECORDING, Graph
from .batch import Batch

log = logging.getLogger(__name__)

Forward = Callable[[np.ndarray, Batch], np.ndarray]  # ids [1] -> logits [1, V]


class Detour:
    """One layer's visit to the expert cache, which a graph skips when it finds all of the chosen experts by itself."""

    def __init__(
        self, layer: int, cache: ExpertCache, fetch: Callable[..., Iterable[ExpertGroup]], *arguments: Any
    ) -> None:
        """Record the step that may pause. `fetch` is the Moe's, and the placeholders are its x, chosen and guess."""
        graph = cast(Graph, RECORDING.get())
        self.layer, self._memory, self._fetch, self._arguments = layer, cache.memory(layer), fetch, arguments
        graph.pauses[graph.steps] = self
        self._group: Any = find_experts(arguments[1], cache.places[layer], cache.skips_fetch)
        self._after_fetch = graph.steps

    def groups(self) -> Iterator[ExpertGroup]:
        """What `fetch` returns during a recording: one group, of placeholders. It notes which steps the loop has."""
        graph = cast(Graph, RECORDING.get())
        first = graph.steps
        yield self._group[0], self._memory, self._group[1]
        self._loop = first, graph.steps

    def take(self, graph: Graph) -> int:
        """Fetch, and run the loop for each group as it arrives. Returns the next step at which the graph has paused."""
        x, chosen, guess = (each and each.array for each in self._arguments)
        experts, starts = (each.array for each in self._group)
        step, missing, none_here = self._after_fetch, len(experts), starts.max() < 0
        groups = self._fetch(x, chosen, 1, guess)
        if none_here:  # or else the shared expert shares a launch with the hits
            step = graph.run(step, self._loop[0])
        for some, _, their_starts in groups:
            experts[:] = -1
            experts[: len(some)], starts[: len(some)] = some, their_starts
            missing -= len(some)
            paused_at, step = graph.run(step, self._loop[1] if missing else graph.steps), self._loop[0]
        return paused_at


def _settings(cache: ExpertCache) -> tuple:
    """What a graph takes for granted."""
    return cache.wants_lookahead, cache.route_bias, cache.index


class Replay:
    """The forward pass of one state's next token."""

    def __init__(self, forward: Forward, cache: ExpertCache, batch: Batch) -> None:
        self._graph, self._cache, own = Graph(), cache, Batch(batch.spans, batch.logits)
        self.settings = _settings(cache)
        ids = self._graph.placeholder((1,), np.int64)
        logits = self._graph.record(forward, ids, own)
        self._ids, self._logits, self._residual = ids.array, logits.array, own.shared["residual"].array
        self._layers = np.array([layer for layer, _ in own.routes], np.int64)  # those with experts
        self._chosen = [cast(Any, chosen).array for _, chosen in own.routes]  # each [1, K]
        if len({chosen.shape for chosen in self._chosen}) > 1:
            raise TypeError("Its layers choose different numbers of experts.")

    def __call__(self, batch: Batch) -> None:
        graph, cache, counted = self._graph, self._cache, 0
        self._ids[0], cache.skips_fetch[0] = batch.ids[0], cache.can_defer_hit_counting
        graph.set_position(batch.spans[0].start)
        step = graph.run(0, graph.steps)
        while step < graph.steps:
            number = self._layers.searchsorted(graph.pauses[step].layer)
            if counted < number:  # some layers went by without a detour
                cache.count_hits(self._layers[counted:number], np.concatenate(self._chosen[counted:number]))
            step, counted = graph.pauses[step].take(graph), number + 1
        batch.logits[:], batch.shared["residual"] = self._logits, self._residual
        if self._chosen:
            chosen = np.concatenate(self._chosen)
            cache.count_hits(self._layers[counted:], chosen[counted:])
            batch.routes.append((self._layers[:, None], chosen))


class Replays:
    """Decides which passes are replayed, and records them. Only the `kept` states recorded last keep their graphs."""

    def __init__(self, cache: ExpertCache, kept: int) -> None:
        self._cache, self._kept = cache, kept
        self._latest: list[weakref.ref[Any]] = []  # those states

    def of(self, forward: Forward, batch: Batch) -> Replay | None:
        """None for several rows, which share Python's time, and for a token that probes follow."""
        state, cache = batch.spans[0].state, self._cache
        if batch.has_prefill:  # a new prompt gets a new recording, in case the model's code has been patched
            state.replay = None
        if batch.has_prefill or len(batch.ids) > 1 or cache.probes.hooks or cache.probes.listeners:
            return None
        if state.replay is None or (state.replay and state.replay.settings != _settings(cache)):
            states = [*(each for ref in self._latest if (each := ref()) and each is not state), state]
            for each in [*states[: -self._kept], state]:
                each.replay = None
            self._latest = list(map(weakref.ref, states[-self._kept :]))
            try:
                state.replay = Replay(forward, self._cache, batch)
            except Exception as error:  # if the fault is a real one, it shows again in a moment
                log.info("The layers cannot be recorded, so Python runs them for each token: %s", error)
                state.replay = False
        return state.replay or None
