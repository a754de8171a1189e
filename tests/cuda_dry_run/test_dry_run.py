"""onnxruntime's CUDA provider on runtime.c. Start with `tests/cuda_dry_run/run FOLDER pytest tests/cuda_dry_run`."""

import ctypes
import gc
import shutil

import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.backends.onnx.binding import ALIGNMENT
from laguna_lab.backends.onnx.decoder import OnnxDecoder
from laguna_lab.backends.onnx.device import node_providers
from laguna_lab.backends.onnx.memory import DRIVER_BYTES
from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.synth import synthesize
from .. import exports, tiny

RUNTIME = ctypes.CDLL("libcudart.so.13")
USED, PEAK, LAUNCHES = ((ctypes.c_size_t * 2).in_dll(RUNTIME, f"dry_{name}") for name in ("used", "peak", "launches"))
CAPACITY, TO_HOST = (ctypes.c_size_t.in_dll(RUNTIME, name) for name in ("dry_capacity", "dry_bytes_to_host"))
MAJOR = ctypes.c_int.in_dll(RUNTIME, "dry_major")


@pytest.fixture(autouse=True)
def as_it_was(monkeypatch):
    # With kernels that do nothing, logits are whatever lay in memory.
    logits = OnnxDecoder.unembed
    monkeypatch.setattr(OnnxDecoder, "unembed", lambda *arguments: 0 * (logits(*arguments) > 0))
    yield
    CAPACITY.value, MAJOR.value = 24 << 30, 8
    gc.collect()


def assert_runs_on_both_devices(model, prompt):
    graphs, before = tiny.backend_of(model).graphs, list(LAUNCHES)
    assert {where for graph in graphs for _, _, where in node_providers(graph.session)} == {"CUDAExecutionProvider"}
    assert [graphs[0].device.name, graphs[-1].device.name] == ["cuda:0", "cuda:1"]
    assert len(list(model.generate(prompt, max_tokens=3, temperature=1, stop_ids=[]))) == 3
    if snapshot := tiny.latest(model).snapshot:
        tiny.latest(model).state.restore(snapshot.content)
    tiny.prompt_logits(model, [*prompt, 5])
    assert all(now > then for now, then in zip(LAUNCHES, before, strict=True))


@pytest.mark.parametrize("place", ["device", "host", "hot"])
@pytest.mark.parametrize(
    "which",
    [*((name,) for name in exports.EXPORTABLE), ("laguna-s", "int8", "int4"), ("granite", "f32", "f32")],
    ids="-".join,
)
def test_every_node_runs_on_cuda(container, tmp_path, which, place):
    if place == "hot" and not Manifest.read(container(*which)).records:
        with pytest.raises(LagunaError, match="none can be hot"):
            exports.export(container(*which), tmp_path / "x", "cuda", place)
        return
    with laguna_lab.load(exports.export(container(*which), tmp_path / "x", "cuda", place), devices=[0, 1]) as model:
        assert_runs_on_both_devices(model, tiny.PROMPT * 2)


def test_decode_copies_only_the_last_residual_and_the_logits_back(container, tmp_path):
    with laguna_lab.load(laguna_export.export(container(), tmp_path / "x", "cuda")) as model:
        next(steps := model.forced_logits(tiny.PROMPT[:40], tiny.PROMPT[40:41]))
        before = TO_HOST.value
        next(steps)
    assert TO_HOST.value - before == 4 * 64 + round_up(4 * tiny.VOCAB, ALIGNMENT)


def test_faults_of_the_device(container, tmp_path):
    folder = laguna_export.export(container(), tmp_path / "x", "cuda")
    with laguna_lab.load(folder) as model:
        model.logits(tiny.PROMPT[:9])
        CAPACITY.value = USED[0]
        with pytest.raises(LagunaError, match="cuda:0 ran out of memory"):
            model.logits(tiny.PROMPT * 4)
        CAPACITY.value = 24 << 30
        assert len(model.logits(tiny.PROMPT * 4)) == 1800
    CAPACITY.value = min(USED) + DRIVER_BYTES
    with pytest.raises(LagunaError, match="device memory, but cuda:0 has .* and cuda:1 has"):
        laguna_lab.load(folder)
    CAPACITY.value, MAJOR.value = 24 << 30, 7
    with pytest.raises(LagunaError, match="capability 7.*--target cuda75"):
        laguna_lab.load(folder)


def test_a_node_that_cuda_lacks_is_an_error(container, tmp_path):
    def edit(graph):
        for node in graph.node:
            if node.op_type == "Softplus":
                node.op_type = "Hardmax"

    exports.edit_graphs(folder := laguna_export.export(container(), tmp_path / "x", "cuda"), edit)
    with pytest.raises(LagunaError, match=r"layer-000/.*\(Hardmax\).* in embedding to layer-004 would run on the CPU"):
        laguna_lab.load(folder)


@pytest.mark.thorough
def test_layers_of_laguna_s_fit_the_plan_and_are_freed(tmp_path):
    """Last, since it leaves the process's arena so large that a tiny model could not run out of memory."""
    synthesize(shape_spec("laguna-s", 3), "s", [tmp_path / "s"], Choice(), 0)
    for place, more in (("host", {}), ("hot", {"device_experts": 128}), ("device", {})):
        folder, before = laguna_export.export(tmp_path / "s", tmp_path / place, "cuda", place, **more), sum(USED)
        PEAK[:] = USED[:]
        with laguna_lab.load(folder, devices="0:2,1:1", context=2048) as model:
            needs = model.engine.plan.onnx
            assert_runs_on_both_devices(model, tiny.PROMPT * 4)
            for count in (2, 3, 5, 9, 17, 33, 64, 65):
                model.logits(tiny.PROMPT[:count])
        gc.collect()
        planned = needs.total(2048) + needs.scratch(2048)
        print(f"{place}: peak {sum(PEAK) - before:,}, planned {planned:,}, left {sum(USED) - before:,}")
        assert sum(needs.weights) <= sum(PEAK) - before <= planned
        assert sum(USED) - before <= 2 * needs.scratch(2048)
        shutil.rmtree(folder)
