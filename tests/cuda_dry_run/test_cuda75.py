"""The cuda75 target, on a stand-in runtime of compute capability 7.5."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest

import laguna_export
import laguna_lab
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.synth import synthesize
from .. import exports, tiny
from .test_dry_run import LAUNCHES, MAJOR, PEAK, RUNTIME, as_it_was  # noqa: F401

MINOR = ctypes.c_int.in_dll(RUNTIME, "dry_minor")


@pytest.fixture(autouse=True)
def turing():
    MAJOR.value, MINOR.value = 7, 5
    yield
    MAJOR.value, MINOR.value = 8, 9


@pytest.mark.parametrize(
    "which", [*((name,) for name in exports.EXPORTABLE), ("laguna-s", "int8", "int4")], ids="-".join
)
def test_every_node_runs_on_cuda(container, tmp_path, which):
    """Loading would refuse a node that is left to the CPU."""
    before = list(LAUNCHES)
    with laguna_lab.load(laguna_export.export(container(*which), tmp_path / "x", "cuda75"), devices=[0, 1]) as model:
        tiny.forced_logits(model, 400, 404)
    assert all(now > then for now, then in zip(LAUNCHES, before, strict=True))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_attention_takes_the_kernel_that_was_planned_for(tmp_path, monkeypatch, capfd, head_dim):
    """That kernel keeps the window and the soft cap, and reads the length from the device, as a replay needs."""
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    source = tiny.write_checkpoint(tmp_path / "source", tiny.CONFIGS["gemma2"] | {"head_dim": head_dim})
    with laguna_lab.load(
        laguna_export.export(laguna_lab.convert(source, tmp_path / "c"), tmp_path / "x", "cuda75")
    ) as m:
        tiny.forced_logits(m, 30, 33)
    assert set(re.findall(r"SdpaKernel=(\w+)", capfd.readouterr().out)) == {"EFFICIENT_ATTENTION"}


@pytest.mark.thorough
def test_layers_of_laguna_s_fit_the_plan(tmp_path):
    """In a process of its own, as it would leave the arena too large for the tests that run out of memory."""
    synthesize(shape_spec("laguna-s", 2), "s", [tmp_path / "s"], Choice(), 0)
    folder = laguna_export.export(tmp_path / "s", tmp_path / "x", "cuda75")
    for context in ("2048", "65535"):  # the most scratch is that of the head, then that of attention
        subprocess.run([sys.executable, "-m", __name__, folder, context], cwd=Path(__file__).parents[2], check=True)


def use_the_context(folder, context):
    MAJOR.value, MINOR.value = 7, 5
    with laguna_lab.load(folder, context=context) as model:
        backend, needs = tiny.backend_of(model), model.engine.plan.onnx
        state = backend.new_state()
        for length in (0, context // 2, context - 100):
            state.length = length  # the kernels do nothing, so the tokens between can be skipped
            for count in (64, 1, 1, 1):
                tiny.forward(backend, tiny.PROMPT[:count], state, all_logits=True)
    print(f"{context} tokens: peak {PEAK[0]:,}, planned {needs.total(context):,}")
    assert PEAK[0] <= needs.total(context)


if __name__ == "__main__":
    use_the_context(sys.argv[1], int(sys.argv[2]))
