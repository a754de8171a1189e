"""For a machine with a GPU: install its extra, then `pytest tests/gpu`. Targets with no device are skipped."""

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.backends.onnx.cards import usable_cards
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.model.moe import Moe
from .. import exports, tiny

PLACES = [*((target, place) for target in ("cuda", "webgpu") for place in ("device", "host", "hot")), ("rocm", "host")]


def needs(target, count=1):
    try:
        if len(usable_cards(TARGETS[target])) < count:
            pytest.skip(f"needs {count} {target} devices")
    except LagunaError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", ["laguna-s", "granite"])
@pytest.mark.parametrize(("target", "place"), PLACES)
def test_logits_are_those_of_the_f32_engine(exact, tmp_path, monkeypatch, name, target, place):
    needs(target)
    made = exact(name, "f32" if place == "host" else "int4")
    folder = exports.export(made.container, tmp_path / "x", target, place)
    with laguna_lab.load(folder) as model, laguna_lab.load(made.f32) as reference, monkeypatch.context() as patch:
        expected = reference.logits(tiny.PROMPT)
        if place == "hot":
            patch.setattr(Moe, "outputs", exports.unrounded_outputs)
        logits = exports.forced_logits(model)
    errors = np.abs(logits - expected).max(axis=1) / np.ptp(expected)
    if target == "cuda":  # bfloat16 flips the router's near ties
        assert max(np.median(errors[:400]), np.median(errors[-40:])) < 0.02
    else:
        assert errors.max() < 1e-4
    assert all(row["passed"] for row in laguna_export.check(folder))


@pytest.mark.parametrize("target", ["cuda", "rocm"])
def test_a_split_over_two_gpus_changes_nothing(container, tmp_path, target):
    needs(target, 2)
    folder, runs = laguna_export.export(container(), tmp_path / "x", target), []
    for devices in ("0", "0:2,1:3"):
        with laguna_lab.load(folder, devices=devices) as model:
            runs.append(exports.forced_logits(model))
    assert np.median(np.abs(runs[0] - runs[1]).max(axis=1)) < 1e-3 * np.ptp(runs[0])
