"""The forward pass on onnxruntime: the same backend as model/decoder.py, with a graph for each layer."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.model.batch import Batch, check_batch
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.moe import link_layers
from laguna_lab.model.router import Router
from laguna_lab.model.state import attended_bytes
from laguna_lab.model.weights import Weights
from .device import Device
from .export_folder import MOVE, Export, layer_name
from .exportable import uses_qmoe
from .graph import GraphValue, OnnxGraph
from .hot import HostMoe, HotExperts
from .kv_cache import DeviceKVCache, OnnxState
from .layer import LayerFeed, OnnxLayer
from .providers import safe_step

LOGIT_ROWS = 64  # tokens that pass the head at once, as logits are wide


class OnnxDecoder:
    """The whole model, as an export's graphs on their devices. It is a backends.protocol.Backend."""

    mtp, saves_rows, stages, resets = None, False, 1, 0
    batch_invariant = False  # onnxruntime picks its kernels by the number of rows

    def __init__(
        self,
        export: Export,
        split: dict[int, int],
        routers: Weights | None,
        experts: ExpertCache,
        *,
        context: int,
        chunk: int,
        threads: int,
    ) -> None:
        """`split` is how many layers each device takes, in order. `routers` is for an export that streams."""
        self.spec = spec = export.model.spec
        self.export, self.target, self.experts, self.probes = export, export.target, experts, experts.probes
        self.attended_bytes = attended_bytes(spec, "f32")
        self.vocab_size, self.context, self.threads = spec.vocab_size, context, threads
        in_graphs = export.model.records.values() if export.experts == "device" else ()
        self.step = safe_step(self.target, has_qmoe=any(map(uses_qmoe, in_graphs)))
        self.chunk = chunk if routers else self.step

        devices = {number: Device(self.target, number, export.folder / f"{MOVE}.onnx") for number in split}
        places = [devices[number] for number, count in split.items() for _ in range(count)]
        self.movers = {device: OnnxGraph(export, MOVE, device) for device in devices.values()}
        thread = ThreadPoolExecutor(1, "hot-experts")  # it starts with its first work, and ends with this object
        self.hot = {index: HotExperts(export, index, places[index], thread) for index in export.hot_by_layer}
        moes: dict[int, HostMoe] = {}
        if routers:
            for index, moe in spec.moe_layers.items():
                router = Router(index, moe, routers.under(f"layers.{index}"), experts)
                moes[index] = HostMoe(index, router, export.model.records[index], experts, self.hot.get(index))
            link_layers([(moe, routers.vector(f"layers.{index}.mlp_norm")) for index, moe in moes.items()])
        self.embedding, self.head = OnnxGraph(export, "embedding", places[0]), OnnxGraph(export, "head", places[-1])
        self.layers = [
            OnnxLayer(spec, i, OnnxGraph(export, layer_name(i), on), moes.get(i)) for i, on in enumerate(places)
        ]
        # The residual stream passes through RAM only where the host has work to do, or between devices.
        on_host = bool(routers) or self.target.compiled
        self._stays = [not on_host and places[i + 1 : i + 2] == [on] for i, on in enumerate(places)]

    @property
    def graphs(self) -> list[OnnxGraph]:
        hot = (each.graph for each in self.hot.values())
        return [self.embedding, *(layer.graph for layer in self.layers), self.head, *hot]

    def check(self) -> None:
        """A device's faults show when it is used."""

    def new_state(self) -> OnnxState:
        return OnnxState([DeviceKVCache(layer.spec, self.movers[layer.graph.device]) for layer in self.layers])

    def forward(self, batch: Batch) -> Iterator[float]:
        """Append each span to its state, and fill `batch.logits`. A graph takes one cache, so spans run in turn."""
        check_batch(batch, self.vocab_size, self.context)
        filled = 0
        for span, rows in zip(batch.spans, batch.rows, strict=True):
            alone = Batch([span], batch.logits[filled : filled + span.kept_outputs])
            filled += span.kept_outputs
            for share in self._forward_alone(alone):
                yield (rows.start + share * len(span.ids)) / len(batch.ids)
            batch.routes += alone.routes

    def _forward_alone(self, batch: Batch) -> Iterator[float]:
        ids, state = np.array(batch.ids), batch.spans[0].state
        snapshots = {each.length - state.length: each for each in batch.spans[0].snapshots}  # by the row that follows
        starts = sorted({*range(0, len(ids), self.step), *snapshots})
        steps = [
            LayerFeed(state.length + t, end - t, self._width(end - t, self.step), snapshots.get(end))
            for t, end in pairwise([*starts, len(ids)])
        ]
        shape = 1, sum(step.width for step in steps), self.spec.hidden_size

        self.experts.recover()
        probes, hooked, inputs = self.probes, bool(self.probes.hooks), Inputs(batch, self.probes)
        x: GraphValue = np.empty(shape, np.float32)
        padded = np.pad(ids, (0, shape[1] - len(ids))).astype(np.int32)[None]
        for t, step in zip(starts, steps, strict=True):
            part = np.s_[:, t : t + step.width]
            self.embedding({"ids": padded[part]}, {"x": x[part]}, tokens=step.width)
        if hooked:
            x[0, : len(ids)] = inputs.through_hooks(None, "embedding", x[0, : len(ids)])
        for index, (layer, cache) in enumerate(zip(self.layers, state.layers, strict=True)):
            if batch.has_prefill and index:
                yield index / len(self.layers)
            inputs.mark("onnx", index)
            if self._stays[index] and not hooked and len(steps) == 1:
                x = layer.on_device(x, cache, steps[0])
            else:
                x = layer(x, inputs, cache, steps, shape)
            if hooked:
                x[0, : len(ids)] = inputs.through_hooks(index, "residual", x[0, : len(ids)])
        inputs.mark("head")
        for t in range(0, len(batch.outputs), LOGIT_ROWS):
            batch.store_logits(t, self.unembed(x[0, batch.outputs[t : t + LOGIT_ROWS]]))
        inputs.mark("end")
        batch.routes = inputs.routes.finish(self.experts)
        state.length += len(ids)
        if self.target.name == "cpu":
            probes.memory_bytes += self._token_bytes(state.length)

    def unembed(self, x: np.ndarray) -> np.ndarray:
        width = self._width(len(x), LOGIT_ROWS)
        padded, logits = np.zeros((1, width, x.shape[1]), np.float32), np.empty((1, width, self.vocab_size), np.float32)
        padded[0, : len(x)] = x
        self.head({"x": padded}, {"logits": logits}, tokens=width)
        return logits[0, : len(x)]

    def _width(self, count: int, most: int) -> int:
        """A provider that compiles each shape gets only two: one token, and a full step."""
        return most if self.target.compiled and count > 1 else count

    def _token_bytes(self, depth: int) -> int:
        """The bytes of RAM that one token reads, as the container counts it. The cache counts the host's experts."""
        model, moes = self.export.model, {} if self.export.streams else self.spec.moe_layers
        experts = sum(moe.top_k * model.records[index].nbytes for index, moe in moes.items())
        return model.token_bytes + experts + self.attended_bytes(depth)
