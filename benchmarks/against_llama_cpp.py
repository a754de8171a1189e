"""Granite on laguna-lab and on a host-built llama.cpp, in one run. docs/performance.md gives the method.

python benchmarks/against_llama_cpp.py LLAMA_CPP_BIN WORK_FOLDER
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import laguna_lab
from laguna_lab.checkpoints.hub import download, hub_id
from laguna_lab.kernels.jit import default_threads

OURS = [sys.executable, "-c", "from laguna_lab.cli import main; main()"]
PROMPT_TOKENS, NEW_TOKENS = 512, 64


def output_of(*command: Any) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def prepare(binaries: Path, converter: Path, work: Path) -> tuple[Path, Path]:
    """Both engines round the same BF16 checkpoint to 4.5 bits a weight. Files from an earlier run are kept."""
    container, gguf, unrounded = work / "granite-int4", work / "granite-q4_0.gguf", work / "granite-f16.gguf"
    if not (container / "manifest.json").exists():
        laguna_lab.convert("granite", container, dense="int4")
    if not gguf.exists():
        checkpoint, _ = download(hub_id("granite"))
        output_of(sys.executable, converter, checkpoint, "--outtype", "f16", "--outfile", unrounded)
        output_of(binaries / "llama-quantize", unrounded, gguf.with_suffix(".part"), "Q4_0")
        gguf.with_suffix(".part").rename(gguf)
        unrounded.unlink()
    return container, gguf


def measure_ours(container: Path, threads: int) -> dict[str, float]:
    sizes = "--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS
    result = json.loads(output_of(*OURS, "bench", container, *sizes, "--threads", threads, "--json"))
    return {"prefill": result["prefill_tok_s"], "decode": result["decode_tok_s"]}


def measure_peer(binaries: Path, gguf: Path, threads: int, flash_attention: int) -> dict[str, float]:
    def speed(*test: Any) -> float:
        common = "-m", gguf, "-t", threads, "-fa", flash_attention, "-r", 1, "-o", "json"
        return json.loads(output_of(binaries / "llama-bench", *common, *test))[0]["avg_ts"]

    # Like ours, it decodes with the prompt in its context.
    return {
        "prefill": speed("-p", PROMPT_TOKENS, "-n", 0),
        "decode": speed("-p", 0, "-n", NEW_TOKENS, "-d", PROMPT_TOKENS),
    }


def seconds_to_first_token(container: Path) -> float:
    """A whole new process, from its start until it prints a token."""
    command = [*OURS, "run", str(container), "The capital of France is", "--max-tokens", "1"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - began
        _, errors = process.communicate()
    if not first or process.returncode:
        sys.exit(f"laguna-lab run failed:\n{errors.decode()}")
    return seconds


def spread(values: list[float], digits: int = 0) -> str:
    return "{:.{n}f} ({:.{n}f}-{:.{n}f})".format(statistics.median(values), min(values), max(values), n=digits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("work", type=Path, help="a folder for the two models, 4.3 GB at its peak")
    parser.add_argument("--converter", type=Path, help="convert_hf_to_gguf.py; default: two folders above the binaries")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    converter = args.converter or args.binaries.resolve().parents[1] / "convert_hf_to_gguf.py"
    container, gguf = prepare(args.binaries, converter, args.work)

    runs: dict[str, list[dict[str, float]]] = {"laguna-lab": [], "llama.cpp": [], "llama.cpp, flash attention": []}
    starts = []
    for _ in range(args.rounds):  # in turns, so that a slow spell of the machine falls on all of them
        runs["llama.cpp"].append(measure_peer(args.binaries, gguf, args.threads, 0))
        runs["laguna-lab"].append(measure_ours(container, args.threads))
        runs["llama.cpp, flash attention"].append(measure_peer(args.binaries, gguf, args.threads, 1))
        starts.append(seconds_to_first_token(container))

    print(f"Tokens/s on {args.threads} threads: median (range) of {args.rounds} rounds\n")
    print(f"| Work | {' | '.join(runs)} | Ratio to the better |\n|---|---|---|---|---|")
    for work in ("prefill", "decode"):
        speeds = [[run[work] for run in engine] for engine in runs.values()]
        ours, *peers = map(statistics.median, speeds)
        print(f"| {work} | {' | '.join(map(spread, speeds))} | {ours / max(peers):.2f} |")
    print(f"\nWarm start to the first token: {spread(starts, 2)} s")


if __name__ == "__main__":
    main()
