"""onnxruntime's expert offload on the stand-in runtime, with the made-up routes of offload_kernels.c."""

import bisect
import ctypes
import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_export.graphs import build_graphs
from laguna_export.source import ContainerTensors
from laguna_lab import LagunaError, lab
from laguna_lab.backends.onnx import offload
from laguna_lab.backends.onnx.export_folder import MODEL_FILE, Export
from laguna_lab.backends.onnx.memory import DRIVER_BYTES, Needs
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.experts.profile import Profile
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.checkpoints.shapes import shape_config, shape_spec
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.library import EXPORT_MANIFEST, profile_path
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import Choice, new_manifest
from .. import tiny
from .test_dry_run import CAPACITY, PEAK, RUNTIME, USED, as_it_was  # noqa: F401

GB = 10**9
FIRST, COUNT, LAYERS, FORGETS = (
    ctypes.c_int.in_dll(RUNTIME, f"dry_{name}") for name in ("routed_first", "routed_count", "layers", "forgets")
)
REGISTERED, UPLOADED, LARGEST_UPLOAD, CAPTURES = (
    ctypes.c_size_t.in_dll(RUNTIME, f"dry_{name}")
    for name in ("registered", "bytes_to_device", "largest_upload", "captures")
)
SLOTS = np.ctypeslib.as_array((ctypes.c_int * 512 * 64).in_dll(RUNTIME, "dry_slots"))
CPU_INPUT, CPU_OUTPUT = (
    np.ctypeslib.as_array((ctypes.c_uint16 * (1 << 16)).in_dll(RUNTIME, f"dry_cpu_{name}")).view(ml_dtypes.bfloat16)
    for name in ("input", "output")
)


@pytest.fixture(autouse=True)
def usual_routes():
    yield
    FIRST.value, COUNT.value, FORGETS.value, LARGEST_UPLOAD.value = 0, 512, 0, -1


def load_tightly(folder, devices=(0,), **options):
    """With the least VRAM that the export takes, so that the GPU holds only a few experts."""
    model, context = Export.read(folder).model, 600
    by_hand = list(devices.values()) if len(devices) > 1 else ()

    def fits(vram):
        return offload.budget(model, dict.fromkeys(devices, vram), 4 * GB, context, by_hand) is not None

    vram = bisect.bisect_left(range(24 * GB), True, key=fits)
    return laguna_lab.load(folder, vram=vram, devices=devices, context=context, threads=1, **options)


def decode(model, tokens=1):
    """By layer with experts, those that were on the GPU for the last token."""
    backend = tiny.backend_of(model)
    state = backend.new_state()
    for _ in range(tokens):
        LAYERS.value = 0
        tiny.forward(backend, [5], state)
    moes = model.spec.moe_layers
    assert LAYERS.value == len(moes)
    return {i: set(np.flatnonzero(row[: moes[i].experts] >= 0)) for i, row in zip(moes, SLOTS, strict=False)}


def test_the_cache_starts_from_the_profile_as_it_is_at_load(tmp_path):
    """The first layer is dense, the others have uneven numbers of experts, and each has favourites of its own."""
    source = tiny.write_checkpoint(tmp_path / "checkpoint", tiny.CONFIGS["laguna-s"] | {"num_experts": 64})
    kept = {1: range(64), 2: range(50), 3: range(60), 4: range(55)}
    pruned = laguna_lab.convert(source, tmp_path / "pruned", keep_experts=kept)
    folder, model = laguna_export.export(pruned, tmp_path / "x", "cuda", "offload"), Manifest.read(pruned)
    profile, favourites = Profile(profile_path(model), model.spec.experts_shape), {1: 63, 2: 49, 3: 47, 4: 48}
    profile.uses[list(favourites), list(favourites.values())] = 1000
    profile.save()
    for devices, follows in [((0,), True), ({0: 2, 1: 3}, True), ((0,), False)]:
        with load_tightly(folder, devices, profile=follows) as loaded:
            assert len(tiny.backend_of(loaded).devices) == len(devices)
            held = {layer: experts & set(favourites.values()) for layer, experts in decode(loaded).items()}
        for layer in range(len(devices), 5):  # of two devices, the first has room for most of layer 1
            assert held[layer] == ({favourites[layer]} if follows else set())


def test_the_cache_adapts_and_no_cuda_graph_is_captured(container, tmp_path):
    with load_tightly(laguna_export.export(container(), tmp_path / "x", "cuda", "offload")) as model:
        FIRST.value, captures = 9, CAPTURES.value
        tiny.backend_of(model).set_cuda_graphs(True)
        assert not any(experts & {9, 10, 11} for experts in decode(model).values())
        assert all(experts >= {9, 10, 11} for experts in decode(model, 60).values())
        assert CAPTURES.value == captures


