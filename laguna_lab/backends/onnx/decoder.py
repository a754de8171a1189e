"""The forward pass on onnxruntime: the same backend as model/decoder.py, on an export's graphs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.model.batch import Batch, check_batch
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.moe import link_layers
from laguna_lab.model.router import Router
from laguna_lab.model.state import attended_bytes
from laguna_lab.model.weights import Weights
from laguna_lab.spec import DeltaNetSpec
from .delta_state import DeviceDeltaState
from .device import Device
from .export_folder import MOVE, Export
from .exportable import uses_qmoe
from .graph import OnnxGraph
from .hot import HostMoe, HotExperts
from .kv_cache import DeviceKVCache
from .memory import LOGIT_ROWS, Needs
from .offload_session import Offload, session_settings
from .providers import safe_step
from .segment import EMBEDDING, Segment
from .state import DeviceState, OnnxState, TokenStep


class OnnxDecoder:
    """The whole model, as an export's graphs on their devices. It is a backends.protocol.Backend."""

    mtp, stages, resets = None, 1, 0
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
        offload: Offload | None = None,
    ) -> None:
        """`split` is how many layers each device takes, in order. `routers` is for an export that streams."""
        self.spec = spec = export.model.spec
        export = replace(export, folder=export.folder.resolve())  # sessions are opened later too
        self.export, self.target, self.experts, self.probes = export, export.target, experts, experts.probes
        self.attended_bytes = attended_bytes(spec, "f32")
        self.cuts_back_snapshots = not any(isinstance(each.attention, DeltaNetSpec) for each in spec.layers)
        self.split, self.vocab_size, self.context, self.threads = split, spec.vocab_size, context, threads
        needs = offload.budget.needs if offload else Needs(export.model, export.target, export.experts, export.hot)
        has_qmoe = not needs.streams and any(map(uses_qmoe, export.model.records.values()))
        self.step = needs.step if self.target.platform != "webgpu" else safe_step(self.target, has_qmoe)
        self.chunk = chunk if routers else self.step

        self.devices = [Device(self.target, number, export.folder / f"{MOVE}.onnx") for number in split]
        self._places = [on for on, count in zip(self.devices, split.values(), strict=True) for _ in range(count)]
        self._movers = {device: OnnxGraph(export, [MOVE], device) for device in self.devices}
        thread = ThreadPoolExecutor(1, "hot-experts")  # it starts with its first work, and ends with this object
        self.hot = {index: HotExperts(export, index, self._places[index], thread) for index in export.hot_by_layer}
        moes: dict[int, HostMoe] = {}
        if routers:
            for index, moe in spec.moe_layers.items():
                router = Router(index, moe, routers.under(f"layers.{index}"), experts)
                moes[index] = HostMoe(index, router, export.model.records[index], experts, self.hot.get(index))
            link_layers([(moe, routers.vector(f"layers.{index}.mlp_norm")) for index, moe in moes.items()])
        self._moes, self.head = moes, OnnxGraph(export, ["head"], self.devices[-1])
        self._segments: dict[range, Segment] = {}
        self._offload = offload
        self.set_cuda_graphs(True)
        self._open_segments()
        for device, mover in self._movers.items():
            device.reserve_arena(mover.session, needs.arena(context))

    @property
    def graphs(self) -> list[OnnxGraph]:
        """The open sessions: the segments in order, the head, and any hot experts."""
        segments = sorted(self._segments.values(), key=lambda segment: segment.layers.start)
        return [*(each.graph for each in segments), self.head, *(each.graph for each in self.hot.values())]

    @property
    def cuda_graphs(self) -> bool:
        """Is decode captured and replayed?"""
        return self.target.platform == "cuda" and self.devices[0].replays

    def set_cuda_graphs(self, on: bool) -> None:
        """Never under offload, where each run waits for the stream, and moves experts between runs."""
        for device in self.devices:
            device.replays = on and bool(device.stream) and not self._offload

    def _open_segments(self) -> list[Segment]:
        """A segment ends where the host needs the residual: for its experts, for another device, or for hooks.

        So the first pass with hooks on the residual opens a session for each layer, and the first without rejoins them.
        """
        places, last = self._places, len(self._places) - 1
        apart = self.target.compiled or self.probes.wants_in_any_layer("embedding", "residual")
        ends = [EMBEDDING] * apart + [i for i in range(last) if apart or i in self._moes or places[i] != places[i + 1]]
        wanted = [range(before + 1, end + 1) for before, end in pairwise([EMBEDDING - 1, *ends, last])]
        for layers in self._segments.keys() - set(wanted):
            del self._segments[layers]  # first, since the device may not hold its weights twice
        for layers in wanted:
            if layers not in self._segments:
                device, moe = places[max(layers[-1], 0)], self._moes.get(layers[-1])
                with session_settings(self._offload, device.number, layers) as settings:
                    self._segments[layers] = Segment(self.export, layers, device, moe, settings)
        return [self._segments[layers] for layers in wanted]

    def check(self) -> None:
        """A device's faults show when it is used."""

    def new_state(self) -> OnnxState:
        def new(mixer: Any, on: Device) -> DeviceState:
            is_delta_net = isinstance(mixer, DeltaNetSpec)
            return DeviceDeltaState(mixer, on) if is_delta_net else DeviceKVCache(mixer, self._movers[on])

        return OnnxState([new(layer.attention, on) for layer, on in zip(self.spec.layers, self._places, strict=True)])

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
        ids, state = batch.ids, batch.spans[0].state
        snapshots = {each.length - state.length: each for each in batch.spans[0].snapshots}  # by the row that follows
        starts = sorted({*range(0, len(ids), self.step), *snapshots})
        steps = [
            TokenStep(state.length + t, end - t, self._width(end - t, self.step), snapshots.get(end))
            for t, end in pairwise([*starts, len(ids)])
        ]

        self.experts.recover()
        probes, inputs = self.probes, Inputs(batch, self.probes)
        x = np.zeros((1, sum(step.width for step in steps)), np.int32)  # the ids [1, T]; then the residual [1, T, D]
        x[0, : len(ids)] = ids
        for segment in self._open_segments():
            first, last = max(segment.layers[0], 0), segment.layers[-1]
            if batch.has_prefill and first:
                yield first / len(self._places)
            if last != EMBEDDING:
                inputs.mark("onnx", first)
            x = segment(x, inputs, state, steps)
            if probes.hooks:
                layer, part = (None, "embedding") if last == EMBEDDING else (last, "residual")
                x[0, : len(ids)] = inputs.through_hooks(layer, part, x[0, : len(ids)])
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
        self.head({"x": padded}, {"logits": logits}, width)
        return logits[0, : len(x)]

    def _width(self, count: int, most: int) -> int:
        """A provider that compiles each shape gets only two: one token, and a full step."""
        return most if self.target.compiled and count > 1 else count

    def _token_bytes(self, depth: int) -> int:
        """The bytes of RAM that one token reads, as the container counts it. The cache counts the host's experts."""
        model, moes = self.export.model, {} if self.export.streams else self.spec.moe_layers
        experts = sum(moe.top_k * model.records[index].nbytes for index, moe in moes.items())
        return model.token_bytes + experts + self.attended_bytes(depth)
