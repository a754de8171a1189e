"""The router and the routed experts in a graph: all of a layer's experts for `device`, the most used for `hot`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from laguna_lab.backends.onnx.exportable import uses_qmoe
from laguna_lab.backends.onnx.targets import NOT_CHOSEN
from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.formats.weight_format import GROUP
from laguna_lab.spec import MoeSpec
from .builder import Builder
from .packing import SM80_COLUMNS, pack, pack_sm80
from .parts import soft_cap, softplus, swiglu, vector
from .source import ContainerTensors, Matrix

CHOSEN = "router.chosen"  # [T, K]


def routed_experts(graph: Builder, tensors: ContainerTensors, spec: MoeSpec, x: str, logits: str) -> str:
    logits = graph.reshape(graph.widen(logits), -1, spec.experts)
    y = mixture(graph, tensors, spec, range(spec.experts), x, _route(graph, tensors, spec, logits))
    if not spec.normalize:
        y = graph.node("Mul", "experts.unnormalized", y, _share_of_chosen(graph, spec, logits))
    return graph.scale(y, spec.scale)


def mixture(
    graph: Builder, tensors: ContainerTensors, spec: MoeSpec, experts: Sequence[int], x: str, log_weights: str
) -> str:
    """The outputs of these H experts, weighted by the softmax of log_weights [T, H]. At most top_k are not 0."""
    gate_up, down = (tensors.experts(name, experts) for name in ("gate_up", "down"))
    build = _qmoe if uses_qmoe(tensors.record) else _all_experts
    held = replace(spec, experts=len(experts), top_k=min(spec.top_k, len(experts)))
    return build(graph, held, gate_up, down, x, log_weights)


def _share_of_chosen(graph: Builder, spec: MoeSpec, logits: str) -> str:
    """[T, 1]: the chosen experts' share of a softmax over all. MatMul does the sum, as ReduceSum needs cuDNN."""
    shares = graph.node("Softmax", "router.shares", logits, axis=-1)
    picked = graph.node("GatherElements", "router.chosen shares", shares, CHOSEN, axis=1)
    return graph.node("MatMul", "router.total share", picked, graph.constant([[1]] * spec.top_k, np.float32))


def _route(graph: Builder, tensors: ContainerTensors, spec: MoeSpec, logits: str) -> str:
    """[T, E], whose softmax is the routing weights: the log of a chosen expert's affinity, and NOT_CHOSEN elsewhere.

    QMoE knows only a softmax over the top k, and on CUDA it ignores `router_weights`.
    """
    scores = affinity = logits
    if spec.router == "sigmoid":
        logits = soft_cap(graph, "router", logits, spec.logit_cap)
        bias = vector(graph, tensors, "router.selection_bias")
        scores = graph.node("Add", "router.scores", graph.node("Sigmoid", "router.sigmoid", logits), bias)
        # log(sigmoid(x)) = x - softplus(x), which holds below -18 too, where the CPU's Sigmoid gives 0.
        affinity = graph.node("Sub", "router.log sigmoid", logits, softplus(graph, logits))
    graph.node("TopK", "router.top k", scores, graph.constant([spec.top_k]), outputs=["router.best", CHOSEN], axis=-1)
    picked = graph.node("GatherElements", "router.picked", affinity, CHOSEN, axis=1)
    # Subtract the first, so that values are near 0, where bfloat16 is finest. ReduceMax would need cuDNN.
    picked = graph.node("Sub", "router.relative", picked, graph.resize(picked, spec.top_k, 1))
    nowhere = graph.node("Clip", "router.none", scores, *[graph.constant(NOT_CHOSEN, np.float32)] * 2)  # fills [T, E]
    return graph.node("ScatterElements", "router.log weights", nowhere, CHOSEN, picked, axis=1)


def _qmoe(graph: Builder, spec: MoeSpec, gate_up: list[Matrix], down: list[Matrix], x: str, log_weights: str) -> str:
    multiple, size = SM80_COLUMNS if graph.target.sm80 else GROUP, down[0].layout.rows
    hidden, width = round_up(size, multiple), round_up(spec.width, multiple)
    neighbours = np.arange(2 * spec.width).reshape(2, -1).T.ravel()  # each gate row, then its up row
    more: dict[str, Any] = {"weights_prepacked": 1} if graph.target.sm80 else {}
    if graph.accuracy_level:
        more["accuracy_level"] = graph.accuracy_level
    if down[0].form.bits != gate_up[0].form.bits:
        more["fc2_expert_weight_bits"] = down[0].form.bits
    y = graph.node(
        "QMoE",
        "experts",
        graph.narrow(graph.resize(x, size, hidden)),
        graph.narrow(log_weights),
        *_stacked(graph, "experts.gate_up", gate_up, neighbours, 2 * width, hidden),
        "",
        *_stacked(graph, "experts.down", down, np.arange(size), hidden, width),
        k=spec.top_k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=1.0,
        activation_beta=0.0,
        expert_weight_bits=gate_up[0].form.bits,
        block_size=down[0].form.group,
        **more,
    )
    return graph.resize(y, hidden, size)


def _stacked(
    graph: Builder, name: str, matrices: list[Matrix], order: np.ndarray, rows: int, columns: int
) -> list[str]:
    """All experts' codes and scales, with their rows in `order`, and padded with zeros to [rows, columns]."""
    (bits, group, _), packer = matrices[0].form, pack_sm80 if graph.target.sm80 else pack

    def padded(pieces: Iterator[np.ndarray], width: int, zero: int) -> np.ndarray:
        whole = np.concatenate(list(pieces))[order]
        return np.pad(whole, ((0, rows - len(whole)), (0, width - whole.shape[1])), constant_values=zero)

    def codes() -> Iterator[np.ndarray]:
        return (packer(padded(matrix.codes(), columns, 1 << bits - 1), bits) for matrix in matrices)

    def scales() -> Iterator[np.ndarray]:
        return (padded(matrix.scales(), columns // group, 0) for matrix in matrices)

    return [
        graph.weight(f"{name}.codes", np.uint8, (len(matrices), rows, columns * bits // 8), codes),
        graph.weight(f"{name}.scales", graph.compute, (len(matrices), rows, columns // group), scales),
    ]


def _all_experts(
    graph: Builder, spec: MoeSpec, gate_up: list[Matrix], down: list[Matrix], x: str, log_weights: str
) -> str:
    """QMoE takes no float weights. So every token passes every expert, and most get the weight 0: exact, and slow."""

    def stacked(name: str, matrices: list[Matrix], *shape: int) -> str:
        return graph.weight(f"{name}.values", np.float32, shape, lambda: (p for m in matrices for p in m.transposed()))

    size = down[0].layout.rows
    first = stacked("experts.gate_up", gate_up, spec.experts, size, 2 * spec.width)
    hidden = swiglu(graph, graph.node("MatMul", "experts.gate_up", x, first))  # [E, T, F]
    hidden = graph.node("Transpose", "experts.by token", hidden, perm=[1, 0, 2])
    weights = graph.reshape(graph.node("Softmax", "router.weights", log_weights, axis=-1), 0, 0, 1)
    hidden = graph.reshape(graph.node("Mul", "experts.weighted", hidden, weights), 1, -1, spec.experts * spec.width)
    return graph.node("MatMul", "experts", hidden, stacked("experts.down", down, spec.experts * spec.width, size))
