"""The GPU check on real models, with the CPU provider as the GPU. `-rP` prints the figures of docs/onnx.md."""

import shutil

import pytest

import laguna_export
import laguna_lab
from laguna_lab.api.gpu_check import postponed, run_trials
from laguna_lab.api.gpu_reference import Reference, worst_median
from laguna_lab.backends.onnx.export_folder import REFERENCE
from .. import exports, gpu_faults

FAULTS = {
    "layout of layer 12": lambda folder, patch: gpu_faults.raw_bytes_as_sm80(folder, "layer-012"),
    "a window of 128": lambda folder, patch: gpu_faults.window(folder, lambda size: 128),
    "chunks attend from 0": lambda folder, patch: gpu_faults.chunks_attend_from_0(patch),
    "a stale length": lambda folder, patch: gpu_faults.graph_replays_a_stale_length(patch),
}


def first_trial(folder):
    with postponed(), laguna_lab.load(folder, profile=False) as model:
        reference = Reference.read(folder / REFERENCE, model.vocab_size)
        return run_trials(model.engine, reference)[0], worst_median(reference.noise)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["granite", "smollm2"])
def test_rounding_passes_with_a_margin_and_faults_do_not(gpu_check, real, tmp_path, monkeypatch, name):
    sound, raw = (laguna_export.export(real(name), tmp_path / target, target) for target in ("cuda", "webgpu"))
    exports.widen(sound)
    gpu_faults.round_to_bfloat16(sound)
    gpu_faults.as_a_gpu(monkeypatch, "cuda", "webgpu")
    trial, noise = first_trial(sound)
    print(f"sound: {trial}; noise {noise:.3f}")
    assert max(trial.prefill_error, trial.decode_error) < trial.limit / 2
    shutil.rmtree(sound)

    for op in "MatMulNBits", "QMoE":  # int8 activations are faster
        gpu_faults.set_attribute(raw, op, "accuracy_level", lambda _: 4)
    intact = {path: path.read_bytes() for path in (*raw.glob("*.onnx"), raw / "export.json")}
    for fault in list(FAULTS)[name == "smollm2" :]:  # it has no experts
        with monkeypatch.context() as patch:
            FAULTS[fault](raw, patch)
            print(f"{fault}: {(trial := first_trial(raw)[0])}")
        assert not trial.passed
        for path, data in intact.items():
            path.write_bytes(data)
    shutil.rmtree(raw)
