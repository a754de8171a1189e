"""The check that an export runs the first time that it meets a GPU. The CPU provider stands in for one."""

import functools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_export import cli as export_cli
from laguna_lab import LagunaError
from laguna_lab.api import gpu_check, gpu_trial
from laguna_lab.api.gpu_reference import Reference, text_length
from laguna_lab.backends.onnx.decoder import OnnxDecoder
from laguna_lab.backends.onnx.export_folder import REFERENCE, WHOLE_FILE, Export
from laguna_lab.backends.onnx.stream import Stream
from laguna_lab.errors import DamagedFile, GpuCheckFailed
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.checksums import hash_file
from laguna_lab.weights.container.writer import write_file
from . import exports, gpu_faults, tiny
from .editing import write_manifest

pytestmark = pytest.mark.usefixtures("gpu_check")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """made(target, experts): an export of nano, a trained model with a window of 64."""
    root = tmp_path_factory.mktemp("gpu-check")
    nano = laguna_lab.convert("nano", root / "nano")

    @functools.cache
    def make(target, experts):
        more = {"device_experts": 16} if experts == "hot" else {}
        return laguna_export.export(nano, root / f"{target}-{experts}", target, experts, **more)

    make.container = nano
    return make


@pytest.fixture
def export(made, tmp_path, monkeypatch):
    """export(target, experts): a copy that the test may change, and that loads on the CPU provider."""

    def copy(target="webgpu", experts="device"):
        folder = shutil.copytree(made(target, experts), tmp_path / f"{target}-{experts}")
        if target == "cuda":
            exports.widen(folder)
        gpu_faults.as_a_gpu(monkeypatch, target)
        return folder

    return copy


@pytest.fixture
def trials(monkeypatch):
    """Every trial that is run."""
    seen = []
    monkeypatch.setattr(gpu_check, "run_trial", lambda *args: seen.append(gpu_trial.run_trial(*args)) or seen[-1])
    return seen


def load(folder, **options):
    """Whether the model has CUDA graphs."""
    with laguna_lab.load(folder, **options) as model:
        return tiny.backend_of(model).cuda_graphs


def records(models_folder):
    return list((models_folder / gpu_check.RECORDS).glob("*"))


def edit_manifest(folder, edit):
    edit(manifest := json.loads((folder / "export.json").read_text()))
    write_manifest(folder / "export.json", manifest)


def replace_reference(folder, **arrays):
    reference = replace(Reference.read(folder / REFERENCE, 2048), **arrays)
    write_file(folder / REFERENCE, reference.file_pieces())
    edit_manifest(folder, lambda each: each["files"].update({REFERENCE: hash_file(folder / REFERENCE, WHOLE_FILE)}))


@pytest.mark.parametrize(
    "which", [("cuda", "device"), pytest.param(("rocm", "host"), marks=pytest.mark.thorough)], ids="-".join
)
def test_a_sound_export_passes_with_a_margin_and_only_once(export, trials, caplog, which):
    gpu_faults.round_to_bfloat16(folder := export(*which))
    edit_manifest(folder, lambda each: each.update(container=each["container"] * (which[1] == "host")))
    caplog.clear()
    assert load(folder)
    assert load(folder)
    [trial] = trials
    print("sound", trial)
    assert 0 < max(trial.prefill_error, trial.decode_error) < trial.limit / 4
    assert not caplog.records


