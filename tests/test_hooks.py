import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.model.hooks import activation_shapes
from . import tiny
from .tiny import PROMPT

SHORT = PROMPT[:20]


@pytest.mark.parametrize("name", ["laguna-xs-2.1", "laguna-m.1", "granite", "llama", "gemma2", "qwen3.5-moe", "glm"])
def test_looking_at_everything_changes_no_bit(container, name):
    with laguna_lab.load(container(name), expert_slots=3) as model:
        expected = model.logits(PROMPT)
        with lab.hook(model, "*", lambda value, where: None):
            np.testing.assert_array_equal(model.logits(PROMPT), expected)
        found = lab.activations(model, PROMPT)
        assert {n: a.shape for n, a in found.items()} == activation_shapes(model.engine.plan.manifest.spec, 450)
        assert not model.engine.probes.hooks


@pytest.mark.parametrize("kv", ["f32", "f16", "int8"])
def test_attention_weights_are_those_that_the_kernel_uses(container, kv):
    with laguna_lab.load(container("laguna-s", "f32", "f32"), kv=kv) as model:
        found, expected = lab.activations(model, PROMPT, "layers.[01].*"), model.logits(PROMPT)
        # Not quite 1, so that numpy's product stands in for the kernel's.
        with lab.hook(model, "layers.4.attention_weights", lambda weights, _: weights * np.float32(1 + 2**-23)):
            assert 0 < np.abs(model.logits(PROMPT) - expected).max() < 1e-4
    np.testing.assert_allclose(found["layers.0.attention_weights"].sum(-1), 1, rtol=1e-5)
    q, k, weights = (found[f"layers.1.{part}"] for part in ("q", "k", "attention_weights"))
    assert np.flatnonzero(weights[400, 5]).tolist() == list(range(385, 401))  # the window, after the ring has wrapped
    scores = np.exp(k[385:401, 1] @ q[400, 5] / 32**0.5)
    np.testing.assert_allclose(
        weights[400, 5, 385:401], scores / scores.sum(), rtol={"f32": 1e-4, "f16": 0.01, "int8": 0.1}[kv]
    )


def test_the_routers_activations_agree(container):
    with laguna_lab.load(container("granite")) as model:
        found = {name.split(".")[2]: a for name, a in lab.activations(model, SHORT, "layers.1.*").items()}
    np.testing.assert_array_equal(found["chosen"], np.argsort(-found["router_scores"])[:, :3])
    picked = np.take_along_axis(found["router_scores"], found["chosen"], 1)
    np.testing.assert_allclose(found["routing_weights"], picked / picked.sum(1, keepdims=True), rtol=1e-5)


def test_every_activation_can_be_changed(model):
    expected = model.logits(SHORT)

    def change(value, where):
        value[...] = (value + 1) % 12 if where.name.endswith("chosen") else value * np.linspace(0, 0.9, value.shape[-1])

    for name in ["embedding", *(n for n in activation_shapes(model.engine.plan.manifest.spec, 1) if ".2." in n)]:
        with lab.hook(model, name, change):
            assert np.abs(model.logits(SHORT) - expected).max() > 1e-3, name


def test_switching_off_forcing_and_lowering(model, container):
    def route():
        return lab.activations(model, SHORT, ["layers.1.chosen", "layers.1.routing_weights"]).values()

    chosen, weights = route()
    off = int(chosen[0, 0])
    with lab.switch_off(model, 1, off):
        others, _ = route()
        assert (off not in others, others[0, :2].tolist()) == (True, chosen[0, 1:].tolist())
        np.testing.assert_array_equal(others[(chosen != off).all(1)], chosen[(chosen != off).all(1)])
    with lab.force_route(model, 1, [7, 2, 5, 11]):
        forced, shares = route()
        assert (forced == [7, 2, 5, 11]).all()
        np.testing.assert_allclose(shares.sum(1), 2.5, rtol=1e-6)
    with lab.lower_top_k(model, 2):
        fewer, shares = route()
        np.testing.assert_array_equal(fewer, chosen[:, :2])
        np.testing.assert_allclose(shares, 2.5 * weights[:, :2] / weights[:, :2].sum(1, keepdims=True), rtol=1e-5)


def test_no_prefix_is_reused_across_the_edge_of_a_hook(model):
    def logits():
        return tiny.prompt_logits(model, SHORT)

    before = logits()
    with lab.lower_top_k(model, 1):
        np.testing.assert_array_equal(logits(), model.logits(SHORT)[-1])
    np.testing.assert_array_equal(logits(), before)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("layers.9.q", print, "No activation is named"),
        ("layers.0.chosen", print, "No activation is named"),
        ("layers.0.q", "print", "is a function"),
        ("layers.0.q", lambda q, _: q[:1], "returned shape"),
        ("layers.0.q", lambda q, _: 3, "must return None or an array"),
        ("layers.1.chosen", lambda chosen, _: chosen + 12, "experts from 0 to 11"),
        ("layers.1.chosen", lambda chosen, _: chosen - 12, "experts from 0 to 11"),
        ("layers.1.chosen", lambda chosen, _: chosen / 2, "array of int64"),
        ("layers.1.chosen", lambda chosen, _: chosen[:, :0], "returned shape"),
        ("layers.1.attention_weights", lambda weights, _: weights + 1, "out of sight"),
        ("layers.1.expert_outputs", lambda outputs, _: outputs * np.nan, "NaN"),
    ],
)
def test_a_bad_hook_is_named_and_does_no_harm(model, name, function, message):
    expected = model.logits(SHORT)
    with pytest.raises(LagunaError, match=message), lab.hook(model, name, function):
        model.logits(SHORT)
    np.testing.assert_array_equal(model.logits(SHORT), expected)


def test_a_hook_that_calls_its_model_gets_an_error_and_not_a_deadlock(model):
    with (
        pytest.raises(LagunaError, match="cannot use the model"),
        lab.hook(model, "embedding", lambda *_: model.logits([1])),
    ):
        model.logits(SHORT)
