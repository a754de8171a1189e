"""The routed experts of an export that streams. The CPU runs them, except for any `hot` ones on the device."""

from concurrent.futures import Executor, wait

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.kernels.ops.routing import mix
from laguna_lab.model.fetch import Fetch
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.moe import Moe
from laguna_lab.model.router import Router
from laguna_lab.model.router_hooks import DROPPED
from laguna_lab.weights.container.manifest import Record
from .device import Device
from .export_folder import Export, hot_name
from .exportable import uses_qmoe
from .graph import OnnxGraph
from .providers import safe_step
from .targets import NOT_CHOSEN


class HotExperts:
    """The H experts of one layer that are in a graph."""

    def __init__(self, export: Export, layer: int, device: Device, thread: Executor) -> None:
        """`thread` waits for the device, so that the CPU need not."""
        self.experts = np.array(export.hot_by_layer[layer])  # [H], rising
        self.graph, self.thread = OnnxGraph(export, [hot_name(layer)], device), thread
        self._step = safe_step(export.target, has_qmoe=uses_qmoe(export.model.records[layer]))

    def __call__(self, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sum [T, D] of those among chosen [T, K] that are here. A token with none stays on the host."""
        shares = ((chosen[:, :, None] == self.experts) * weights[:, :, None]).sum(axis=1)  # [T, H]
        y, tokens = np.zeros_like(x), np.flatnonzero(shares.any(axis=1))
        for first in range(0, len(tokens), self._step):
            rows = tokens[first : first + self._step]
            # QMoE takes a softmax of what it is told. So it gets logs, the largest at 0, and its result is scaled back.
            with np.errstate(divide="ignore", invalid="ignore"):
                logs = np.maximum(np.log(shares[rows] / shares[rows].max(axis=1, keepdims=True)), NOT_CHOSEN)
            mean = np.empty((1, len(rows), x.shape[1]), np.float32)
            self.graph({"x": x[rows][None], "log_weights": logs}, {"y": mean}, len(rows))
            y[rows] = mean[0] * shares[rows].sum(axis=1, keepdims=True)
        return y


class HostMoe(Moe):
    """A layer's routed experts. The host routes for the hot ones too, so both sides agree on each token."""

    def __init__(self, layer: int, router: Router, record: Record, cache: ExpertCache, hot: HotExperts | None) -> None:
        super().__init__(layer, router, record, cache, None)
        self.hot, self._is_hot = hot, np.isin(np.arange(router.spec.experts), hot.experts if hot else [])  # [E]

    def routed(self, x: np.ndarray, logits: np.ndarray, inputs: Inputs) -> np.ndarray:
        """Like `Moe.__call__`, but the layer's graph has made the router's logits [T, E] and the shared expert."""
        chosen, weights = self.router(logits, inputs)
        fetch = Fetch(x, chosen, inputs, self.cache, self.next_router)
        is_hot = self._is_hot[chosen] & (chosen != DROPPED)  # [T, K]
        if not self.hot or not is_hot.any():
            return mix(inputs.tap(self.layer, "expert_outputs", self.outputs(x, chosen, fetch, inputs)), weights)
        # A hook may give more experts than QMoE takes, or weights below 0, or want each output. So a pick gets a row.
        apart = self.router.hooks.may_reroute or inputs.probes.wants(self.layer, "expert_outputs")
        if apart:
            picks = chosen[is_hot][:, None]
            work = x[np.nonzero(is_hot)[0]], picks, np.ones(picks.shape, np.float32)
        else:
            work = x, chosen, weights
        on_device = self.hot.thread.submit(self.hot, *work)
        try:
            outputs = self.outputs(x, chosen, fetch, inputs)  # meanwhile
        finally:
            wait([on_device])  # after an error too, since a device runs one graph at a time
        if apart:
            outputs[is_hot] = on_device.result()
            return mix(inputs.tap(self.layer, "expert_outputs", outputs), weights)
        outputs[is_hot] = 0
        return mix(outputs, weights) + on_device.result()
