"""The arithmetic of the cache policy `knn`. These have no signatures, so they are compiled on first use."""

import numpy as np

from laguna_lab.kernels.jit import kernel


@kernel()
def compare_routes(routes: np.ndarray, token: int, experts: int, decay: float, similarity: np.ndarray) -> None:
    """Add to similarity[n] how many experts `token` shares with token - n, in one layer's routes [history, K]."""
    chosen = np.zeros(experts + 1, np.int32)  # the last entry absorbs the padding, -1
    for expert in routes[token % len(routes)]:
        chosen[expert] = expert >= 0
    place = token % len(routes)
    for n in range(1, min(token + 1, len(routes))):
        place = place - 1 if place else len(routes) - 1
        shared = 0
        for k in range(routes.shape[1]):
            shared += chosen[routes[place, k]]
        similarity[n] = decay * similarity[n] + shared


@kernel()
def forecast_nearness(
    fast: np.ndarray,
    slow: np.ndarray,
    blend: float,
    routes: np.ndarray,
    similarity: np.ndarray,
    token: int,
    layer: int,
    count: int,
    trust: float,
    nearness: np.ndarray,
) -> None:
    """Fill nearness [layers, E] with minus the tokens until each expert is due, once `token` has passed `layer`.

    The `count` most similar earlier tokens vote with their routes [layers, history, K]. `trust` weighs those votes
    against the moving averages of use, `fast` and `slow` [layers, E].
    """
    layers, experts = nearness.shape
    votes, unpicked = np.zeros((layers, experts + 1)), similarity.copy()  # the last column absorbs the padding, -1
    unpicked[:2] = -1  # this token is not its own neighbour, and the previous one has no finished token after it
    for _ in range(count):
        back = unpicked.argmax()
        unpicked[back] = -1
        for each in range(layers):
            for expert in routes[each, (token - back + (each <= layer)) % routes.shape[1]]:
                votes[each, expert] += 1 / count
    trust = trust if count else 0.0
    for each in range(layers):
        until_run = ((each - layer - 1) % layers + 1) / layers
        for e in range(experts):
            average = blend * fast[each, e] + (1 - blend) * slow[each, e]
            next_run = trust * votes[each, e] + (1 - trust) * average
            later = 0.3 * next_run + 0.7 * average + 0.002  # the chance at each token after the layer's next run
            nearness[each, e] = -until_run - (1 - next_run) / later
