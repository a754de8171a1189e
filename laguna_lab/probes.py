"""The Probe seam. Listeners are told of events; hooks are shown activations, and may change them.

    "chunk"    ids, start: tokens are about to pass the layers, from position `start`
    "experts"  layer, misses, prefetched, dropped: what the cache did for the route that is reported next. There is no
               such event for a layer that found all its experts without asking the cache
    "route"    layers [L], chosen, weights and scores [L, T, K], guesses, prefill, capacity: the routes of consecutive
               layers. guesses[i] is lookahead's guess for the layer after layers[i], or empty
    "prefetch" layer, candidates, keys, dropped: lookahead for the layer that comes next, and what is read for it
    "resize"   capacity, dropped
    "restart"  cached, pinned, routing_ema, capacity: the cache starts over from these
    "route_bias" route_bias: it has been changed

Arrays are lent for the length of the call; a listener that keeps one copies it. While anything listens or is hooked,
each batch holds one sequence, and none holds a draft. Hooks pause a graph, and listeners do not.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .errors import LagunaError
from .timing import Timing

# A hook is registered with the names that it wants. This extra name marks a routing hook that has `wider=True`.
WIDER = "wider routes"


@dataclass(frozen=True)
class Where:
    """Which activation a hook is shown."""

    name: str  # such as "layers.3.q"
    layer: int | None
    start: int  # the position of the activation's first row
    phase: str  # "prefill" or "decode"
    weights: np.ndarray | None = field(default=None, compare=False)  # for `chosen`: those experts' weights [T, K]


@dataclass(slots=True)
class ProposedRoute:
    """What a routing hook is shown: one layer's experts for T tokens, before any of them is read."""

    layer: int
    start: int  # the position of the first token
    phase: str  # "prefill" or "decode"
    chosen: np.ndarray  # [T, K], best first
    weights: np.ndarray  # [T, K]
    scores: np.ndarray  # [T, E]: what the router ranked all experts by
    cached: np.ndarray  # bool [E]: the experts that cost no further read, since they are cached or prefetched


Listener = Callable[[str, dict[str, Any]], None]
Hook = Callable[[np.ndarray, Where], np.ndarray | None]
RoutingHook = Callable[[ProposedRoute], Any]  # returns chosen and weights, or None if it has edited the route
Report = Callable[[str, int, int], None]  # the progress of long work: a verb, the bytes done, and all the bytes


class Probes:
    """A model's listeners and hooks. Emitters test `listeners` first, so an unheard event costs nothing."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.hooks: list[tuple[frozenset[str], Any]] = []  # a Hook, or a RoutingHook for names that end in ".route"
        self.timing = Timing()
        self.memory_bytes = 0  # a running total of the weights, keys and values that kernels have read

    def emit(self, name: str, **fields: Any) -> None:
        for listener in tuple(self.listeners):
            listener(name, fields)

    def wants(self, layer: int | None, part: str) -> bool:
        return bool(self.hooks) and any(hook_name(layer, part) in names for names, _ in self.hooks)

    def wants_in_any_layer(self, *parts: str) -> bool:
        return any(name.rpartition(".")[2] in parts for names, _ in self.hooks for name in names)

    @property
    def may_change_shapes(self) -> bool:
        """May a hook change the width of `chosen`?"""
        return bool(self.hooks) and self.wants_in_any_layer("chosen", WIDER)

    def tap(self, value: np.ndarray, where: Where) -> np.ndarray:
        """Pass an activation through its hooks, in the order in which they were entered."""
        for names, hook in tuple(self.hooks):
            if where.name in names:
                value = call_hook(hook, value, where)
        return value


def hook_name(layer: int | None, part: str) -> str:
    return part if layer is None else f"layers.{layer}.{part}"


def call_hook(hook: Hook, value: np.ndarray, where: Where) -> np.ndarray:
    """The hook gets a copy of `value`. A kernel may get the result, so it is checked."""
    result = hook(copy := value.copy(), where)
    return _checked(where.name, copy if result is None else result, value)


def _checked(name: str, result: object, before: np.ndarray) -> np.ndarray:
    if not isinstance(result, np.ndarray) or not np.can_cast(result.dtype, before.dtype, "same_kind"):
        raise LagunaError(
            f"A hook on {name} must return None or an array of {before.dtype}, not {reprlib.repr(result)}."
        )
    any_width = name.endswith(".chosen") and result.ndim == 2 and len(result) == len(before) and result.size
    if result.shape != before.shape and not any_width:
        raise LagunaError(f"A hook on {name} returned shape {list(result.shape)}, not {list(before.shape)}.")
    return np.array(result, before.dtype, order="C")
