"""The built-in cache policies."""

from collections import OrderedDict
from collections.abc import Callable, Container

import numpy as np

from .policy import Key, Policy, Request, ScoredPolicy

HEAD_START = 20  # a new count of uses starts from the routing EMA, as if this many tokens had passed


class LRU(Policy):
    """One queue over all layers; the least recently used expert leaves."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.queue: OrderedDict[Key, None] = OrderedDict()

    def requested(self, request: Request) -> None:
        for expert in request.experts:
            if (key := (request.layer, expert)) in self.queue:
                self.queue.move_to_end(key)

    def admitted(self, key: Key) -> None:
        self.queue[key] = None

    def victim(self, in_use: Container[Key]) -> Key:
        return next(key for key in self.queue if key not in in_use)

    def evicted(self, key: Key) -> None:
        del self.queue[key]


class LayerLRU(Policy):
    """A queue for each layer, all of about one length."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.layers = [LRU(routing_ema) for _ in routing_ema]
        self.current = 0

    def requested(self, request: Request) -> None:
        self.current = request.layer
        self.layers[request.layer].requested(request)

    def admitted(self, key: Key) -> None:
        self.layers[key[0]].admitted(key)

    def victim(self, in_use: Container[Key]) -> Key:
        lengths: list[float] = [len(layer.queue) for layer in self.layers]
        lengths[self.current] += 1.5  # it pays for its own, unless another has two more
        longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        return next(key for index in longest_first for key in self.layers[index].queue if key not in in_use)

    def evicted(self, key: Key) -> None:
        self.layers[key[0]].evicted(key)


class LFU(ScoredPolicy):
    """The expert that the fewest tokens have used leaves. Its count outlives it."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.uses = np.rint(routing_ema * HEAD_START)

    def requested(self, request: Request) -> None:
        self.uses[request.layer] += np.bincount(request.chosen.ravel(), minlength=self.uses.shape[1])

    def scores(self) -> np.ndarray:
        return self.uses


class LFRU(LFU):
    """After Colibri: frequency first, then recency. Counts halve now and then, so that an old topic fades."""

    HALF_LIFE = 128  # tokens

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.last_use = np.zeros(routing_ema.shape)
        self.tokens = [0] * len(routing_ema)  # by layer, since its counts were last halved
        self.events = 0

    def requested(self, request: Request) -> None:
        super().requested(request)
        layer = request.layer
        self.events += 1
        self.last_use[layer, request.experts] = self.events * 1e-12  # below 1, so it only breaks ties
        halvings, self.tokens[layer] = divmod(self.tokens[layer] + len(request.chosen), self.HALF_LIFE)
        if halvings:
            self.uses[layer] = np.floor(self.uses[layer] * 0.5**halvings)

    def scores(self) -> np.ndarray:
        return self.uses + self.last_use


class RoutingEMA(ScoredPolicy):
    """The expert with the lowest moving average of use leaves."""

    def scores(self) -> np.ndarray:
        return self.routing_ema


NewPolicy = Callable[[np.ndarray], Policy]
POLICIES: dict[str, NewPolicy] = {"lru": LRU, "lru-layer": LayerLRU, "lfu": LFU, "lfru": LFRU, "ema": RoutingEMA}
DEFAULT_POLICY = "ema"
