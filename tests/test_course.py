"""nano and the stored notebooks. `python notebooks/refresh.py --check` runs the notebooks."""

import json
import re
import socket
from pathlib import Path

import numpy as np
import pytest

import laguna_lab
from laguna_lab import lab
from laguna_lab.lab.quality import evaluate

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SAMPLE = (ROOT / "notebooks" / "sample.txt").read_text("utf-8")


def test_nano_works_offline_and_uses_its_experts(monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.chdir(tmp_path)
    with laguna_lab.load("nano") as model:
        assert evaluate(model, SAMPLE)["perplexity"] < 8
        for chosen in lab.activations(model, SAMPLE, "*.chosen").values():
            share = np.bincount(chosen.ravel(), minlength=32) / chosen.size * 32  # of an even load
            assert 0.1 < share.min() < share.max() < 4
        question = [{"role": "user", "content": "Return the name."}]
        events = list(model.chat(question, thinking=True, temperature=0, max_tokens=30))
    assert "".join(event.text for event in events if event.kind == "reasoning").startswith("A function")
    assert "".join(event.text for event in events if event.kind == "text").startswith("```python\ndef ")
    assert sum(path.stat().st_size for path in (ROOT / "data" / "nano").iterdir()) < 10**7


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_whole(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    prose, code = ([cell for cell in cells if cell["cell_type"] == kind] for kind in ("markdown", "code"))
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell["outputs"])
    text = "".join(line for cell in prose for line in cell["source"])
    assert 2 <= text.count("<details>") <= 3
    named = re.findall(r"`((?:laguna_lab|export|tests|docs)/[\w/]+\.\w+)`", text)
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
    assert f"({path.name})" in (ROOT / "notebooks" / "README.md").read_text("utf-8")


def test_copying_the_notebooks_keeps_a_readers_work(cli, tmp_path):
    folder = tmp_path / "my notes"
    assert cli("notebooks", folder)[0] == 0
    assert [path.read_bytes() for path in sorted(folder.glob("*.ipynb"))] == [path.read_bytes() for path in NOTEBOOKS]
    (folder / NOTEBOOKS[0].name).write_text("mine")
    (folder / NOTEBOOKS[1].name).unlink()
    assert "Copied 1 of" in cli("notebooks", folder)[2]
    assert (folder / NOTEBOOKS[0].name).read_text() == "mine"
    code, _, err = cli("notebooks", folder / NOTEBOOKS[0].name)
    assert (code, err.startswith("Error: Cannot write")) == (1, True)