FAULTS = {
    "layout": lambda folder, patch: gpu_faults.raw_bytes_as_sm80(folder),
    "layout of the last layer": lambda folder, patch: gpu_faults.raw_bytes_as_sm80(folder, "layer-004"),
    "layout of the hot experts": lambda folder, patch: gpu_faults.raw_bytes_as_sm80(folder, "hot"),
    "no window": lambda folder, patch: gpu_faults.window(folder, lambda size: -1),
    "a quarter of the window": lambda folder, patch: gpu_faults.window(folder, lambda size: size // 4),
    "chunks attend from 0": lambda folder, patch: gpu_faults.chunks_attend_from_0(patch),
    "causal leak": lambda folder, patch: gpu_faults.next_token_is_visible(patch),
    "flat logits": lambda folder, patch: patch.setattr(OnnxDecoder, "unembed", lambda _, x: np.zeros((len(x), 2048))),
}
PLACES = {"layout of the hot experts": ("webgpu", "hot"), "causal leak": ("rocm", "host")}
QUICK = "layout", "no window", "chunks attend from 0"


@pytest.mark.parametrize("fault", [f if f in QUICK else pytest.param(f, marks=pytest.mark.thorough) for f in FAULTS])
def test_a_fault_is_an_error_and_nothing_is_recorded(export, trials, monkeypatch, models_folder, fault):
    FAULTS[fault](folder := export(*PLACES.get(fault, ())), monkeypatch)
    with pytest.raises(GpuCheckFailed, match="does not give the numba engine's results"):
        load(folder)
    [trial] = trials  # prefill has no graph, so there is no second try
    print(fault, trial)
    assert trial.prefill_error > 1.25 * trial.limit
    assert not records(models_folder)


def test_one_nan_fails_wherever_it_is(export):
    reference = Reference.read(export() / REFERENCE, 2048)
    logits = np.full((len(reference.ids), 2048), -30, np.float32)
    np.put_along_axis(logits, reference.top_ids, reference.top_logits, 1)
    assert gpu_trial.Trial(reference.errors(0, logits), 0.2, False, "").passed
    assert np.allclose(reference.errors(0, 0 * logits), 1)
    assert gpu_trial.HIGHEST_LIMIT < 1
    logits[7, logits[7].argmin()] = np.nan
    assert not gpu_trial.Trial(reference.errors(0, logits), 0.2, False, "").passed


def failing_capture(monkeypatch):
    monkeypatch.setattr(Stream, "capture", lambda self, enqueue: 1 / 0)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(gpu_faults.graph_replays_a_stale_length, "gave wrong results"), (failing_capture, "division by zero")],
)
def test_a_wrong_graph_is_turned_off_and_stays_off(export, trials, monkeypatch, caplog, fault, words):
    folder = export()
    fault(monkeypatch)
    assert not load(folder)
    assert words in caplog.text
    assert "stays off on this GPU" in caplog.text
    assert [(trial.cuda_graphs, trial.passed) for trial in trials] == [(True, False), (False, True)]
    assert not load(folder)
    assert len(trials) == 2


@pytest.mark.thorough
def test_decode_that_is_wrong_without_the_graph_too_is_an_error(export, monkeypatch, models_folder):
    unembed = OnnxDecoder.unembed
    monkeypatch.setattr(OnnxDecoder, "unembed", lambda self, x: unembed(self, -x if len(x) == 1 else x))
    with pytest.raises(GpuCheckFailed, match=r"with a CUDA graph\n.*without a CUDA graph\n"):
        load(export(), context=64)
    assert not records(models_folder)


def test_the_report_and_the_tool_that_finds_the_layer(export, cli, tmp_path):
    gpu_faults.raw_bytes_as_sm80(folder := export(), "layer-002")
    code, _, err = cli("chat", folder, typed="My secret\n")
    block = re.search(r"\n```\n(.*)\n```", err, re.DOTALL)[1]
    titles = [line[:13].strip() for line in block.splitlines()]
    assert (code, titles) == (1, ["GPU check", "Model", "Matrices", "Export", "GPU 0", "onnxruntime", "Machine"])
    assert "target webgpu, experts device" in block
    assert tmp_path.name not in block
    assert "secret" not in block
    code, out, err = cli("--check", folder, "--json", "--tokens", 9, main=export_cli.main)
    assert [row["graph"] for row in json.loads(out) if not row["passed"]] == ["layer-002", "end to end"]
    assert code == 1
    assert block in err
    assert "end to end: more than 20%" in err


