"""A host-built llama.cpp, and the GGUF files that it makes. .ci/full shows how to build it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_tree

from laguna_lab.weights.hub.names import hub_id

# Mixes of types, as llama-quantize's --tensor-type takes them. The first is that of Unsloth's Laguna S file.
MIXES = {
    "UD-Q2_K_XL": "ffn_(gate|up)_exps=iq2_xs ffn_down_exps=iq3_xxs attn_[kv]=q6_k attn_(q|output)=q5_k token_embd=q4_k",
    "grids": "ffn_gate_exps=iq2_s ffn_up_exps=iq2_xxs ffn_down_exps=iq3_s attn_(q|k|v|output)=iq4_nl",
}
PROSE = Path(__file__).parents[1] / "tests" / "data" / "prose.txt"


def output_of(*command: Any) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def checkpoint_of(model: str) -> Path:
    names = [each.path for each in list_repo_tree(hub_id(model))]
    files = [hf_hub_download(hub_id(model), name) for name in names if name.endswith((".json", ".txt", ".safetensors"))]
    return Path(files[0]).parent


def gguf_of(binaries: Path, work: Path, model: str, kind: str) -> Path:
    """Made by llama.cpp's own converter and quantizer. A file from an earlier run is kept."""
    path = work / f"{model}-{kind.lower()}.gguf"
    if not path.exists():
        part = path.with_suffix(".part")
        if kind == "F16":
            converter = binaries.resolve().parents[1] / "convert_hf_to_gguf.py"
            output_of(sys.executable, converter, checkpoint_of(model), "--outtype", "f16", "--outfile", part)
        elif kind in MIXES:
            types = [word for each in MIXES[kind].split() for word in ("--tensor-type", each)]
            source, importance = gguf_of(binaries, work, model, "F16"), imatrix_of(binaries, work, model)
            output_of(binaries / "llama-quantize", "--imatrix", importance, *types, source, part, "Q5_K_S")
        else:
            flags = ["--imatrix", imatrix_of(binaries, work, model)] if kind[:3] in ("IQ1", "IQ2", "IQ3") else []
            output_of(binaries / "llama-quantize", *flags, gguf_of(binaries, work, model, "F16"), part, kind)
        part.rename(path)
    return path


def imatrix_of(binaries: Path, work: Path, model: str) -> Path:
    """llama.cpp's importance matrix, from the documents in our calibration text."""
    path, text = work / f"{model}-imatrix.gguf", work / "calibration.txt"
    if not path.exists():
        items = json.loads((PROSE.parents[2] / "data" / "calibration.json").read_text("utf-8"))
        text.write_text("\n\n".join(item["text"] for item in items if "text" in item), "utf-8")
        output_of(binaries / "llama-imatrix", "-m", gguf_of(binaries, work, model, "F16"), "-f", text, "-o", path)
    return path
