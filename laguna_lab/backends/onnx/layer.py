"""One layer on onnxruntime: its graph, and in an export that streams, the engine's own routed experts after it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from laguna_lab.kernels.jit import Launch, using_threads
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.rope import cos_sin
from laguna_lab.model.state import Snapshot
from laguna_lab.spec import AttentionSpec, ModelSpec
from .device import Device, Tensor
from .graph import GraphValue, OnnxGraph
from .hot import HostMoe
from .kv_cache import DeviceKVCache, KVTensors


class LayerFeed:
    """Tokens that pass a graph at once, and the small inputs that all layers of a kind share for them."""

    def __init__(self, start: int, count: int, width: int, snapshot: Snapshot | None) -> None:
        self.start, self.count, self.width = start, count, width  # `width` includes any padding
        self.snapshot = snapshot  # to be filled after these tokens
        self._uploaded: dict[Any, dict[str, Tensor]] = {}

    def inputs(self, device: Device, spec: AttentionSpec, rows: KVTensors) -> dict[str, GraphValue]:
        row, inputs = self.start - rows.first, dict[str, GraphValue]()
        if spec.rope.dims:
            inputs |= self._once(device, spec.rope, lambda: self._rope(spec))
        if device.target.compiled:
            group = spec.heads // spec.kv_heads
            return inputs | self._once(device, (row, rows.slots, group), lambda: self._rows(row, rows.slots, group))
        inputs |= self._once(device, row, lambda: {"last_row": np.array([row + self.count - 1], np.int32)})
        return inputs | {"used_rows": np.array(row + self.count, np.int32)}  # attention reads this one on the host

    def _once(self, device: Device, key: Any, make: Callable[[], dict[str, np.ndarray]]) -> dict[str, Tensor]:
        if (device, key) not in self._uploaded:
            self._uploaded[device, key] = {name: device.upload(array) for name, array in make().items()}
        return self._uploaded[device, key]

    def _rope(self, spec: AttentionSpec) -> dict[str, np.ndarray]:
        cos, sin = cos_sin(spec.rope, self.start, self.width)
        return {"cos": cos, "sin": sin, "table_rows": np.arange(self.width, dtype=np.int64)[None]}

    def _rows(self, row: int, slots: int, group: int) -> dict[str, np.ndarray]:
        """Where each row of the new cache comes from: the old rows, then the new tokens without their padding."""
        key_rows = np.arange(slots, dtype=np.int32)
        sources = np.where(key_rows < row, key_rows, slots + np.minimum(key_rows - row, self.count - 1))
        query_rows = row + np.minimum(np.arange(self.width, dtype=np.int32), self.count - 1)
        return {"source_rows": sources, "key_rows": key_rows, "query_rows": query_rows.repeat(group)[:, None]}


class OnnxLayer:
    """A layer's graph, and its routed experts if the host runs those."""

    def __init__(self, model: ModelSpec, index: int, graph: OnnxGraph, moe: HostMoe | None) -> None:
        self.index, self.spec, self.graph, self.moe = index, model.attentions[index], graph, moe
        self.scale = np.float32(model.residual_scale)

    def on_device(self, x: GraphValue, cache: DeviceKVCache, step: LayerFeed) -> Tensor:
        """One step, whose result stays where it is."""
        return self._run(x, cache, step, {"residual": None})

    def __call__(
        self, x: GraphValue, inputs: Inputs, cache: DeviceKVCache, steps: list[LayerFeed], shape: tuple[int, ...]
    ) -> np.ndarray:
        """A chunk [1, T, D], with its result in RAM. The routed experts take it whole, so each is read once."""
        outputs = {"residual": np.empty(shape, np.float32)}
        if self.moe:
            outputs["expert_input"] = np.empty(shape, np.float32)
            outputs["router_logits"] = np.empty((*shape[:2], self.moe.router.spec.experts), np.float32)
        for step in steps:
            first = step.start - steps[0].start
            part = np.s_[:, first : first + step.width]
            self._run(x[part] if len(steps) > 1 else x, cache, step, {name: y[part] for name, y in outputs.items()})
        if self.moe:
            inputs.mark("experts", self.index)
            residual, expert_input, logits = (y[0, : first + step.count] for y in outputs.values())
            # Idle threads spin. If numba's and onnxruntime's take turns on the same cores, decode takes 3x as long.
            with using_threads(1 if self.graph.device.target.name == "cpu" and len(logits) == 1 else Launch.workers):
                residual += self.scale * self.moe.routed(expert_input, logits, inputs)
        return outputs["residual"]

    def _run(
        self, x: GraphValue, cache: DeviceKVCache, step: LayerFeed, outputs: dict[str, GraphValue | None]
    ) -> GraphValue:
        device, old = self.graph.device, cache.make_room(step.start, step.count)
        # GroupQueryAttention appends in place. A compiled graph writes a whole new cache.
        new = cache.blank(old.first, old.slots) if device.target.compiled else old
        inputs = {"x": x, "keys": old.keys, "values": old.values, **step.inputs(device, self.spec, old)}
        outputs = {**outputs, "new_keys": new.keys, "new_values": new.values}
        queries = step.width * self.spec.heads // self.spec.kv_heads
        results = self.graph(inputs, outputs, tokens=step.width, slots=old.slots, queries=queries)
        if new is not old:
            cache.replace(new)
        if step.snapshot:
            cache.fill(step.snapshot, self.index)
        return results[0]
