"""A host-built llama.cpp, and the GGUF files that it makes. .ci/full shows how to build it."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from laguna_lab.checkpoints.hub import hub_id

PROSE = Path(__file__).parents[1] / "tests" / "data" / "prose.txt"


def output_of(*command: Any) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def checkpoint_of(model: str) -> Path:
    return Path(snapshot_download(hub_id(model), allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def gguf_of(binaries: Path, work: Path, model: str, kind: str) -> Path:
    """Made by llama.cpp's own converter and quantizer. A file from an earlier run is kept."""
    path = work / f"{model}-{kind.lower()}.gguf"
    if not path.exists():
        part = path.with_suffix(".part")
        if kind == "F16":
            converter = binaries.resolve().parents[1] / "convert_hf_to_gguf.py"
            output_of(sys.executable, converter, checkpoint_of(model), "--outtype", "f16", "--outfile", part)
        else:
            output_of(binaries / "llama-quantize", gguf_of(binaries, work, model, "F16"), part, kind)
        part.rename(path)
    return path
