"""How the files of tests/data/release-466a682 were written. It runs on that commit only, and overwrites nothing.

python -m tests.release.write_stored_466a682 FOLDER
"""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

import laguna_export
import laguna_lab
from laguna_lab import lab
from .. import gguf_files, tiny
from . import stored
from .write_stored import save_logits, small_checkpoint

BLOCK_TYPES = {
    "0.attn_q": "Q2_K",
    "0.attn_k": "Q3_K",
    "0.attn_v": "Q5_K",
    "0.attn_output": "Q4_K",
    "0.ffn_gate_exps": "IQ2_XS",
    "0.ffn_up_exps": "IQ4_XS",
    "0.ffn_down_exps": "IQ3_XXS",
    "1.attn_q": "IQ3_S",
    "1.attn_k": "IQ2_XXS",
    "1.attn_v": "IQ2_S",
    "1.attn_output": "IQ4_NL",
    "1.ffn": "NVFP4",
}


def block_formats(root, work):
    def kind_of(name):
        return next((kind for key, kind in BLOCK_TYPES.items() if key in name), "Q6_K")

    def encode(name, weights, kind, real=gguf_files.encode):
        """A matrix repeats its first 48 rows, so that the archive is small."""
        if weights.ndim == 1 or len(weights) <= 48:
            return real(name, weights, kind)
        return tuple(each[np.arange(len(weights)) % 48] for each in real(name, weights[:48], kind))

    config = tiny.config_of("olmoe") | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    config |= {"num_experts": 2, "num_experts_per_tok": 2}
    with patch.object(gguf_files, "encode", encode):
        gguf_files.write_gguf(work / "blocks.gguf", config, kind_of)
    save_logits(laguna_lab.convert(work / "blocks.gguf", root / "blocks"))


def delta_net(root, work):
    config = tiny.CONFIGS["qwen3.5-moe"]
    small = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
    source = tiny.write_checkpoint(work / "qwen", config | {"text_config": config["text_config"] | small}, text=False)
    save_logits(folder := laguna_lab.convert(source, root / "delta-net"))
    os.environ["LAGUNA_LAB_MODELS"] = str(root / "models")
    with laguna_lab.load(folder, prefix_cache="9MB", profile=False) as model:
        list(model.generate(stored.PROMPT[:260], max_tokens=1))
    for path in list((root / "models" / ".prefixes").iterdir()):
        if stored.read_prefix(path)[0]["length"] < 260:
            path.unlink()


def hot(root, work):
    """The export, and a trace of it that has everything that version 2 added."""
    container = laguna_lab.convert(small_checkpoint(work / "tiny"), root / "container")
    save_logits(folder := laguna_export.export(container, root / "hot", "cpu", "hot", device_experts=3))
    with (
        laguna_lab.load(folder, expert_slots=2, route_bias=0.1, profile=False) as model,
        lab.record(model) as recording,
    ):
        list(model.generate(stored.PROMPT[:8], max_tokens=24, temperature=2, seed=0, stop_ids=[]))
    lab.write_trace(recording.trace, root / "hot.trace")
    replay = lab.simulate(root / "hot.trace", "lru")
    (root / "hot-replay.json").write_text(json.dumps({"hits": replay.hits, "misses": replay.misses}))


if __name__ == "__main__":
    for write in (block_formats, delta_net, hot):
        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as work:
            root = Path(root).resolve()
            os.environ["LAGUNA_LAB_MODELS"] = f"{work}/models"
            write(root, Path(work))
            stored.relocate(root, str(root), stored.PLACEHOLDER)
            with zipfile.ZipFile(Path(sys.argv[1], f"{write.__name__.replace('_', '-')}.zip"), "x") as packed:
                for path in filter(Path.is_file, sorted(root.rglob("*"))):
                    data = path.read_bytes()
                    assert tempfile.gettempdir().encode() not in data, path
                    packed.writestr(zipfile.ZipInfo(str(path.relative_to(root))), data, zipfile.ZIP_DEFLATED)
