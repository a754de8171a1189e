"""A delta net, and saved prefixes, on the WebGPU provider. test_webgpu.py describes its software device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import laguna_lab
from .. import exports, tiny
from .test_webgpu import DRIVER

# Prefill and decode; the same again, from a snapshot; and after a restart, one more token.
PROGRAM = """
import json, sys, numpy as np, laguna_lab
from laguna_lab.engine.prefixes import saving
from laguna_lab.model.moe import Moe
from tests import exports
saving.MIN_SAVED_TOKENS, saving.MOST_FILE_ROWS = 1, 64
if sys.argv[4] == "hot int4":
    Moe.outputs = exports.unrounded_outputs
ids = json.loads(sys.argv[2])
with laguna_lab.load(sys.argv[1], prefix_cache="99MB") as model:
    rows = [*model.forced_logits(ids[:64], ids[64:-1]), *model.forced_logits(ids[:64], ids[64:-1])]
    assert model.stats.reused_tokens == 32
with laguna_lab.load(sys.argv[1], prefix_cache="99MB") as model:
    rows += model.forced_logits(ids)
    assert model.stats.prefill_tokens == 1
np.save(sys.argv[3], rows)
"""
REAL_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}


@pytest.mark.thorough
@pytest.mark.skipif(not DRIVER.exists(), reason="needs Debian's chromium and libvulkan1")
@pytest.mark.parametrize(
    ("name", "place", "experts"),
    [("real-heads", "host", "f32"), ("qwen3.5-moe", "device", "int4"), ("qwen3.5-moe", "hot", "int4")],
)
def test_a_tiny_qwen_runs_on_webgpu(exact, tmp_path, monkeypatch, name, place, experts):
    monkeypatch.setitem(tiny.CONFIGS, "real-heads", tiny.CONFIGS["qwen3.5-moe"]["text_config"] | REAL_HEADS)
    made, ids = exact(name, experts), tiny.PROMPT[:67]
    folder = exports.export(made.container, tmp_path / "x", "webgpu", place)
    settings = {**os.environ, "VK_ICD_FILENAMES": str(DRIVER), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    arguments = folder, json.dumps(ids), tmp_path / "got", f"{place} {experts}"
    subprocess.run([sys.executable, "-c", PROGRAM, *arguments], env=settings, cwd=Path(__file__).parents[2], check=True)
    with laguna_lab.load(made.f32) as model:
        expected = model.logits(ids)[[63, 64, 65, 63, 64, 65, 66]]
    assert tiny.error(np.load(tmp_path / "got.npy"), expected) < 1e-4
