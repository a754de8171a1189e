"""Real models, quantized by each maker's tool on a few hundred tokens. They must pass the self-check and chat."""

import pytest
from huggingface_hub import snapshot_download

import laguna_lab
from laguna_lab import api
from laguna_lab.lab.quality import evaluate
from laguna_lab.weights.hub.names import SHORT_NAMES
from ..test_convert import manifest_of
from ..test_encodings import precision_of
from .quantize import FORMS, PROSE

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize(
    ("name", "form"), [*(("smollm2", form) for form in FORMS), ("granite", "mlx-4bit"), ("granite", "modelopt-nvfp4")]
)
def test_each_form_chats(tmp_path, quantized, name, form):
    source = snapshot_download(SHORT_NAMES[name], allow_patterns=["*.json", "model.safetensors"])
    folder = laguna_lab.convert(saved := quantized(form, source), tmp_path / "out")
    assert precision_of(saved / "config.json") == manifest_of(folder)["precision"]
    assert api.passes(api.score_container(folder))
    original = laguna_lab.convert(source, tmp_path / "original", "int8", "int8")
    with laguna_lab.load(folder, context=1024) as model, laguna_lab.load(original, context=1024) as reference:
        assert "Paris" in "".join(event.text for event in model.chat(QUESTION, max_tokens=20, temperature=0))
        assert evaluate(model, PROSE.read_text("utf-8"), reference, max_windows=1)["kl"] < 1
