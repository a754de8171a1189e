import json

import numpy as np
import pytest

import laguna_lab
from laguna_lab.experts.profile import MAX_USES, Profile
from laguna_lab.weights.container.library import profile_path
from .tiny import PROMPT, forced_logits


@pytest.fixture
def path(container):
    """The profile that one run leaves."""
    with laguna_lab.load(container()) as model:
        forced_logits(model)
    return profile_path(model.engine.plan.manifest)


def test_the_next_run_starts_with_the_most_used_experts(container, path):
    uses = np.array(json.loads(path.read_text())["uses"])
    assert uses.sum(axis=1).tolist() == [0, 150, 150, 150, 150]
    with laguna_lab.load(container(), expert_slots=10) as model:
        assert sorted(uses[key] for key in model.engine.cache.index.cached) == sorted(uses.ravel())[-10:]
    with laguna_lab.load(container(), profile=False) as cold, laguna_lab.load(container()) as warm:
        assert forced_logits(warm) == forced_logits(cold)
        assert warm.stats.misses == 0 < cold.stats.misses
    assert np.sum(json.loads(path.read_text())["uses"]) == 2 * uses.sum()  # only `warm` added to it


def test_a_version_1_profile_pins_its_hottest_experts(container, path, caplog):
    uses = [[0] * 12 for _ in range(5)]
    uses[0][0], uses[1][4], uses[1][5], uses[3][0] = 99, 9.5, 1, 7  # layer 0 has no experts
    path.write_text(json.dumps({"format": "laguna-lab usage profile", "version": 1, "uses": uses}), "utf-16")
    with laguna_lab.load(container(), expert_slots=5, pin=4, policy="lru") as model:
        forced_logits(model)
        assert model.engine.cache.index.cached > {(1, 4), (1, 5), (3, 0)}
    assert "knows 3 experts" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:70],
        lambda data: b"\0" * len(data),
        lambda data: b"[]",
        lambda data: data.replace(b"[[0.0", b"[[NaN"),
        lambda data: data.replace(b"[[0.0", b"[[-1"),
        lambda data: data.replace(b"[[0.0", b"[[" + b"9" * 400),
        lambda data: data.replace(b"[[0.0, ", b"[["),
        lambda data: data.replace(b'"version": 1', b'"version": null'),
    ],
)
def test_a_damaged_profile_is_set_aside(container, path, caplog, damage):
    path.write_bytes(damaged := damage(path.read_bytes()))
    with laguna_lab.load(container()) as model:
        model.logits(PROMPT[:5])
    assert caplog.text.count("set aside") == 1
    assert path.with_suffix(".damaged").read_bytes() == damaged
    assert np.sum(json.loads(path.read_text())["uses"]) == 5 * 12


def test_a_later_releases_profile_is_left_alone(container, path, caplog):
    path.write_text(later := json.dumps({"format": "laguna-lab usage profile", "version": 2}))
    with laguna_lab.load(container()) as model:
        model.logits(PROMPT[:5])
    assert (path.read_text(), caplog.text.count("later release")) == (later, 1)


def test_a_profile_that_cannot_be_written_is_a_warning(container, models_folder, caplog):
    models_folder.touch()
    with laguna_lab.load(container()) as model:
        model.logits(PROMPT[:5])
    assert "without the usage profile" in caplog.text


def test_a_long_run_saves_as_it_goes(model, monkeypatch):
    monkeypatch.setattr("laguna_lab.experts.profile.SAVE_SECONDS", -1)
    forced_logits(model)
    assert model.engine.profile.read().sum() == 50 * 12


def test_old_habits_fade(tmp_path):
    for uses in ([[MAX_USES, 0]], [[0, MAX_USES]], [[0, MAX_USES]]):
        profile = Profile(tmp_path / "p.json", (1, 2))
        profile.uses += uses
        profile.save()
    assert Profile(tmp_path / "p.json", (1, 2)).read().tolist() == [[MAX_USES / 4, MAX_USES * 3 / 4]]
