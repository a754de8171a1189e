"""Which float type each value of a graph has, and the bounds that keep float16 from overflowing."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import laguna_export
from laguna_export import float16
from laguna_export.builder import Builder
from laguna_lab import LagunaError
from laguna_lab.backends.onnx.memory import Needs
from laguna_lab.backends.onnx.splitting import most_context
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.plan.budget import make_plan
from laguna_lab.spec import AttentionSpec, RopeSpec
from laguna_lab.weights.container.manifest import Manifest

pytestmark = pytest.mark.thorough


def casts(container, dest, target):
    """The Casts of a layer with experts: the values that are narrowed, and those that are widened."""
    graph = onnx.load(laguna_export.export(container, dest, target) / "layer-001.onnx", load_external_data=False).graph
    found = [(node.attribute[0].i, node.input[0]) for node in graph.node if node.op_type == "Cast"]
    widened = {value for to, value in found if to == onnx.TensorProto.FLOAT}
    return {value for _, value in found} - widened, widened


def test_cuda_stays_in_bfloat16_between_products(container, tmp_path):
    narrowed, widened = casts(container(), tmp_path / "x", "cuda")
    assert widened == {"attention.gate", "attention.out", "mlp.down", "experts"}
    gate = "attention.gate/float32/softplus/as [0, 0, 6, -1]"
    assert narrowed == {"attention_norm", "cos", "sin", gate, "mlp_norm", "router.log weights"}


def test_only_attention_is_float16_on_cuda75(container, tmp_path):
    narrowed, widened = casts(container(), tmp_path / "x", "cuda75")
    assert (narrowed, widened) == ({"attention.q_rope", "attention.k_rope", "attention.v"}, {"attention.heads"})


def test_a_node_with_two_float_types_works_in_float32():
    graph = Builder(TARGETS["cuda"], 0)
    narrow, wide = graph.input("narrow", graph.compute, [4]), graph.input("wide", np.float32, [4])
    assert graph.types[graph.reshape(graph.node("Mul", "square", narrow, narrow), 2, 2)] == graph.compute
    assert graph.types[graph.node("Add", "sum", narrow, wide)] == np.float32
    assert (graph.narrow(narrow), graph.widen(wide)) == (narrow, wide)


def test_the_bounds_are_reached_by_the_worst_input():
    """One head of 4. An input that points along a row of the matrix gives that row's largest product."""
    random = np.random.default_rng(0)
    matrix, gains, bias = random.normal(size=(12, 32)), random.normal(size=32), random.normal(size=12)
    vectors = {"attention_norm": gains, "attention.qkv.bias": bias}
    vectors |= {"attention.q_norm": np.array([1, -3, 0, 2]), "attention.k_norm": np.array([1, 1, 5, 1])}
    tensors = SimpleNamespace(
        vector=vectors.get, matrix=lambda name: SimpleNamespace(floats=lambda: np.split(matrix, 2))
    )
    inputs = np.concatenate([matrix * gains, -matrix * gains])
    normed = inputs / np.sqrt((inputs**2).mean(axis=1, keepdims=True)) * gains
    q, k, v = np.abs(normed @ matrix.T + bias).max(axis=0).reshape(3, 4).max(axis=1)

    spec = AttentionSpec(1, 1, 4, RopeSpec(1e4, 4, attention_factor=1.5), 0.5, bias=True)
    rope = 1.5 * 2**0.5
    assert float16.bounds(tensors, spec) == pytest.approx([rope * q, rope * k, v])
    assert float16.bounds(tensors, replace(spec, qk_norm=True)) == pytest.approx([rope * 6, rope * 10, v])


def test_cuda75_holds_no_more_context_than_its_attention_can_launch(container):
    manifest = Manifest.read(container())
    manifest = replace(manifest, spec=replace(manifest.spec, max_positions=1 << 20))
    needs = {name: Needs(manifest, TARGETS[name], "host") for name in ("cuda", "cuda75")}
    assert [most_context(each, {0: 10**11}) for each in needs.values()] == [1 << 20, 65_535]
    with pytest.raises(LagunaError, match="context.*65,?535"):
        make_plan(manifest, 10**10, context=65_536, onnx=needs["cuda75"], gpu_context=65_535)
