"""Attention, as in laguna_lab/model/attention.py. Values are [1, T, heads * d] unless a comment says otherwise."""

from typing import Any

import numpy as np

from laguna_lab.backends.onnx.kv_cache import head_size
from laguna_lab.spec import AttentionSpec
from .builder import Builder
from .float16 import divisors
from .parts import linear, rms_norm, sigmoid, soft_cap, softplus
from .source import ContainerTensors


def attention(graph: Builder, tensors: ContainerTensors, spec: AttentionSpec, x: str) -> str:
    d, names = spec.head_dim, ["attention.q", "attention.k", "attention.v"]
    widths = graph.constant([spec.heads * d, spec.kv_heads * d, spec.kv_heads * d])
    graph.node("Split", "attention.split", linear(graph, tensors, "attention.qkv", x), widths, outputs=names, axis=-1)
    q = _norm_and_rope(graph, tensors, spec, names[0], spec.heads)
    k = _norm_and_rope(graph, tensors, spec, names[1], spec.kv_heads)
    q, k, v = (_resize_heads(graph, each, d, head_size(spec)) for each in (q, k, names[2]))

    shape = 1, spec.kv_heads, "slots", head_size(spec)
    keys, values = graph.input("keys", graph.compute, shape), graph.input("values", graph.compute, shape)
    if graph.target.compiled:
        heads, keys, values = _unfused(graph, spec, q, k, v, keys, values)
    else:
        heads, keys, values = _fused(graph, tensors, spec, q, k, v, keys, values)
    graph.output("new_keys", keys, graph.compute, shape)
    graph.output("new_values", values, graph.compute, shape)

    heads = _resize_heads(graph, heads, head_size(spec), d)
    if spec.gate:
        function = {"softplus": softplus, "sigmoid": sigmoid}[spec.gate_function]
        gate = graph.reshape(function(graph, linear(graph, tensors, "attention.gate", x)), 0, 0, spec.heads, -1)
        gate = graph.cast(gate, graph.types[heads])
        gated = graph.node("Mul", "attention.gated", graph.reshape(heads, 0, 0, spec.heads, d), gate)
        heads = graph.reshape(gated, 0, 0, -1)
    return linear(graph, tensors, "attention.out", heads)


def _norm_and_rope(graph: Builder, tensors: ContainerTensors, spec: AttentionSpec, name: str, heads: int) -> str:
    """The norm and rope of queries or keys. The tables hold only these tokens' rows, computed in float64."""
    x, dtype, pairs = name, graph.types[name], -(-spec.rope.dims // 2)
    if spec.qk_norm and spec.norm_across_heads:
        x = rms_norm(graph, tensors, f"{name}_norm", x, dtype)
    elif spec.qk_norm:
        normed = rms_norm(graph, tensors, f"{name}_norm", graph.reshape(x, 0, 0, heads, spec.head_dim), dtype)
        x = graph.reshape(normed, 0, 0, -1)
    if not pairs:
        return x
    rows = graph.input("table_rows", np.int64, [1, "tokens"])
    cos, sin = (graph.cast(graph.input(table, np.float32, ["tokens", pairs]), dtype) for table in ("cos", "sin"))
    return graph.node(
        "RotaryEmbedding", f"{name}_rope", x, rows, cos, sin, num_heads=heads, rotary_embedding_dim=2 * pairs
    )


def _resize_heads(graph: Builder, x: str, size: int, wanted: int) -> str:
    if size == wanted:
        return x
    return graph.reshape(graph.resize(graph.reshape(x, 0, 0, -1, size), size, wanted), 0, 0, -1)


def _fused(
    graph: Builder, tensors: ContainerTensors, spec: AttentionSpec, q: str, k: str, v: str, keys: str, values: str
) -> list[str]:
    """The operator could apply rope itself, but would want a row of the tables for every key in the cache."""
    q_divisor, k_divisor, v_divisor = divisors(tensors, spec) if graph.compute == np.float16 else (1, 1, 1)
    outputs = ["attention.heads", "attention.keys", "attention.values"]
    cap: dict[str, Any] = {"softcap": float(spec.score_cap)} if spec.score_cap else {}
    graph.node(
        "GroupQueryAttention",
        outputs[0],
        graph.narrow(graph.scale(q, 1 / q_divisor)),
        graph.narrow(graph.scale(k, 1 / k_divisor)),
        graph.narrow(graph.scale(v, 1 / v_divisor)),
        keys,
        values,
        graph.input("last_row", np.int32, [1]),
        graph.input("used_rows", np.int32, []),
        outputs=outputs,
        num_heads=spec.heads,
        kv_num_heads=spec.kv_heads,
        scale=float(spec.scale * q_divisor * k_divisor) or 1e-30,  # 0 would ask for the default
        local_window_size=spec.window or -1,
        **cap,
    )
    return [graph.scale(graph.cast(outputs[0], graph.target.product_dtype), v_divisor), *outputs[1:]]


def _unfused(graph: Builder, spec: AttentionSpec, q: str, k: str, v: str, keys: str, values: str) -> list[str]:
    """Attention from standard operators, on a fixed-size cache. R query heads share each of the G key-value heads."""
    groups, d = spec.kv_heads, head_size(spec)
    sources = graph.input("source_rows", np.int32, ["slots"])

    def by_group(x: str) -> str:  # [1, G, T, ...]
        return graph.node("Transpose", f"{x}/by group", graph.reshape(x, 0, 0, groups, -1), perm=[0, 2, 1, 3])

    def appended(name: str, cache: str, new: str) -> str:
        both = graph.node("Concat", f"{name}/old and new", cache, by_group(new), axis=2)
        return graph.node("Gather", name, both, sources, axis=2)

    keys, values = appended("attention.keys", keys, k), appended("attention.values", values, v)
    queries = graph.reshape(by_group(graph.scale(q, spec.scale)), 1, groups, -1, d)  # [1, G, T * R, d]
    columns = graph.node("Transpose", "attention.key columns", keys, perm=[0, 1, 3, 2])
    scores = graph.node("MatMul", "attention.scores", queries, columns)  # [1, G, T * R, slots]
    scores = soft_cap(graph, "attention", scores, spec.score_cap)

    query_rows = graph.input("query_rows", np.int32, ["queries", 1])
    key_rows = graph.input("key_rows", np.int32, ["slots"])
    age = graph.node("Sub", "attention.age", query_rows, key_rows)
    visible = graph.node("GreaterOrEqual", "attention.not later", age, graph.constant(0, np.int32))
    if spec.window:
        recent = graph.node("Less", "attention.in window", age, graph.constant(spec.window, np.int32))
        visible = graph.node("And", "attention.visible", visible, recent)
    scores = graph.node("Where", "attention.masked", visible, scores, graph.constant(-1e30, np.float32))
    mixed = graph.node("MatMul", "attention.mixed", graph.node("Softmax", "attention.weights", scores, axis=-1), values)
    mixed = graph.reshape(mixed, 1, groups, -1, spec.heads // groups * d)
    return [graph.reshape(graph.node("Transpose", "attention.heads", mixed, perm=[0, 2, 1, 3]), 0, 0, -1), keys, values]
