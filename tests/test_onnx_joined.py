"""Joined graphs, fixed bindings and long steps, on the CPU provider. tests/cuda_dry_run counts what they cost."""

from pathlib import Path

import numpy as np
import pytest

from laguna_lab import lab
from laguna_lab.backends.onnx import binding, memory
from laguna_lab.backends.onnx.stream import Stream
from laguna_lab.model.kv_cache import MARGIN
from . import exports, tiny
from .test_onnx import f32_logits
from .tiny import PROMPT

pytestmark = pytest.mark.thorough


def names(model):
    return [graph.name for graph in tiny.backend_of(model).graphs]


@pytest.mark.parametrize(
    ("place", "devices", "joined"),
    [
        ("device", None, ["embedding to layer-004", "head"]),
        ("device", "0:2,1:3", ["embedding to layer-001", "layer-002 to layer-004", "head"]),
        ("host", None, ["embedding to layer-001", "layer-002", "layer-003", "layer-004", "head"]),
    ],
)
def test_joined_graphs_give_the_bits_of_separate_ones(container, tmp_path, monkeypatch, place, devices, joined):
    exports.two_devices(monkeypatch, 10**9, 10**9)
    monkeypatch.chdir(tmp_path)
    with exports.load_exactly(container(), Path("x"), "cpu", place, monkeypatch, devices=devices) as model:
        assert names(model) == joined
        with lab.hook(model, "layers.3.residual", lambda value, where: None):
            apart = exports.forced_logits(model)
        assert names(model) == ["embedding", *(f"layer-00{index}" for index in range(5)), "head"]
        monkeypatch.chdir(tmp_path.parent)
        np.testing.assert_array_equal(exports.forced_logits(model), apart)
        assert names(model) == joined


def test_a_routing_hook_keeps_the_graphs_joined(container, tmp_path, monkeypatch):
    with exports.load_exactly(container(), tmp_path / "x", "cpu", "host", monkeypatch) as model:
        before = tiny.backend_of(model).graphs
        lab.activations(model, PROMPT[:4], "*.chosen")
        assert tiny.backend_of(model).graphs == before


def test_replays_see_only_what_a_cuda_graph_would(exact, tmp_path, monkeypatch):
    """A CUDA graph keeps the addresses, and the scalars that the host read. Two sequences take turns."""
    replays = []

    def capture(stream, enqueue):
        scalars = [(staged, staged.copy()) for staged in enqueue.__self__._inputs.values() if not staged.shape]

        def replay():
            for staged, captured in scalars:
                staged[...] = captured
            replays.append(enqueue())

        return replay

    monkeypatch.setattr(Stream, "capture", capture)
    prompts = PROMPT[:440], PROMPT[::-1][:440]
    with exports.load_exactly(exact("laguna-s").container, tmp_path / "x", "cpu", "device", monkeypatch) as model:
        backend = tiny.backend_of(model)
        states = [backend.new_state() for _ in prompts]
        rows = [
            [tiny.forward(backend, prompt[t : t + 1], state)[0] for prompt, state in zip(prompts, states, strict=True)]
            for t in range(440)
        ]
    assert len(replays) > 0.95 * 2 * 2 * 440
    assert len(replays) <= 2 * 2 * 440 - 3 * binding.WARM_UP_RUNS
    for prompt, logits in zip(prompts, np.swapaxes(rows, 0, 1), strict=True):
        assert tiny.error(logits, f32_logits(exact, "laguna-s", prompt=prompt)) < 1e-4


def test_a_long_step_leaves_the_sliding_caches_small(exact, tmp_path, monkeypatch):
    prompt = (PROMPT * 4)[:1700]
    expected = f32_logits(exact, "laguna-s", prompt=prompt)
    with exports.load_exactly(exact("laguna-s").container, tmp_path / "x", "cuda", "device", monkeypatch) as model:
        backend = tiny.backend_of(model)
        assert backend.step == memory.LONG_STEPS["device"]
        state = backend.new_state()
        for count in (5, 1024, 1, 600):
            start = state.length
            logits = tiny.forward(backend, prompt[start : start + count], state, all_logits=True)
            assert tiny.error(logits, expected[start : start + count]) < 1e-4
            assert state.layers[1].rows.slots <= 448
        assert state.cut_back(state.length - MARGIN)
        assert tiny.error(tiny.forward(backend, [prompt[state.length]], state)[0], expected[state.length - 1]) < 1e-4
