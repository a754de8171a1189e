"""What each choice of precisions costs Granite, and the time and memory that calibration takes.

python benchmarks/calibration.py granite WORK_FOLDER [--only EXPERTS,DENSE ...]
python benchmarks/calibration.py sensitivity WORK_FOLDER [--only granite|smollm2]
python benchmarks/calibration.py laguna-s WORK_FOLDER [--layers N] [--ram 8GB] [--only fast|all]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from peer import PROSE, checkpoint_of
from safetensors.numpy import load_file
from synthetic import write_safetensors

import laguna_lab
from laguna_lab.api import log_softmax
from laguna_lab.calibration.cost import calibration_seconds
from laguna_lab.kernels.isa import LANES
from laguna_lab.lab.quality import divergence, evaluate
from laguna_lab.plan.choices import GRANITE_KL
from laguna_lab.spec import ModelSpec
from laguna_lab.weights.checkpoints.names import split_rows
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.jobs import layer_of
from laguna_lab.weights.container.manifest import DENSE_FILE, Manifest, block_starts
from laguna_lab.weights.container.precision import AS_FOUND, Choice
from laguna_lab.weights.container.preview import shape_manifest
from laguna_lab.weights.container.synth import synthesize
from laguna_lab.weights.container.writer import publish_all, safetensors_header, write_file

ROOT = PROSE.parents[2]
KINDS = {"granite": ["", "q", "k", "v", "o", "head", "q o head"], "smollm2": ["", "q o head", "gate up", "down"]}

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


def granite(work: Path, only: list[str] | None) -> None:
    source, text = checkpoint_of("granite"), PROSE.read_text("utf-8")
    print("| Experts | Dense | Size | KL | Calibrated | Calibration takes |\n|---|---|---|---|---|---|")
    with laguna_lab.load(laguna_lab.convert(source, work / "f32", "f32", "f32"), profile=False) as exact:
        for experts, dense in [each.split(",") for each in only] if only else [*GRANITE_KL, ("int4", "int4")]:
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


def sensitivity(work: Path, name: str) -> None:
    """The KL that each kind of matrix adds to the default precision, when it alone is at calibrated int4."""
    source = checkpoint_of(name)
    with laguna_lab.load(laguna_lab.convert(source, work / f"{name}-f32", "f32", "f32"), profile=False) as exact:
        tokenizer = exact.require_tokenizer()
        texts = map(tokenizer.encode, tuning_texts())
        windows = [tokenizer.with_start(ids[at : at + 512]) for ids in texts for at in (0, 512, 1024)]
        expected = [row.astype(np.float32) for row in predictions(exact, windows)]
    wide = laguna_lab.convert(source, work / name)
    narrow = laguna_lab.convert(wide, work / f"{name}-int4", dense="int4", fast=True)
    s, base = shape_spec("laguna-s"), None
    print(f"| At int4, in {name} | KL | Added | Saves a token of S | Added for each GB |\n|---|---|---|---|---|")
    for kinds in map(str.split, KINDS[name]):
        with laguna_lab.load(mixed := splice(wide, narrow, kinds, work / "mixed"), profile=False) as model:
            kl = np.mean(list(map(divergence, expected, predictions(model, windows))))
        shutil.rmtree(mixed)
        base = base or kl
        saved = sum(rows * columns / 2e9 for _, kind, rows, columns in projections(s) if kind in kinds)
        figures = f"{kl:.4f} | {kl - base:.4f} | {saved:.2f} GB | {(kl - base) / (saved or 1):.3f}"
        print(f"| {', '.join(kinds) or 'Nothing'} | {figures} |", flush=True)


def tuning_texts() -> tuple[str, str]:
    """Prose and code that are neither calibrated on nor scored for the final figures: the course's, and the cache's."""
    notebooks = [json.loads(path.read_bytes()) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
    cells = ["".join(cell["source"]) for each in notebooks for cell in each["cells"] if cell["cell_type"] == "markdown"]
    paragraphs = [each for cell in cells for each in cell.split("\n\n") if len(each) > 170 and not {*each} & {*"`$[|*"}]
    code = [(ROOT / "laguna_lab" / "experts" / name).read_text("utf-8") for name in ("index.py", "reader.py")]
    return "\n\n".join(each.replace("\n", " ") for each in paragraphs), "".join(code)


def predictions(model: laguna_lab.Model, windows: list[list[int]]) -> Iterator[np.ndarray]:
    """Log-probabilities [V] after each token that has 128 before it."""
    return (log_softmax(row) for ids in windows for row in model.logits(ids)[128:])


def projections(spec: ModelSpec) -> Iterator[tuple[str, str, int, int]]:
    """The matrix, the kind, the rows and the columns of each projection of attention, an MLP or the head."""
    for name, shape in spec.dense_shapes():
        if name.endswith((".qkv", ".out", ".gate_up", ".down")):
            stacked = split_rows(spec.layers[layer_of(name)], name.split(".", 2)[2], shape[0])
            yield from ((name, kind, rows, shape[1]) for kind, rows in stacked.items())
    yield "head", "head", spec.vocab_size, spec.hidden_size


def splice(wide: Path, narrow: Path, kinds: list[str], dest: Path) -> Path:
    """A container with these kinds of projection from `narrow`, and all others from `wide`."""
    manifest, (int8, int4) = Manifest.read(narrow), (load_file(each / DENSE_FILE) for each in (wide, narrow))
    int8.setdefault("head", int8["embedding"])
    sections: dict[str, list[tuple[str, np.ndarray]]] = {}
    for name, kind, rows, _ in projections(manifest.spec):
        first = sum(len(tiles) for _, tiles in sections.setdefault(name, []))
        precision, whole = ("int4", int4[name]) if kind in kinds else ("int8", int8[name])
        sections[name].append((precision, whole[first : first + -(-rows // LANES)]))
    precisions = {name: ",".join(precision for precision, _ in each) for name, each in sections.items()}
    manifest = replace(manifest, precision=Manifest.read(wide).precision | precisions)
    header = safetensors_header(entries := manifest.entries()[DENSE_FILE])
    pieces = [tiles.tobytes() for name in entries for _, tiles in sections.get(name, [("", int8[name])])]
    shutil.copytree(narrow, dest, ignore=shutil.ignore_patterns(DENSE_FILE))
    manifest.files[DENSE_FILE] = write_file(dest / DENSE_FILE, [header, *pieces], block_starts(entries, len(header)))
    publish_all([dest], manifest)
    return dest


def laguna(work: Path, layers: int, ram: str, scope: str) -> None:
    """Random weights. "fast" starts from the default container, and "all" from BF16, with Granite's tokenizer."""
    if scope == "fast":
        synthesize(shape_spec("laguna-s", layers), "laguna-s", [source := work / "default"], AS_FOUND, 0)
        choice = Choice(fast=True)
    else:
        source, choice = write_safetensors(work / "source", "laguna-s", layers), Choice("int3", "int6")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(checkpoint_of("granite") / name, source)
    options = {"experts": choice.experts, "dense": choice.dense, "fast": choice.fast}
    seconds, peak = convert(source, out := work / "out", calibrate=True, ram=ram, **options)
    cut, whole = (
        calibration_seconds(m, not choice.fast) for m in (Manifest.read(out), shape_manifest("laguna-s", choice))
    )
    print(f"{scope}, {layers} layers: {seconds:.0f} s (estimated: {cut:.0f} s) and {peak / 1e9:.2f} GB.")
    print(f"Scaled by the counts of operations, all layers take {seconds * whole / cut / 60:.0f} minutes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["granite", "sensitivity", "laguna-s"])
    parser.add_argument("work", type=Path, help="needs 15 GB")
    parser.add_argument("--only", nargs="+", help="only these rows or models")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--ram", default="8GB")
    args = parser.parse_args()
    if args.table == "granite":
        runs = [partial(granite, only=args.only)]
    elif args.table == "sensitivity":
        runs = [partial(sensitivity, name=name) for name in args.only or KINDS]
    else:
        runs = [partial(laguna, layers=args.layers, ram=args.ram, scope=each) for each in args.only or ("fast", "all")]
    for run in runs:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            run(Path(folder))


if __name__ == "__main__":
    main()
