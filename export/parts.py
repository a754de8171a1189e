"""The small parts of a graph: products, norms and activation functions.

Each takes any float type. A product of quantized weights gives the target's `product_dtype`, and `graph.widen` makes
float32 of that.
"""

from typing import Any

import numpy as np

from .builder import Builder
from .packing import pack
from .source import ContainerTensors, Matrix


def vector(graph: Builder, tensors: ContainerTensors, name: str, dtype: Any = np.float32) -> str:
    values = tensors.vector(name)
    return graph.weight(f"{name}.values", dtype, values.shape, lambda: [values])


def rms_norm(graph: Builder, tensors: ContainerTensors, name: str, x: str, dtype: Any = np.float32) -> str:
    """`dtype` is that of the weights and the result. The kernels always sum their squares in float32."""
    eps, weights = float(tensors.container.manifest.spec.norm_eps), vector(graph, tensors, name, dtype)
    return graph.node("SimplifiedLayerNormalization", name, graph.cast(x, dtype), weights, axis=-1, epsilon=eps)


def linear(graph: Builder, tensors: ContainerTensors, name: str, x: str) -> str:
    y = product(graph, tensors.matrix(name), name, x)
    bias = f"{name}.bias"
    return graph.node("Add", bias, y, vector(graph, tensors, bias)) if tensors.has(bias) else y


def product(graph: Builder, matrix: Matrix, name: str, x: str) -> str:
    """x @ W.T"""
    y = _scaled_product(graph, matrix, name, x)
    if not matrix.form.minimums:
        return y
    # Each group's minimum multiplies the sum of its activations. MatMul does the sum, as ReduceSum needs cuDNN.
    group, groups = matrix.form.group, matrix.groups
    by_group = graph.reshape(graph.resize(x, matrix.layout.columns, groups * group), 0, -1, group)
    sums = graph.node("MatMul", f"{name}.sums", by_group, graph.constant([[1]] * group, np.float32))
    shape = groups, matrix.layout.rows
    minimums = graph.weight(f"{name}.minimums", np.float32, shape, lambda: [np.concatenate([*matrix.minimums()]).T])
    less = graph.node("MatMul", f"{name}.less", graph.reshape(sums, 0, -1, groups), minimums)
    return graph.node("Sub", f"{name}.with minimums", y, less)


def _scaled_product(graph: Builder, matrix: Matrix, name: str, x: str) -> str:
    rows, columns, groups, (bits, group, _) = matrix.layout.rows, matrix.layout.columns, matrix.groups, matrix.form
    if bits == 32:
        weights = graph.weight(f"{name}.values", np.float32, (columns, rows), matrix.transposed)
        return graph.node("MatMul", name, x, weights)
    if bits == 8 and graph.target.compiled:  # MIGraphX's MatMulNBits takes only 4 bits
        codes = graph.weight(f"{name}.codes", np.uint8, (rows * groups, group), matrix.codes)
        scales = graph.weight(f"{name}.scales", np.float32, (rows * groups,), matrix.scales)
        zeros = graph.weight(f"{name}.zeros", np.uint8, (rows * groups,), lambda: [np.full(rows * groups, 128, "u1")])
        weights = graph.node("DequantizeLinear", f"{name}.weights", codes, scales, zeros, axis=0)
        weights = graph.resize(graph.reshape(weights, rows, groups * group), groups * group, columns)
        return graph.node("MatMul", name, x, graph.node("Transpose", f"{name}.transposed", weights, perm=[1, 0]))
    shape, dtype = (rows, groups, group * bits // 8), graph.target.product_dtype
    codes = graph.weight(f"{name}.codes", np.uint8, shape, lambda: (pack(each, bits) for each in matrix.codes()))
    scales = graph.weight(f"{name}.scales", dtype, (rows, groups), matrix.scales)
    sizes = {"K": columns, "N": rows, "bits": bits, "block_size": group, "accuracy_level": graph.accuracy_level}
    return graph.node("MatMulNBits", name, graph.cast(x, dtype), codes, scales, **sizes)  # type: ignore[arg-type]


def swiglu(graph: Builder, gate_up: str) -> str:
    """QuickGelu is x sigmoid(alpha x). There is a SwiGLU operator too, but the CPU provider could not check it."""
    gate, up = _halves(graph, gate_up)
    return graph.node("Mul", f"{gate_up}/swiglu", graph.node("QuickGelu", f"{gate_up}/silu", gate, alpha=1.0), up)


def geglu(graph: Builder, gate_up: str) -> str:
    """FastGelu is the tanh form of GELU, x (1 + tanh u) / 2. In bfloat16, that sum could cancel to nothing."""
    gate, up = _halves(graph, graph.widen(gate_up))
    return graph.node("Mul", f"{gate_up}/geglu", graph.node("FastGelu", f"{gate_up}/gelu", gate), up)


def _halves(graph: Builder, gate_up: str) -> list[str]:
    halves = [f"{gate_up}/gate", f"{gate_up}/up"]
    graph.node("Split", f"{gate_up}/split", gate_up, outputs=halves, axis=-1, num_outputs=2)
    return halves


def soft_cap(graph: Builder, name: str, x: str, cap: float) -> str:
    """cap * tanh(x / cap). 0 is no cap."""
    return graph.scale(graph.node("Tanh", f"{name}.tanh", graph.scale(x, 1 / cap)), cap) if cap else x


def sigmoid(graph: Builder, x: str) -> str:
    return graph.node("Sigmoid", f"{x}/sigmoid", x)


def softplus(graph: Builder, x: str) -> str:
    """max(x, 0) + log(1 + e**-|x|). For MIGraphX it is spelled out, as its own Softplus overflows above 88."""
    x = graph.widen(x)  # Softplus takes no bfloat16 before opset 22
    if not graph.target.compiled:
        return graph.node("Softplus", f"{x}/softplus", x)
    y = x
    for op in ("Abs", "Neg", "Exp"):
        y = graph.node(op, f"{x}/softplus/{op.lower()}", y)
    y = graph.node("Log", f"{x}/softplus/log", graph.node("Add", f"{x}/softplus/add", y, graph.constant(1, np.float32)))
    return graph.node("Add", f"{x}/softplus", graph.node("Relu", f"{x}/softplus/relu", x), y)
