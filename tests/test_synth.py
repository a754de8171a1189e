import json
from dataclasses import replace

import numpy as np
import pytest

import laguna_lab
from laguna_lab import lab
from laguna_lab.apps.cli import containers
from laguna_lab.lab.bench import feed
from laguna_lab.lab.routing_stats import gini, recall_by_layer, repeats_by_layer
from laguna_lab.plan.budget import make_plan
from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LatentSpec
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.circuit import TOPIC
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import shape_manifest
from laguna_lab.weights.container.synth import synthesize
from .marks import thorough

pytestmark = pytest.mark.thorough

ONE_HEAD = {
    AttentionSpec: {"heads": 1, "kv_heads": 1},
    DeltaNetSpec: {"key_heads": 1, "value_heads": 1},
    LatentSpec: {"heads": 1, "q_rank": 64, "kv_rank": 160},
}


def lean(name, layers):
    """The real routers and the real rope, with all else cut down."""
    spec = shape_spec(name, layers)
    return replace(spec, layers=tuple(map(thin, spec.layers)), vocab_size=4000, hidden_size=640)


def thin(layer):
    mixer = replace(layer.attention, **ONE_HEAD[type(layer.attention)])
    return replace(layer, mlp_width=16, moe=layer.moe and replace(layer.moe, width=16), attention=mixer)


@pytest.mark.parametrize(
    ("shape", "reported"),
    [
        ("laguna-s", {"repeat": 0.31, "recall": 0.70, "popular": 0.41}),
        ("laguna-xs", {"gini": 0.53, "lru": 0.46}),
        ("qwen3.6", {"repeat": 0.31, "recall": 0.70, "gini": 0.53}),
    ],
)
def test_routing_has_the_statistics_reported_for_laguna(tmp_path, shape, reported):
    synthesize(lean(shape, 7), shape, [tmp_path], Choice(), 0)
    slots = round(0.08 * 6 * 256)
    with laguna_lab.load(tmp_path, expert_slots=slots, policy="lru") as model, lab.record(model) as recording:
        _, decode = feed(model, np.random.default_rng(0).integers(4000, size=3000).tolist(), 2600)
    trace = recording.trace
    repeat, recall = (np.mean(list(each(trace).values())) for each in (repeats_by_layer, recall_by_layer))
    measured = {"repeat": repeat, "recall": recall, "gini": gini(trace), "lru": decode.hit_rate}
    uses = np.sort(trace.uses()[trace.layers].ravel())
    measured["popular"] = uses[-len(uses) * 2713 // 12032 :].sum() / uses.sum()  # as many as S caches in 20 GB
    assert {name: measured[name] for name in reported} == pytest.approx(reported, abs=0.03)
    if shape == "laguna-s":
        by_rank = [0.212, 0.156, 0.124, 0.102, 0.086, 0.075, 0.068, 0.062, 0.058, 0.055]
        assert trace["weights"].reshape(-1, 10).mean(axis=0) / 2.5 == pytest.approx(by_rank, abs=0.005)


@pytest.mark.parametrize("shape", ["qwen3.6", "glm-5.2"])
def test_every_mixer_writes_a_topic_that_drifts(tmp_path, shape):
    """For GLM, that has to survive the indexer's choice too."""
    spec, residuals = lean(shape, 4), []
    layers = [*spec.layers, thin(shape_spec(shape).mtp)]
    if shape == "glm-5.2":
        layers = [replace(layer, attention=replace(layer.attention, top_k=128)) for layer in layers]
    synthesize(replace(spec, layers=tuple(layers[:-1]), mtp=layers[-1]), shape, [tmp_path], Choice(), 0)
    ids = np.random.default_rng(0).integers(4000, size=500).tolist()
    with (
        laguna_lab.load(tmp_path) as model,
        lab.hook(model, "layers.3.residual", lambda x, _: residuals.append(x.copy())),
    ):
        assert np.isfinite(model.logits(ids)).all()
    for written in np.split(np.concatenate(residuals)[200:, TOPIC.start : TOPIC.stop + 96], [128, 160, 192], axis=1):
        assert written.std() == pytest.approx(1, abs=0.2)
        assert np.corrcoef(written[1:].ravel(), written[:-1].ravel())[0, 1] == pytest.approx(0.91, abs=0.03)


@pytest.mark.parametrize(("shape", "billions", "active"), [("qwen3.6", 35.5, 3.5), ("glm-5.2", 753.3, 41.3)])
def test_a_shape_is_shown_and_planned_without_the_hub(cli, offline, shape, billions, active):
    about = json.loads(cli("show", shape, "--json")[1])
    assert [round(about[key] / 1e9, 1) for key in ("parameters", "active_parameters")] == [billions, active]
    assert about["download_bytes"] == 2 * about["parameters"]
    assert make_plan(shape_manifest(shape), 32 * 10**9).slots(0) > 0


def test_a_few_layers_of_glm_are_of_every_kind():
    def kinds(layers):
        return [(bool(each.moe), bool(each.attention.indexer)) for each in shape_spec("glm-5.2", layers).stored_layers]

    assert kinds(2) == [(False, True), (True, False)]
    assert kinds(7) == kinds(None)[:7] == [(False, True)] * 3 + [(True, False)] * 3 + [(True, True)]
    assert len(kinds(None)) == 78 + 1


@pytest.mark.parametrize("precision", ["int3", "int4", *thorough(["int6", "int8", "f32"])])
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
