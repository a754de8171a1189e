"""How much each expert matters on a text, and which experts pruning therefore keeps.

The measure is REAP's (Lasby et al., "REAP the Experts", arXiv:2510.13999): the mean, over the tokens that are routed to
an expert, of its routing weight times the L2 norm of its output. So a rare expert with a large effect ranks high.
"""

import math

import numpy as np

from laguna_lab.errors import LagunaError, real_number
from laguna_lab.probes import Where, hook_name
from laguna_lab.spec import ModelSpec, MoeSpec

PARTS = "chosen", "routing_weights", "expert_outputs"  # in the order in which a layer shows them


class Tally:
    """Each expert's uses and REAP score so far. Enter `hook` on `names` last, so that it sees the final route."""

    def __init__(self, spec: ModelSpec) -> None:
        self.moes = {index: layer.moe for index, layer in enumerate(spec.layers) if layer.moe}  # no text reaches MTP
        self.names = [hook_name(layer, part) for layer in self.moes for part in PARTS]
        self.uses = {layer: np.zeros(moe.experts, np.int64) for layer, moe in self.moes.items()}  # each [E]
        self._sums = {layer: np.zeros(moe.experts) for layer, moe in self.moes.items()}  # of weight times norm
        self._seen: dict[str, np.ndarray] = {}  # by part, in the layer that is running

    def hook(self, value: np.ndarray, where: Where) -> None:
        self._seen[part := where.name.rpartition(".")[2]] = value
        if part == "expert_outputs" and where.layer is not None:
            chosen, weights, outputs = map(self._seen.pop, PARTS)  # [T, K], [T, K], [T, K, D]
            norms = np.sqrt(np.einsum("tkd,tkd->tk", outputs, outputs, dtype=np.float64))
            used = weights != 0  # a pick with no weight is not computed
            np.add.at(self.uses[where.layer], chosen[used], 1)
            np.add.at(self._sums[where.layer], chosen[used], weights[used] * norms[used])

    def reap(self, layer: int) -> np.ndarray:
        """[E]. An expert that no token chose has 0."""
        return self._sums[layer] / np.maximum(self.uses[layer], 1)


def checked_share(prune: object) -> float:
    if not 0 < (share := real_number("prune, the share of experts to drop,", prune, 0, 1)) < 1:
        raise LagunaError(f"prune is the share of experts to drop: above 0 and below 1, such as 0.25, not {share:g}.")
    return share


def counts_left(moes: dict[int, MoeSpec], share: float) -> dict[int, int]:
    """By layer, how many experts stay. The number that is dropped is rounded down."""
    left = {layer: moe.experts - math.floor(round(share * moe.experts, 6)) for layer, moe in moes.items()}
    for layer, moe in moes.items():
        if left[layer] < moe.top_k:
            raise LagunaError(
                f"Pruning {share:g} would leave {left[layer]} of layer {layer}'s {moe.experts} experts, and each token "
                f"takes {moe.top_k}. At most {moe.experts - moe.top_k}/{moe.experts} can be dropped."
            )
    if all(left[layer] == moe.experts for layer, moe in moes.items()):
        most = max(moe.experts for moe in moes.values())
        raise LagunaError(f"Pruning {share:g} drops no expert: it is less than one of a layer's {most}.")
    return left


def best_experts(scores: np.ndarray, uses: np.ndarray, count: int) -> list[int]:
    """The `count` experts with the highest scores [E], in rising order. Ties go to more uses, then to lower numbers."""
    return sorted(np.lexsort((-uses, -scores))[:count].tolist())
