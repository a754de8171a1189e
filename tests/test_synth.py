import json
from dataclasses import replace

import numpy as np
import pytest

import laguna_lab
from laguna_lab import lab
from laguna_lab.checkpoints.shapes import shape_spec
from laguna_lab.cli import containers
from laguna_lab.lab.bench import feed
from laguna_lab.lab.routing_stats import gini, recall_by_layer, repeats_by_layer
from laguna_lab.store.precision import Choice
from laguna_lab.store.synth import synthesize


def lean(name, layers):
    """The real routers and the real rope, with all else cut down."""
    spec = shape_spec(name, layers)
    thin = [
        replace(
            layer,
            mlp_width=16,
            moe=layer.moe and replace(layer.moe, width=16),
            attention=replace(layer.attention, heads=1, kv_heads=1),
        )
        for layer in spec.layers
    ]
    return replace(spec, layers=tuple(thin), vocab_size=4000, hidden_size=640)


@pytest.mark.parametrize(
    ("shape", "reported"), [("laguna-s", {"repeat": 0.31, "recall": 0.70}), ("laguna-xs", {"gini": 0.53, "lru": 0.46})]
)
@pytest.mark.thorough
def test_routing_has_the_statistics_reported_for_laguna(tmp_path, shape, reported):
    synthesize(lean(shape, 7), shape, [tmp_path], Choice(), 0)
    slots = round(0.08 * 6 * 256)
    with laguna_lab.load(tmp_path, expert_slots=slots, policy="lru") as model, lab.record(model) as recording:
        _, decode = feed(model, np.random.default_rng(0).integers(4000, size=3000).tolist(), 2600)
    trace = recording.trace
    repeat, recall = (np.mean(list(each(trace).values())) for each in (repeats_by_layer, recall_by_layer))
    measured = {"repeat": repeat, "recall": recall, "gini": gini(trace), "lru": decode.hit_rate}
    assert {name: measured[name] for name in reported} == pytest.approx(reported, abs=0.03)


@pytest.mark.parametrize("precision", ["int3", "int4", "int6", "int8", "f32"])
def test_a_synthetic_model_is_sound_and_says_what_it_is(cli, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(containers, "shape_spec", lean)
    flags = "--layers", 2, "--experts", precision, "--dense", precision
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert cli("synth", "laguna-xs", tmp_path / name, *flags, "--seed", seed)[0] == 0
    a, b, c = ((tmp_path / name / "experts-001.safetensors").read_bytes() for name in "abc")
    assert a == b != c
    assert len({a[at : at + 512] for at in range(4096, len(a), (len(a) - 4096) // 256)}) == 256  # no two experts alike
    assert cli("verify", tmp_path / "a")[0] == 0
    result = json.loads(cli("bench", tmp_path / "a", "--prompt-tokens", 8, "--new-tokens", 2, "--json")[1])
    assert (result["model"], result["synthetic"]) == ("laguna-xs, 2 layers (synthetic)", True)
