"""For a machine with a GPU: install its extra, then `pytest tests/gpu`. Targets with no device are skipped."""

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_export import experts as graph_experts
from laguna_export.packing import pack
from laguna_lab import LagunaError
from laguna_lab.api.gpu_reference import OPENING, worst_median
from laguna_lab.backends.onnx.cards import usable_cards
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.errors import GpuCheckFailed
from laguna_lab.model.moe import Moe
from .. import exports, tiny

PLACES = [(name, place) for name, target in TARGETS.items() if name != "cpu" for place in target.placements]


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
    if TARGETS[target].compute != "f32":  # 16 bits flip the router's near ties
        assert max(np.median(errors[:400]), np.median(errors[-40:])) < 0.02
    else:
        assert errors.max() < 1e-4
    assert all(row["passed"] for row in laguna_export.check(folder))


@pytest.mark.parametrize(("target", "place"), PLACES)
def test_the_gpu_check_passes_with_a_margin(gpu_check, tmp_path, caplog, target, place):
    needs(target)
    more = {"device_experts": 40} if place == "hot" else {}
    folder = laguna_export.export("nano", tmp_path / "x", target, place, **more)
    caplog.clear()
    laguna_lab.load(folder).close()
    assert not caplog.records  # the check ran, and turned no CUDA graph off
    row = laguna_export.check(folder)[-1]
    print(row["report"])
    assert max(row["prefill_error"], row["decode_error"]) < row["limit"] / 2


def test_the_gpu_check_catches_raw_bytes_under_the_sm80_flag(gpu_check, tmp_path, monkeypatch):
    needs("cuda")
    monkeypatch.setattr(graph_experts, "pack_sm80", pack)
    with pytest.raises(GpuCheckFailed):
        laguna_lab.load(laguna_export.export("nano", tmp_path / "x", "cuda"))


@pytest.mark.parametrize(
    ("target", "place"), [("cuda", "device"), ("cuda", "host"), ("cuda", "hot"), ("cuda75", "host")]
)
def test_a_cuda_graph_changes_nothing(tmp_path, target, place):
    """Decode is long enough for the KV caches to grow and to be compacted, after which it is captured anew."""
    needs(target)
    more = {"device_experts": 40} if place == "hot" else {}
    with laguna_lab.load(laguna_export.export("nano", tmp_path / "x", target, place, **more)) as model:
        ids, decoder, runs = model.prompt_ids(3 * OPENING)[:600], tiny.backend_of(model), []
        for on in True, False:
            decoder.set_cuda_graphs(on)
            assert decoder.cuda_graphs == on
            model.forget()
            runs.append(np.array(list(model.forced_logits(ids[:99], ids[99:]))))
    # Attention may split its keys differently with a graph, which changes its rounding.
    assert worst_median(np.abs(runs[0] - runs[1]).max(axis=1)) < 0.02 * np.ptp(runs[1])


@pytest.mark.parametrize("target", ["cuda", "cuda75", "rocm"])
def test_a_split_over_two_gpus_changes_nothing(container, tmp_path, target):
    needs(target, 2)
    folder, runs = laguna_export.export(container(), tmp_path / "x", target), []
    for devices in ("0", "0:2,1:3"):
        with laguna_lab.load(folder, devices=devices) as model:
            runs.append(exports.forced_logits(model))
    assert np.median(np.abs(runs[0] - runs[1]).max(axis=1)) < 1e-3 * np.ptp(runs[0])