def test_another_setup_or_a_damaged_record_repeats_the_check(export, trials, monkeypatch, models_folder):
    folder = export()

    def is_checked(**options):
        before = len(trials)
        load(folder, **{"context": 64} | options)
        return len(trials) > before

    assert is_checked()
    assert not is_checked()
    [record] = records(models_folder)
    record.write_text(record.read_text().replace("false", "true"))
    assert is_checked()
    assert is_checked(context=96)
    assert not is_checked()
    assert [len(trial.errors) for trial in trials] == [64, 64, 96]

    setup = gpu_check.GpuSetup.of(Export.read(folder), {0: 5})
    [card] = setup.layers
    splits = {replace(card, driver="2"): 5}, {replace(card, name="B"): 5}, {card: 2, replace(card, number=1): 3}
    paths = [setup.record_path, *(replace(setup, layers=layers).record_path for layers in splits)]
    monkeypatch.setenv("ORT_DISABLE_FLASH_ATTENTION", "1")
    paths.append(setup.record_path)
    monkeypatch.setattr("onnxruntime.__version__", "1.33.0")
    assert paths[0] == record
    assert len({*paths, setup.record_path}) == 6


@pytest.mark.thorough
def test_it_leaves_no_trace_and_ignores_hooks_and_lossy_routing(export, trials, models_folder):
    folder, routes = export("webgpu", "host"), []

    def session(**options):
        with laguna_lab.load(folder, ram="2GB", expert_slots=20, prefetch=False, context=96, **options) as model:
            model.engine.cache.finish_warming()
            before = model.stats, model.cache.cached(), model.cache.routing_ema().tolist(), model.memory
            assert not model.cache.uses.any()
            assert not model.engine.scheduler.prefixes.store.prefixes
            assert not routes
            tokens = [token.id for token in model.generate("def f(", max_tokens=9, temperature=0)]
            return replace(before[0], peak_rss_bytes=0), before[1:], tokens, model.stats.hits, model.stats.misses

    with gpu_check.postponed():
        session()  # fills the usage profile
        shutil.copytree(models_folder, saved := models_folder.with_name("saved"))
        unchecked = session(pin=3)
    shutil.copytree(saved, models_folder, dirs_exist_ok=True)
    assert session(pin=3) == unchecked
    assert len(trials) == 1
    shutil.rmtree(models_folder / gpu_check.RECORDS)
    session(hook=lambda route: routes.append(route), route_bias=1)
    assert routes
    assert np.array_equal(trials[0].errors, trials[1].errors)


def test_an_export_without_a_reference_uses_its_container_or_says_so(export, trials, caplog):
    edit_manifest(folder := export(), lambda each: each["files"].pop(REFERENCE))
    stored = (folder / "export.json").read_text()
    edit_manifest(folder, lambda each: each.update(container=[]))
    load(folder, context=64)
    assert not trials
    assert "has not been checked on this GPU" in caplog.text
    assert "container is gone" in caplog.text
    (folder / "export.json").write_text(stored)
    load(folder, context=64)
    assert trials[0].passed


def test_what_cannot_be_checked_loads_with_a_notice(export, trials, caplog, models_folder, monkeypatch):
    load(folder := export(), context=63)
    assert "needs a context of 64" in caplog.text
    replace_reference(folder, noise=np.full(64, 0.5))
    load(folder)
    assert "by 50%, which would hide a fault" in caplog.text
    assert not trials
    assert not records(models_folder)


def test_a_damaged_reference_is_refused(export):
    replace_reference(folder := export(), top_ids=np.full((384, 64), 2048))
    with pytest.raises(LagunaError, match="do not fit this model"):
        load(folder)
    (folder / REFERENCE).write_bytes((folder / REFERENCE).read_bytes()[:-1] + b"?")
    with pytest.raises(DamagedFile, match=REFERENCE):
        load(folder)


@pytest.mark.thorough
def test_an_export_in_too_little_ram_gets_no_reference_and_the_cpu_needs_none(made, tmp_path, caplog):
    assert not (laguna_export.export(made.container, tmp_path / "gpu", "cuda", ram="0.1GB") / REFERENCE).exists()
    assert "gets no reference" in caplog.text
    assert not (laguna_export.export(made.container, tmp_path / "cpu") / REFERENCE).exists()


def test_the_text_passes_the_window_of_laguna_s():
    assert text_length(shape_spec("laguna-s")) == 768
