"""A segment: layers that run as one session, since nothing needs the host between them."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from laguna_lab.kernels.jit import Launch, using_threads
from laguna_lab.model.inputs import Inputs
from .device import Device
from .export_folder import Export, layer_name
from .graph import OnnxGraph
from .hot import HostMoe
from .state import OnnxState, TokenStep

EMBEDDING = -1  # counts as the layer before the first


class Segment:
    """Some layers' graphs, joined. In an export that streams, the engine runs the last layer's routed experts."""

    def __init__(
        self, export: Export, layers: range, device: Device, moe: HostMoe | None, settings: Mapping[str, str]
    ) -> None:
        names = ["embedding" if index == EMBEDDING else layer_name(index) for index in layers]
        self.layers, self.graph, self.moe = layers, OnnxGraph(export, names, device, settings), moe
        self._prefixes = ["", *(f"{name}/" for name in names[1:])]  # of each layer's inputs and outputs
        self._hidden_size, self._scale = export.model.spec.hidden_size, np.float32(export.model.spec.residual_scale)

    def __call__(self, x: np.ndarray, inputs: Inputs, state: OnnxState, steps: list[TokenStep]) -> np.ndarray:
        """A chunk's ids [1, T] or residual [1, T, D] -> its residual. The routed experts take the chunk whole."""
        residual = np.empty((*x.shape[:2], self._hidden_size), np.float32)
        results = {"x" if self.layers[-1] == EMBEDDING else "residual": residual}
        if self.moe:
            results["expert_input"] = np.empty_like(residual)
            results["router_logits"] = np.empty((*x.shape[:2], self.moe.router.spec.experts), np.float32)
        for step in steps:
            first = step.start - steps[0].start
            rows = np.s_[:, first : first + step.width]
            self._run(x[rows], {name: y[rows] for name, y in results.items()}, state, step)
        if self.moe:
            inputs.mark("experts", self.layers[-1])
            y, expert_input, logits = (each[0, : first + step.count] for each in results.values())
            # Idle threads spin. If numba's and onnxruntime's take turns on the same cores, decode takes 3x as long.
            with using_threads(1 if self.graph.device.target.name == "cpu" and len(logits) == 1 else Launch.workers):
                y += self._scale * self.moe.routed(expert_input, logits, inputs)
        return residual

    def _run(self, x: np.ndarray, results: dict[str, np.ndarray], state: OnnxState, step: TokenStep) -> None:
        inputs: dict[str, Any] = {"ids" if self.layers[0] == EMBEDDING else "x": x}
        outputs: dict[str, Any] = {self._prefixes[-1] + name: y for name, y in results.items()}
        with ExitStack() as stack:
            for index, prefix in zip(self.layers, self._prefixes, strict=True):
                if index != EMBEDDING:
                    reads, writes = stack.enter_context(state.layers[index].stepping(step))
                    inputs |= {prefix + name: value for name, value in reads.items()}
                    outputs |= {prefix + name: value for name, value in writes.items()}
            self.graph(inputs, outputs, step.width)
        if step.snapshot:
            for index in range(max(self.layers.start, 0), self.layers.stop):
                state.layers[index].fill(step.snapshot, index)
