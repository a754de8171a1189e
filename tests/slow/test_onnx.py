"""Exports against transformers and onnxruntime's own packer; and real Granite through onnxruntime."""

import numpy as np
import pytest
from onnxruntime.quantization import cuda_quantizer

import laguna_export
import laguna_lab
from laguna_export.packing import pack, pack_sm80
from laguna_lab.lab.quality import evaluate
from .. import exports, tiny
from .reference import load_reference, logits_of


@pytest.mark.parametrize(
    "case",
    [case for case in exports.CASES if case[0].startswith(("laguna", "qwen2", "qwen3.5", "gemma2"))],
    ids="-".join,
)
def test_the_graphs_equal_transformers(exact, tmp_path, monkeypatch, case):
    name, target, place, *precision = case
    made = exact(name, *precision)
    expected = logits_of(load_reference(made.source), tiny.PROMPT)
    with exports.load_exactly(made.container, tmp_path / "x", target, place, monkeypatch) as model:
        assert tiny.error(exports.forced_logits(model), expected) < 1e-4


@pytest.mark.parametrize("bits", [4, 8])
def test_the_sm80_bytes_are_onnxruntimes(bits):
    codes = np.random.default_rng(0).integers(1 << bits, size=(192, 320), dtype=np.uint8)
    theirs = cuda_quantizer._pack_weights_for_cuda_mixed_gemm(pack(codes, bits), *codes.shape, bits, 80)
    assert pack_sm80(codes, bits).tobytes() == theirs.tobytes()


@pytest.mark.thorough
def test_granite_chats_and_is_close_to_f32(real, tmp_path):
    prose, question = (tiny.DATA / "prose.txt").read_text("utf-8"), "What is the capital of France?"
    with (
        laguna_lab.load(laguna_export.export(real("granite"), tmp_path / "x")) as model,
        laguna_lab.load(real("granite", "f32", "f32")) as reference,
    ):
        assert "Paris" in "".join(e.text for e in model.chat([{"role": "user", "content": question}], max_tokens=20))
        assert 0 < evaluate(model, prose, reference, max_windows=4)["kl"] < 0.05
