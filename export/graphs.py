"""The graphs of an export. What passes between them is float32 [1, T, D], whatever the target."""

from collections.abc import Callable

import numpy as np
import onnx

from laguna_lab.backends.onnx.export_folder import MOVE, Export, hot_name, layer_name
from laguna_lab.backends.onnx.targets import ROUTED_IN_GRAPHS
from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LayerSpec
from laguna_lab.weights.container.container import Container
from .attention import attention
from .builder import Builder
from .delta_net import delta_net
from .experts import mixture, routed_experts
from .packing import pack
from .parts import geglu, linear, product, rms_norm, sigmoid, soft_cap, swiglu
from .source import ContainerTensors

_MIXERS: dict[type, Callable[..., str]] = {AttentionSpec: attention, DeltaNetSpec: delta_net}


def build_graphs(export: Export, container: Container) -> dict[str, Builder]:
    """All graphs by name. Matrices are read only later, when a graph's weights file is written."""

    def new() -> Builder:
        return Builder(export.target, export.accuracy_level)

    graphs = {MOVE: _move_rows(new()), "embedding": _embedding(new(), ContainerTensors(container))}
    for index in range(len(export.model.spec.layers)):
        graphs[layer_name(index)] = _layer(new(), ContainerTensors(container, index), export.experts)
    for index, experts in export.hot_by_layer.items():
        graphs[hot_name(index)] = _hot(new(), ContainerTensors(container, index), experts)
    return graphs | {"head": _head(new(), ContainerTensors(container))}


def _layer(graph: Builder, tensors: ContainerTensors, experts: str) -> Builder:
    assert tensors.layer is not None
    model = tensors.container.manifest.spec
    spec, shape = model.layers[tensors.layer], (1, "tokens", model.hidden_size)

    def add(block: str, x: str, y: str) -> str:
        y = rms_norm(graph, tensors, f"{block}_post_norm", y) if spec.post_norms else y
        return graph.node("Add", f"plus {block}", x, graph.scale(y, model.residual_scale))

    x = graph.input("x", np.float32, shape)
    normed = rms_norm(graph, tensors, "attention_norm", x)
    mixer = _MIXERS[type(spec.attention)]  # attention, or a delta net
    x = add("attention", x, mixer(graph, tensors, spec.attention, normed))
    normed = rms_norm(graph, tensors, "mlp_norm", x)
    if spec.mlp_width:
        x = add("mlp", x, _mlp(graph, tensors, spec, normed))
    if spec.moe:
        logits = linear(graph, tensors, "router", normed)
        if experts in ROUTED_IN_GRAPHS:
            x = add("experts", x, routed_experts(graph, tensors, spec.moe, normed, logits))
        else:
            graph.output("expert_input", normed, np.float32, shape)
            graph.output("router_logits", logits, np.float32, [1, "tokens", spec.moe.experts])
    graph.output("residual", x, np.float32, shape)
    return graph


def _hot(graph: Builder, tensors: ContainerTensors, experts: list[int]) -> Builder:
    """A layer's hot experts. They are a separate graph, so that it can run while the CPU computes the other experts."""
    assert tensors.layer is not None
    model = tensors.container.manifest.spec
    x = graph.input("x", np.float32, shape := (1, "tokens", model.hidden_size))
    log_weights = graph.input("log_weights", np.float32, ["tokens", len(experts)])
    y = mixture(graph, tensors, model.moe_layers[tensors.layer], experts, x, log_weights)
    graph.output("y", y, np.float32, shape)
    return graph


def _mlp(graph: Builder, tensors: ContainerTensors, spec: LayerSpec, x: str) -> str:
    """A dense layer's MLP, or the shared expert."""
    activate = {"silu": swiglu, "gelu": geglu}[spec.activation]
    y = linear(graph, tensors, "mlp.down", activate(graph, linear(graph, tensors, "mlp.gate_up", x)))
    if spec.shared_gate:
        y = graph.node("Mul", "mlp.gated", y, sigmoid(graph, linear(graph, tensors, "mlp.shared_gate", x)))
    return y


def _embedding(graph: Builder, tensors: ContainerTensors) -> Builder:
    model, matrix = tensors.container.manifest.spec, tensors.matrix("embedding")
    ids, groups, (bits, group, minimums) = graph.input("ids", np.int32, [1, "tokens"]), matrix.groups, matrix.form
    if bits == 32 or (bits == 4 and graph.target.compiled):
        table = graph.weight("embedding.values", np.float32, (model.vocab_size, model.hidden_size), matrix.floats)
        x = graph.node("Gather", "embedding", table, ids)
    else:
        shape = model.vocab_size, groups * group * bits // 8
        codes = graph.weight("embedding.codes", np.uint8, shape, lambda: (pack(c, bits) for c in matrix.codes()))
        scales = graph.weight("embedding.scales", np.float32, (model.vocab_size, groups), matrix.scales)
        if graph.target.compiled:
            x = graph.node("Gather", "codes", codes, ids)
            x = graph.node("Cast", "embedding.floats", x, to=onnx.TensorProto.FLOAT)
            x = graph.node("Sub", "embedding.signed", x, graph.constant(128, np.float32))
            x = graph.reshape(x, 0, 0, -1, group)
            factors = graph.reshape(graph.node("Gather", "scales", scales, ids), 0, 0, -1, 1)
            x = graph.reshape(graph.node("Mul", "embedding", x, factors), 0, 0, -1)
        else:
            x = graph.node("GatherBlockQuantized", "embedding", codes, ids, scales, bits=bits, block_size=group)
        if minimums:
            table = graph.weight("embedding.minimums", np.float32, (model.vocab_size, groups), matrix.minimums)
            less = graph.reshape(graph.node("Gather", "minimums", table, ids), 0, 0, -1, 1)
            x = graph.node("Sub", "embedding.with minimums", graph.reshape(x, 0, 0, -1, group), less)
            x = graph.reshape(x, 0, 0, -1)
        x = graph.resize(x, groups * group, model.hidden_size)
    graph.output("x", graph.scale(x, model.embedding_scale), np.float32, [1, "tokens", model.hidden_size])
    return graph


def _head(graph: Builder, tensors: ContainerTensors) -> Builder:
    model = tensors.container.manifest.spec
    x = rms_norm(graph, tensors, "norm", graph.input("x", np.float32, [1, "tokens", model.hidden_size]))
    logits = product(graph, tensors.matrix("embedding" if model.tied_head else "head"), "head", x)
    logits = soft_cap(graph, "head", graph.scale(logits, 1 / model.logit_divisor), model.logit_cap)
    graph.output("logits", logits, np.float32, [1, "tokens", model.vocab_size])
    return graph


def _move_rows(graph: Builder) -> Builder:
    rows = graph.input("rows", np.int32, ["new_slots"])
    for name in ("keys", "values"):
        cache = graph.input(name, graph.compute, [1, "heads", "slots", "head_size"])
        moved = graph.node("Gather", f"moved {name}", cache, rows, axis=2)
        graph.output(f"new_{name}", moved, graph.compute, [1, "heads", "new_slots", "head_size"])
    return graph
