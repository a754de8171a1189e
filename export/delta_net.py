"""The gated delta net, as in laguna_lab/model/delta_net.py. Values are [1, T, heads * d] unless a comment says so.

All between the products is float32 on every target, since errors in the state would add up from token to token.
onnxruntime also has a single GatedDeltaNet operator, but its WebGPU provider lacks that one.
"""

import numpy as np

from laguna_lab.backends.onnx.delta_state import state_shapes
from laguna_lab.spec import DeltaNetSpec
from .builder import Builder
from .parts import linear, vector
from .source import ContainerTensors

UNIT_EPS = 1e-6  # is added to a head's sum of squares


def delta_net(graph: Builder, tensors: ContainerTensors, spec: DeltaNetSpec, x: str) -> str:
    shapes = state_shapes(spec)
    state = {name: graph.input(name, np.float32, shape) for name, shape in shapes.items()}
    q, k, v = _convolve(graph, tensors, spec, linear(graph, tensors, "attention.qkv", x), state["conv_inputs"])
    heads = graph.node(
        "LinearAttention",
        "attention.heads",
        _unit_heads(graph, spec, q),
        _unit_heads(graph, spec, k),
        v,
        state["matrices"],
        *_gates(graph, tensors, linear(graph, tensors, "attention.rates", x)),
        outputs=["attention.heads", "attention.matrices"],
        update_rule="gated_delta",
        q_num_heads=spec.value_heads if spec.tiled else spec.key_heads,
        kv_num_heads=spec.value_heads,
        scale=spec.key_dim**-0.5,
    )
    for name, shape in shapes.items():
        graph.output(f"new_{name}", f"attention.{name}", np.float32, shape)

    norm, gate = vector(graph, tensors, "attention.norm"), linear(graph, tensors, "attention.gate", x)
    eps = float(tensors.container.manifest.spec.norm_eps)
    gated = graph.node("GatedRMSNorm", "attention.gated", heads, norm, gate, epsilon=eps)  # its activation is silu
    return linear(graph, tensors, "attention.out", gated)


def _convolve(graph: Builder, tensors: ContainerTensors, spec: DeltaNetSpec, qkv: str, earlier: str) -> list[str]:
    """silu of the causal convolution, as q, k and v. `earlier` holds the inputs of the tokens before these."""
    taps = np.zeros((spec.channels, 1, state_shapes(spec)["conv_inputs"][1] + 1), np.float32)
    taps[:, 0, -spec.taps :] = tensors.vector("attention.conv").reshape(spec.taps, -1).T
    mixed = graph.node(
        "CausalConvWithState",
        "attention.conv",
        qkv,
        graph.weight("attention.conv.values", np.float32, taps.shape, lambda: [taps]),
        "",  # no bias
        earlier,
        outputs=["attention.conv", "attention.conv_inputs"],
        activation="silu",
        ndim=1,
        channels_last=1,
    )
    names, key_width = ["attention.q", "attention.k", "attention.v"], spec.key_heads * spec.key_dim
    widths = graph.constant([key_width, key_width, spec.value_heads * spec.value_dim])
    graph.node("Split", "attention.split", mixed, widths, outputs=names, axis=-1)
    return names


def _unit_heads(graph: Builder, spec: DeltaNetSpec, x: str) -> str:
    """Scale each head of queries or keys to a length of one: an RMS norm whose weights are all 1 / sqrt(d)."""
    d = spec.key_dim
    weights = graph.weight(f"{x}_unit.values", np.float32, [d], lambda: [np.full(d, d**-0.5)])
    heads = graph.reshape(x, 0, 0, spec.key_heads, d)
    unit = graph.node("SimplifiedLayerNormalization", f"{x}_unit", heads, weights, axis=-1, epsilon=UNIT_EPS / d)
    unit = graph.reshape(unit, 0, 0, -1)
    if spec.tiled:  # LinearAttention shares a key head only between neighbours, so each value head gets a copy
        return graph.node("Concat", f"{x}_tiled", *[unit] * (spec.value_heads // spec.key_heads), axis=-1)
    return unit


def _gates(graph: Builder, tensors: ContainerTensors, rates: str) -> list[str]:
    """Each [1, T, value heads]: the log of the share of its matrix that a head keeps, and how strongly it writes."""
    logits, gates = ["attention.decay_logits", "attention.strength_logits"], ["attention.decay", "attention.strength"]
    graph.node("Split", "attention.rates/split", graph.widen(rates), outputs=logits, axis=-1, num_outputs=2)
    bias, log_decay = (vector(graph, tensors, f"attention.{name}") for name in ("decay_bias", "log_decay"))
    graph.node("LinearAttentionGate", "attention.gates", logits[0], bias, log_decay, logits[1], outputs=gates)
    return gates
