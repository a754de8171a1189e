"""The policy `knn`: it forecasts routing from earlier tokens that were routed like this one."""

from collections import deque

import numpy as np

from laguna_lab.kernels.ops.neighbours import compare_routes, forecast_nearness
from .policies import Due
from .policy import Request

HISTORY = 2048  # tokens whose routes are remembered
COMPARED = 16  # tokens are compared by their routes in this many recent layers. Earlier ones would count for little


class Neighbours(Due):
    """`Due`, with a better forecast of each expert's next turn.

    A token's routes so far say much about its remaining layers, since a word is routed much the same each time. So
    its neighbours are the earlier tokens whose routes agree best with the recent ones. The neighbours' experts forecast
    this token's remaining layers, and the experts of the tokens after them forecast the next token's first layers.
    """

    def __init__(self, routing_ema: np.ndarray, neighbours: int = 6, trust: float = 0.8, decay: float = 0.85) -> None:
        super().__init__(routing_ema, slow=0.03, blend=0.3)
        self.neighbours, self.trust, self.decay = neighbours, trust, decay
        self.routes = np.zeros((len(routing_ema), HISTORY, 0), np.int16)  # [layers, tokens as a ring, K]; -1 is none
        self.similarity = np.zeros(HISTORY, np.float32)  # [n]: of this token to the one n tokens before it
        self.tokens = self.rows = 0  # tokens so far; rows in the latest pass
        self._uncompared: deque[tuple[int, int]] = deque(maxlen=COMPARED)  # (layer, token), until the next miss

    def requested(self, request: Request) -> None:
        layer, chosen = request.layer, request.chosen[-HISTORY:]
        if layer <= self.layer or len(chosen) != self.rows:  # a new pass
            self.tokens, self.rows = self.tokens + len(chosen), len(chosen)
        super().requested(request)
        if (wider := chosen.shape[1] - self.routes.shape[2]) > 0:
            self.routes = np.pad(self.routes, ((0, 0), (0, 0), (0, wider)), constant_values=-1)
        places = (self.tokens - 1) % HISTORY if self.rows == 1 else np.arange(-self.rows, 0) + self.tokens % HISTORY
        self.routes[layer, places] = -1  # a hook may have left these tokens fewer experts than earlier ones
        self.routes[layer, places, : chosen.shape[1]] = chosen
        self._uncompared.append((layer, self.tokens - 1))

    def scores(self) -> np.ndarray:
        if self._uncompared:
            experts = self.nearness.shape[1]
            while self._uncompared:
                layer, token = self._uncompared.popleft()
                compare_routes(self.routes[layer], token, experts, self.decay, self.similarity)
            # Several rows are a prompt or several sequences, for which neighbours predict nothing.
            count = self.neighbours if self.rows == 1 and self.tokens > 2 * self.neighbours else 0
            averages = self.fast, self.slow, self.blend
            lookup = self.routes, self.similarity[: self.tokens], self.tokens - 1, self.layer, count, self.trust
            forecast_nearness(*averages, *lookup, self.nearness)
        return self.nearness