@pytest.mark.parametrize("ram", ["all", "least"])
def test_the_cpu_computes_cold_experts_from_our_bytes(exact, tmp_path, ram):
    """The only arithmetic that is real here: from the mapped files, and through a cache of one slot a layer."""
    source = Container(exact("laguna-s").container)
    folder = laguna_export.export(source.folder, tmp_path / "x", "cuda", "offload")
    with load_tightly(folder) as model:
        least = model.plan.fixed_bytes - sum(model.plan.offload.host_expert_bytes.values())
    least += offload.ExpertSizes.of(source.manifest).least_ram()
    FIRST.value, CPU_INPUT[:64] = 9, np.random.default_rng(0).standard_normal(64)
    with load_tightly(folder, ram=least if ram == "least" else None) as model:
        assert model.plan.offload.host_experts == (4 if ram == "least" else 48 - model.plan.offload.device_experts)
        decode(model)
    tensors, x = ContainerTensors(source, 4), CPU_INPUT[:64].astype(np.float32)
    matrices = ([np.concatenate([*m.floats()]) for m in tensors.experts(n, [9, 10, 11])] for n in ("gate_up", "down"))
    for actual, gate_up, down in zip(CPU_OUTPUT[: 3 * 64].reshape(3, 64), *matrices, strict=True):
        gate, up = np.split(gate_up @ x, 2)
        expected = down @ (gate / (1 + np.exp(-gate)) * up)
        assert np.linalg.norm(actual.astype(np.float32) - expected) < 0.02 * np.linalg.norm(expected)  # bfloat16's


def test_prompts_hooks_and_refusals(container, tmp_path):
    folder = laguna_export.export(container(), tmp_path / "x", "cuda", "offload")
    with load_tightly(folder) as model:
        for count in (2, 8, 9, 32, 33, 450):  # the CPU's doorbell, the CPU in tiles, and streaming
            model.logits(tiny.PROMPT[:count])
        with lab.hook(model, "layers.2.residual", lambda value, where: None):
            model.logits(tiny.PROMPT)
            assert all(0 < len(experts) < 12 for experts in decode(model).values())
        assert len(list(model.generate(tiny.PROMPT, max_tokens=3, temperature=1, stop_ids=[]))) == 3
        assert len(tiny.backend_of(model).graphs) == 2
        vram, ram = DRIVER_BYTES + model.plan.onnx.total(600), model.plan.fixed_bytes + 8192
    with load_tightly(folder, ram=ram) as model:
        with pytest.raises(LagunaError, match="offload, hooks need buffers.*Raise ram by 0.3GB"):
            lab.activations(model, tiny.PROMPT[:4], "layers.2.residual")
        model.logits(tiny.PROMPT[:4])
    with pytest.raises(LagunaError, match="least cache of experts do not fit: cuda:0 has .*--experts host"):
        laguna_lab.load(folder, vram=vram, devices=[0])


def sparse_export(spec, folder, monkeypatch, place="offload"):
    """An export of zeros, in files that take no space on the disk."""
    model = new_manifest(spec, Choice(), {"name": "zeros", "revision": None})
    model = replace(model, files={name: {"bytes": 0, "sha256": "0" * 64} for name in model.entries()})
    shapes, export = model.dense_shapes(), Export(folder, model, TARGETS["cuda"], place, 0, [], {})
    monkeypatch.setattr(ContainerTensors, "vector", lambda self, name: np.zeros(math.prod(shapes[self._full(name)])))
    monkeypatch.setattr(Export, "check_graphs", lambda self: 0)
    folder.mkdir()
    for name, graph in build_graphs(
        export, SimpleNamespace(manifest=model, checked_tensor=id, checked_expert=id)
    ).items():
        (folder / f"{name}.onnx").write_bytes(graph.graph_file(f"{name}.safetensors"))
        with (folder / f"{name}.safetensors").open("wb") as file:
            file.truncate(file.write(next(graph.weights_file())) + graph.weight_bytes)
        export.files.update({name + suffix: {"sha256": name} for suffix in (".onnx", ".safetensors")})
    (folder / MODEL_FILE).write_text(model.to_json())
    (folder / EXPORT_MANIFEST).write_text(export.to_json())
    monkeypatch.setenv("ORT_QMOE_HOST_CACHE_PREWARM", "0")
    FORGETS.value, LARGEST_UPLOAD.value = 1, 100_000
    return folder


def resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.thorough
def test_laguna_s_runs_in_12_gb_of_vram_and_20_gb_of_ram(tmp_path, monkeypatch):
    """All 48 layers, at full width. Most of its time goes to onnxruntime's clearing of the cache in RAM."""
    folder, COUNT.value = sparse_export(shape_spec("laguna-s"), tmp_path / "s", monkeypatch), 10
    before, registered = USED[1], REGISTERED.value  # the second device, since the arena outlives the test
    CAPACITY.value, PEAK[1] = before + 12 * GB, before
    with laguna_lab.load(folder, ram="20GB", devices=[1], threads=1) as model:
        budget, backend = model.plan.offload, tiny.backend_of(model)
        assert model.context > 30_000
        assert backend.step == 2048
        assert 0.97 < (REGISTERED.value - registered) / budget.host_expert_bytes[1] <= 1
        assert budget.host_expert_bytes[1] > 17 * GB
        assert model.plan.fixed_bytes <= 20 * GB
        assert abs(sum(map(len, decode(model).values())) - budget.device_experts) <= 1

        state = backend.new_state()
        for count in (1900, 1, 20, 100, 2048, 1):  # 1,900 tokens take the most pinned memory
            tiny.forward(backend, [5] * count, state)
        snapshot = state.save()
        for capacity in (model.context - 1, model.context):  # the KV cache is copied at its full size
            state.resize(capacity)
        span = Span(state, state.length, [5] * 2048, Phase.PREFILL, 64)
        list(backend.forward(Batch([span], np.empty((64, model.vocab_size), np.float32))))
        state.restore(snapshot)
    print(f"peak {PEAK[1] - before:,}; experts on the GPU {budget.device_experts}, in RAM {budget.host_experts}")
    assert sum(budget.needs.weights) + budget.device_expert_bytes[1] < PEAK[1] - before <= 12 * GB - DRIVER_BYTES


@pytest.mark.thorough
def test_laguna_s_wholly_on_a_gpu_fits_its_plan(tmp_path, monkeypatch):
    folder, before = sparse_export(shape_spec("laguna-s"), tmp_path / "s", monkeypatch, "device"), USED[1]
    CAPACITY.value, PEAK[1] = before + 80 * GB, before
    with laguna_lab.load(folder, devices=[1], context=4096) as model:
        needs, state = model.plan.onnx, (backend := tiny.backend_of(model)).new_state()
        for count in (9, 100, 1, 1, 1, 1, 2048, 1900):
            tiny.forward(backend, [5] * count, state)
        state.save()
    print(f"peak {PEAK[1] - before:,}; planned {needs.total(4096):,}")
    assert sum(needs.weights) < PEAK[1] - before <= needs.total(4096)


def test_ram_bounds_the_cache_and_a_long_step_streams_each_expert_once(tmp_path, monkeypatch):
    folder = sparse_export(shape_spec("laguna-xs", 3), tmp_path / "xs", monkeypatch)
    model, FORGETS.value = Export.read(folder).model, 0
    experts, needs = offload.ExpertSizes.of(model), Needs(model, TARGETS["cuda"], "offload", longer_step=4096)
    monkeypatch.setattr(offload, "_with_the_best_step", lambda *_: needs)
    vram, before = DRIVER_BYTES + needs.total(8192) + experts.slots(32), resident_bytes()
    with laguna_lab.load(folder, vram=vram, ram="2.3GB", context=8192, devices=[1], threads=1) as loaded:
        budget, backend, uploaded = loaded.plan.offload, tiny.backend_of(loaded), UPLOADED.value
        assert 0 < budget.host_experts < 256
        tiny.forward(backend, [5] * 4096, backend.new_state())
        assert 0.8 < (UPLOADED.value - uploaded) / experts.slots() < 1.1
        assert resident_bytes() - before < budget.ram_bytes < experts.slots()


def test_ram_holds_when_the_gpu_has_room_for_nearly_all_experts(tmp_path, monkeypatch):
    """Were the cache in RAM large enough for the few others, onnxruntime would pin their layers' files whole."""
    folder = sparse_export(shape_spec("laguna-xs", 3), tmp_path / "xs", monkeypatch)
    model = Export.read(folder).model
    vram = bisect.bisect_left(
        range(24 * GB), 512, key=lambda n: getattr(offload.budget(model, {1: n}, 3 * GB, 600), "device_experts", 0)
    )
    registered = REGISTERED.value
    with laguna_lab.load(folder, vram=vram - 1, ram="2.3GB", context=600, devices=[1], threads=1) as loaded:
        assert 500 < sum(map(len, decode(loaded).values())) < 512
        assert 0 < REGISTERED.value - registered <= loaded.plan.offload.host_expert_bytes[1] + 2 * 4096


@pytest.mark.thorough
def test_a_deep_and_wide_model_gets_more_pinned_memory(tmp_path, monkeypatch):
    """With onnxruntime's default, its first decoded token would fail."""
    sizes = {"hidden_size": 8192, "num_experts": 32, "num_experts_per_tok": 16, "moe_intermediate_size": 64}
    config = shape_config("laguna-xs", 34) | sizes | {"vocab_size": 256, "intermediate_size": 64}
    with load_tightly(sparse_export(spec_from_config(config), tmp_path / "x", monkeypatch), [1]) as model:
        assert all(0 < len(experts) < 32 for experts in decode(model).values())
