"""`--experts offload` without CUDA: who may use it, its files, its graphs and its budget. See also cuda_dry_run/."""

import json
from dataclasses import replace

import pytest
from safetensors import safe_open

import laguna_export
import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.backends.onnx import offload
from laguna_lab.backends.onnx.memory import DRIVER_BYTES, Needs
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.plan.budget import TooLittleMemory
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.manifest import PAGE
from laguna_lab.weights.container.precision import Choice, new_manifest
from . import exports, tiny

GB = 10**9
S, XS = (new_manifest(shape_spec(name), Choice(), {"name": name}) for name in ("laguna-s", "laguna-xs"))


def with_experts(precision, layers=range(40, 48), matrix="down"):
    return replace(S, precision=S.precision | {f"layers.{i}.experts.{matrix}": precision for i in layers})


@pytest.mark.parametrize("precision", ["int8", "int3", "int6", "f32", "int4+offset", "q4_k", "mxfp4", "nvfp4"])
def test_only_int4_experts_are_offloaded(precision):
    assert offload.obstacle(S) is None
    assert offload.obstacle(with_experts(precision)).endswith(f"those of 8 of 47 layers are {precision}")
    with pytest.raises(LagunaError, match="--experts host") as refusal:
        offload.require(with_experts(precision, matrix="gate_up"))
    assert ("--experts int4" in str(refusal.value)) == (precision not in ("int4+offset", "q4_k"))


def test_a_refusal_comes_before_anything_is_written(container, checkpoint, tmp_path, models_folder):
    for model, why in [(container("granite", "int8"), "only int4"), (checkpoint("llama-yarn"), "no routed experts")]:
        with pytest.raises(LagunaError, match=f"cannot use --experts offload: .*{why}"):
            laguna_export.export(model, tmp_path / "x", "cuda", "offload")
    assert not (tmp_path / "x").exists()
    assert not list(models_folder.rglob("*.safetensors"))


def test_experts_start_on_a_page_in_valid_files(container, tmp_path):
    folder = laguna_export.export(container("granite"), tmp_path / "x", "cuda", "offload")
    data = (path := folder / "layer-001.safetensors").read_bytes()
    header = json.loads(data[8 : (start := 8 + int.from_bytes(data[:8], "little"))])
    spans = {name: each["data_offsets"] for name, each in header.items() if name != "__metadata__"}
    whole_pages = [name for name, (first, end) in spans.items() if (end - first) % PAGE == 0]
    assert {"experts.gate_up.codes", "experts.gate_up.scales", "experts.down.codes"} <= set(whole_pages)
    assert len(whole_pages) < len(spans)
    assert all((start + spans[name][0]) % PAGE == 0 for name in whole_pages)
    with safe_open(path, "numpy") as file:
        assert set(file.keys()) == set(spans)


@pytest.mark.thorough
def test_the_graphs_equal_the_f32_engine_and_errors_name_the_cause(exact, tmp_path, monkeypatch):
    with laguna_lab.load(exact("laguna-s").f32) as model:
        expected = model.logits(tiny.PROMPT)
    with exports.load_exactly(exact("laguna-s").container, tmp_path / "x", "cuda", "offload", monkeypatch) as model:
        assert tiny.error(exports.forced_logits(model), expected) < 1e-4
        with pytest.raises(LagunaError, match="onnxruntime caches this export's experts.*nothing to trace"):
            lab.record(model).__enter__()
        with pytest.raises(LagunaError, match="routes inside its ONNX graphs"):
            lab.route_hook(model, print).__enter__()
    assert all(row["passed"] for row in laguna_export.check(tmp_path / "x"))
    for options in ({"expert_slots": 4}, {"policy": "lru"}, {"pin": 1}, {"route_bias": 0.1}):
        with pytest.raises(LagunaError, match="has no meaning here: onnxruntime caches this export's experts"):
            laguna_lab.load(tmp_path / "x", **options)


@pytest.mark.parametrize("rooms", [{0: 12 * GB}, {0: 24 * GB}, {0: 8 * GB, 1: 16 * GB}], ids=str)
@pytest.mark.parametrize("ram", [4 * GB, 20 * GB, 128 * GB])
def test_the_budget_keeps_within_both_memories(rooms, ram):
    budget, needs = offload.budget(S, rooms, ram), Needs(S, TARGETS["cuda"], "offload")
    kv, on_device = sum(needs.kv(budget.context)), sum(budget.device_expert_bytes.values())
    assert kv - sum(needs.kv(512)) < on_device < sum(rooms.values()) - needs.total(budget.context) - DRIVER_BYTES
    assert sum(budget.host_expert_bytes.values()) < budget.ram_bytes < ram - GB
    assert (budget.device_experts + budget.host_experts == 47 * 256) == (ram == 128 * GB)


def test_the_default_context_suits_an_agent_where_there_is_room():
    assert offload.budget(S, {0: 16 * GB}, 20 * GB).context >= offload.AGENT_CONTEXT
    assert offload.budget(XS, {0: 12 * GB}, 20 * GB).context >= offload.AGENT_CONTEXT
    assert offload.budget(S, {0: 16 * GB}, 20 * GB, 1000).context == 1000
    assert offload.budget(S, {0: 16 * GB}, 20 * GB, 10**6) is None
    assert offload.budget(S, {0: 6 * GB}, 20 * GB) is None


def test_too_little_ram_names_what_is_enough():
    with pytest.raises(TooLittleMemory, match="Set ram to") as refusal:
        offload.budget(S, {0: 16 * GB}, GB)
    assert offload.budget(S, {0: 16 * GB}, refusal.value.needed).host_experts == 47
    with pytest.raises(TooLittleMemory):
        offload.budget(S, {0: 16 * GB}, refusal.value.needed - 1)
