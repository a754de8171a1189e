import json
from dataclasses import replace

import numpy as np
import pytest

import laguna_lab
from laguna_lab.checkpoints.shapes import shape_spec
from laguna_lab.cli import containers
from laguna_lab.lab.bench import feed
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
def test_routing_has_the_statistics_reported_for_laguna(tmp_path, shape, reported):
    synthesize(lean(shape, 7), shape, [tmp_path], "int4", "int8", 0)
    with laguna_lab.load(tmp_path, expert_slots=round(0.08 * 6 * 256), policy="lru", context=3000) as model:
        cache, chosen, guesses = model.engine.cache, [[] for _ in range(7)], [[] for _ in range(7)]
        fetch = cache.fetch
        cache.fetch = lambda layer, experts: (chosen[layer].extend(experts), fetch(layer, experts))[1]
        cache.guess = lambda layer, candidates: guesses[layer].append(candidates)
        _, decode = feed(model, np.random.default_rng(0).integers(4000, size=3000).tolist(), 2600)
    chosen, guesses = np.array(chosen[1:]), np.array(guesses[2:])  # [layers, tokens, K]
    uses = np.array([np.bincount(layer.ravel(), minlength=256) for layer in chosen])
    measured = {
        "repeat": (chosen[:, 1:, :, None] == chosen[:, :-1, None]).any(-1).mean(),
        "recall": (chosen[1:, -400:, :, None] == guesses[:, :, None]).any(-1).mean(),
        "gini": np.abs(uses[:, :, None] - uses[:, None]).mean() / 2 / uses.mean(),
        "lru": decode.hit_rate,
    }
    assert {name: measured[name] for name in reported} == pytest.approx(reported, abs=0.03)


@pytest.mark.parametrize("precision", ["int4", "int8", "f32"])
def test_a_synthetic_model_is_sound_and_says_what_it_is(cli, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(containers, "shape_spec", lean)
    flags = "--layers", 2, "--experts", precision, "--dense", precision
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert cli("synth", "laguna-xs", tmp_path / name, *flags, "--seed", seed)[0] == 0
    a, b, c = ((tmp_path / name / "experts-001.safetensors").read_bytes() for name in "abc")
    assert a == b != c
    assert len({a[at : at + 64] for at in range(4096, len(a), (len(a) - 4096) // 256)}) == 256  # no two experts alike
    assert cli("verify", tmp_path / "a")[0] == 0
    result = json.loads(cli("bench", tmp_path / "a", "--prompt-tokens", 8, "--new-tokens", 2, "--json")[1])
    assert (result["model"], result["synthetic"]) == ("laguna-xs, 2 layers (synthetic)", True)
