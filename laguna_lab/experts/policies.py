"""The built-in cache policies."""

import random
from collections import OrderedDict
from collections.abc import Container

import numpy as np

from laguna_lab.kernels.ops.routing import follow_layers, follow_routing
from .policy import Key, Policy, Request, ScoredPolicy

HEAD_START = 20  # a new count of uses starts from the routing EMA, as if this many tokens had passed


class LRU(ScoredPolicy):
    """Evicts the least recently used expert of all layers."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.last_use = routing_ema.copy()  # at most 1, so it only orders the experts that the cache starts with
        self.clock = 2

    def requested(self, request: Request) -> None:
        then, self.clock = self.clock, self.clock + len(request.experts)
        self.last_use[request.layer, request.experts] = np.arange(then, self.clock)

    def scores(self) -> np.ndarray:
        return self.last_use


class LayerLRU(LRU):
    """LRU within each layer, with about the same number of cached experts in every layer."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.rank = self.last_use.copy()
        self.held = [0.0] * len(routing_ema)  # cached experts, by layer
        self.current: int | None = None

    def requested(self, request: Request) -> None:
        super().requested(request)
        if self.current is not None:
            self._count(self.current, -1.5)
        self.current = request.layer
        self._count(self.current, 1.5)  # a miss evicts from its own layer, unless another holds two experts more

    def admitted(self, key: Key) -> None:
        super().admitted(key)
        self._count(key[0], 1)

    def evicted(self, key: Key) -> None:
        super().evicted(key)
        self._count(key[0], -1)

    def scores(self) -> np.ndarray:
        return self.rank

    def _count(self, layer: int, change: float) -> None:
        self.held[layer] += change
        self.rank[layer] = self.last_use[layer] - self.held[layer] * 2.0**36  # the fullest layer first, then age


class LFU(ScoredPolicy):
    """Evicts the expert that the fewest tokens have used. Counts are kept for evicted experts too."""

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
        self.rank = self.uses.copy()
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
        self.rank[layer] = self.uses[layer] + self.last_use[layer]

    def scores(self) -> np.ndarray:
        return self.rank


class RoutingEMA(ScoredPolicy):
    """Evicts the expert with the lowest moving average of use."""

    def scores(self) -> np.ndarray:
        return self.routing_ema


class Due(ScoredPolicy):
    """Belady's rule on a forecast: evicts the expert whose next use is expected last.

    An expert that each token uses with chance p is due 1 / p tokens after its layer last ran. So of two equally likely
    experts, the one whose layer runs sooner stays. p blends a fast moving average, for bursts, with a slow one.
    """

    def __init__(self, routing_ema: np.ndarray, fast: float = 0.4, slow: float = 0.02, blend: float = 0.4) -> None:
        super().__init__(routing_ema)
        self.rates, self.blend = (fast, slow), blend
        self.fast, self.slow = routing_ema.copy(), routing_ema.copy()
        self.nearness = -1 / (routing_ema + 0.002)  # [layers, E]: minus the time at which each expert is due
        self.now, self.layer = 0.0, -1  # the time, in tokens; and the layer that ran last
        self.turns: dict[int, float] = {}  # layer -> when it last ran, until a miss makes `scores` update its row

    def requested(self, request: Request) -> None:
        self._take_turn(layer := request.layer)
        follow_routing(self.fast[layer], request.chosen, self.rates[0])
        follow_routing(self.slow[layer], request.chosen, self.rates[1])

    def _all_requested(self, layers: np.ndarray, chosen: np.ndarray) -> None:
        """`requested` for one token in several layers: chosen [len(layers), K]."""
        for layer in layers.tolist():
            self._take_turn(layer)
        follow_layers(self.fast, layers, chosen, self.rates[0])
        follow_layers(self.slow, layers, chosen, self.rates[1])

    def _take_turn(self, layer: int) -> None:
        layers = len(self.nearness)
        self.now += ((layer - self.layer - 1) % layers + 1) / layers
        self.layer, self.turns[layer] = layer, self.now

    def scores(self) -> np.ndarray:
        while self.turns:
            layer, turn = self.turns.popitem()
            chance = self.blend * self.fast[layer] + (1 - self.blend) * self.slow[layer]
            self.nearness[layer] = -turn - 1 / (chance + 0.002)
        return self.nearness

    def worth(self, key: Key) -> float:
        return self.scores().item(key)


class FIFO(Policy):
    """Evicts the expert that was admitted first."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.queue: OrderedDict[Key, None] = OrderedDict()

    def admitted(self, key: Key) -> None:
        self.queue[key] = None

    def victim(self, in_use: Container[Key]) -> Key:
        return next(key for key in self.queue if key not in in_use)

    def evicted(self, key: Key) -> None:
        del self.queue[key]


class Random(Policy):
    """Evicts a random expert. The draws are seeded, so that a replay repeats them."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.keys: list[Key] = []
        self.chance = random.Random(0)

    def admitted(self, key: Key) -> None:
        self.keys.append(key)

    def victim(self, in_use: Container[Key]) -> Key:
        while self.keys[place := self.chance.randrange(len(self.keys))] in in_use:
            pass
        self.keys[place], self.keys[-1] = self.keys[-1], self.keys[place]
        return self.keys[-1]

    def evicted(self, key: Key) -> None:
        self.keys.pop()


class S3FIFO(Policy):
    """S3-FIFO: to reach the main queue, a new expert must be used again in a small queue or soon after it."""

    def __init__(self, routing_ema: np.ndarray) -> None:
        super().__init__(routing_ema)
        self.small: OrderedDict[Key, int] = OrderedDict()  # with each expert's hits, up to 3
        self.main: OrderedDict[Key, int] = OrderedDict()
        self.ghosts: OrderedDict[Key, bool] = OrderedDict()  # lately evicted from the small queue

    def requested(self, request: Request) -> None:
        for key in ((request.layer, expert) for expert in request.experts):
            queue = self.small if key in self.small else self.main
            if key in queue:
                queue[key] = min(queue[key] + 1, 3)

    def admitted(self, key: Key) -> None:
        (self.main if self.ghosts.pop(key, False) else self.small)[key] = 0

    def victim(self, in_use: Container[Key]) -> Key:
        while True:
            queues = (self.small, self.main) if 9 * len(self.small) >= len(self.main) else (self.main, self.small)
            queue, key = next((queue, key) for queue in queues for key in queue if key not in in_use)
            if not queue[key]:
                return key
            hits = queue.pop(key)
            self.main[key] = hits - 1 if queue is self.main else 0

    def evicted(self, key: Key) -> None:
        if self.main.pop(key, None) is None:
            del self.small[key]
            self.ghosts[key] = True
            while len(self.ghosts) > len(self.main) + len(self.small):
                self.ghosts.popitem(last=False)
