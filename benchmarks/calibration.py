"""What each choice of precisions costs Granite, and the time and memory that calibration takes.

python benchmarks/calibration.py granite WORK_FOLDER
python benchmarks/calibration.py laguna-s WORK_FOLDER [--layers N] [--ram 8GB]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from peer import PROSE, checkpoint_of
from synthetic import write_safetensors

import laguna_lab
from laguna_lab.lab.quality import evaluate
from laguna_lab.plan.choices import GRANITE_KL
from laguna_lab.weights.checkpoints.shapes import shape_spec

CONVERT = """
import json, sys, time, laguna_lab
from laguna_lab.system.available import peak_rss_bytes
began = time.perf_counter()
laguna_lab.convert(*sys.argv[1:3], **json.loads(sys.argv[3]))
print([time.perf_counter() - began, peak_rss_bytes()])
"""


def convert(source: Path, dest: Path, **options: Any) -> tuple[float, float]:
    """Seconds and peak bytes, in a process of its own."""
    seconds, peak = json.loads(
        subprocess.check_output([sys.executable, "-c", CONVERT, source, dest, json.dumps(options)])
    )
    return seconds, peak


def granite(work: Path) -> None:
    source, text = checkpoint_of("granite"), PROSE.read_text("utf-8")
    print("| Experts | Dense | Size | KL | Calibrated | Calibration takes |\n|---|---|---|---|---|---|")
    with laguna_lab.load(laguna_lab.convert(source, work / "f32", "f32", "f32"), profile=False) as exact:
        for experts, dense in GRANITE_KL:
            divergences = []
            for calibrate in (False, True):
                seconds, peak = convert(
                    source, folder := work / "out", experts=experts, dense=dense, calibrate=calibrate
                )
                with laguna_lab.load(folder, profile=False) as model:
                    divergences.append(f"{evaluate(model, text, exact, max_windows=4)['kl']:.3f}")
                size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
                shutil.rmtree(folder)
            cost = f"{seconds:.0f} s, {peak / 1e9:.2f} GB"
            print(f"| `{experts}` | `{dense}` | {size / 1e6:.0f} MB | {' | '.join(divergences)} | {cost} |", flush=True)


def laguna(work: Path, layers: int, ram: str) -> None:
    """Random weights, with Granite's tokenizer. The text never passes the last layer's experts."""
    source = write_safetensors(work / "source", "laguna-s", layers)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(checkpoint_of("granite") / name, source)
    seconds, peak = convert(source, work / "out", experts="int3", dense="int6", calibrate=True, ram=ram)
    whole = seconds * len(shape_spec("laguna-s").moe_layers) / (layers - 1)
    print(f"{layers} layers: {seconds:.0f} s and {peak / 1e9:.2f} GB. At that rate, all take {whole / 3600:.1f} hours.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["granite", "laguna-s"])
    parser.add_argument("work", type=Path, help="needs 15 GB")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--ram", default="8GB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        granite(Path(folder)) if args.model == "granite" else laguna(Path(folder), args.layers, args.ram)


if __name__ == "__main__":
    main()
