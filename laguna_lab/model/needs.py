"""Which kernels a model runs. A dry recording of its forward pass tells, before any of its weights are here."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba._dispatcher import compute_fingerprint

from laguna_lab.experts.route_bias import RouteBias
from laguna_lab.kernels.formats.products import ARGUMENTS, product_of
from laguna_lab.kernels.jit import Variant
from laguna_lab.kernels.ops import routing
from laguna_lab.kernels.runtime.graph import Graph
from laguna_lab.kernels.runtime.placeholders import NotRecordable
from laguna_lab.kernels.runtime.workers import WORKER_KERNELS
from laguna_lab.probes import Probes
from laguna_lab.weights.container.manifest import Manifest
from .batch import Batch, Phase, Span
from .decoder import Decoder
from .graphs import Forward, record
from .inputs import Inputs
from .moe import Moe
from .weights import Weights

BIND = numba.int64[:, ::1], numba.int64, numba.boolean  # what a Step's kernel takes before the step's own arguments


def decoder_kernels(manifest: Manifest, kv: str) -> list[Variant]:
    """The kernels of the whole numba backend, with a KV cache of this precision."""
    decoder = _without_weights(manifest, kv)
    return _kernels_of(decoder, [decoder.run, decoder.mtp.predict] if decoder.mtp else [decoder.run])


def moe_kernels(manifest: Manifest) -> list[Variant]:
    """The kernels of the routers and the routed experts: all that the host runs of an ONNX export."""
    decoder = _without_weights(manifest, "f32")

    def routed_experts(inputs: Inputs) -> None:
        for layer in decoder.layers:
            if isinstance(layer.mlp, Moe):
                layer.mlp.shared = None  # the export's graphs run the shared expert
                layer.mlp(inputs.hidden, inputs)

    return _kernels_of(decoder, [routed_experts])


def _kernels_of(decoder: Decoder, forwards: list[Forward]) -> list[Variant]:
    """Record each function on one token, and list each kernel once for each set of argument types."""
    manifest, graph = decoder.manifest, Graph([], dry=True)
    state, hidden = decoder.new_state(), np.empty((1, manifest.spec.hidden_size), np.float32)
    state.resize(1)
    batch = Batch([Span(state, 0, [0], Phase.DECODE, 1)], hidden=hidden)
    for forward in forwards:
        with suppress(NotRecordable):  # a learner's numpy patch. The kernels after it are compiled on first use
            record(forward, Inputs(batch, decoder.probes).prepare(batch, ()), graph)
    distinct = {(step, compute_fingerprint(arguments)): arguments for step, _, arguments in graph.steps}
    products = [Variant(product_of(name), ARGUMENTS) for name in sorted(graph.formats)]
    steps = [Variant(step.kernel, (*BIND, numba.typeof(arguments))) for (step, _), arguments in distinct.items()]
    outside_graphs = [*WORKER_KERNELS, *([routing.follow_routing, routing.follow_layers] if manifest.records else [])]
    variants = [*products, *map(Variant.declared, outside_graphs), *steps]
    return sorted(variants, key=lambda each: each.name != "attend")  # the slowest to compile should start first


def _without_weights(manifest: Manifest, kv: str) -> Decoder:
    """A decoder whose matrices and expert cache are empty. It can be recorded, and must not be run."""
    nothing, shapes = np.empty(0, np.uint8), manifest.dense_shapes()
    arrays = {name: nothing if len(shape) == 2 else np.empty(shape, np.float32) for name, shape in shapes.items()}
    cache: Any = SimpleNamespace(probes=Probes(), wants_lookahead=True, guesses_after_fetch=False)
    cache.route_bias = RouteBias()
    cache.places, cache.memory = np.empty(manifest.spec.experts_shape, np.int64), lambda layer: nothing
    return Decoder(manifest, Weights(arrays, manifest.matrices), cache, context=1, chunk=1, kv=kv, threads=1)
