"""A synthetic model through a small memory, on Linux. docs/performance.md gives the method.

python benchmarks/streaming.py laguna-xs WORK_FOLDER --ram 6GB

It fails if the process outgrows its budget, the page cache keeps a second copy, or prefill reads an expert twice.
"""

import argparse
import ctypes
import json
import mmap
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import laguna_lab
from laguna_lab.lab.bench import bench
from laguna_lab.weights.container.expert_files import ExpertFiles


def slow_the_disk(bytes_per_second: float) -> None:
    """Make reads queue for a slower drive. They are still done, so they cost the CPU as much as before."""
    read, lock, free_at = ExpertFiles.read, threading.Lock(), 0.0

    def slow_read(files: ExpertFiles, key: tuple[int, int], slot: np.ndarray) -> None:
        nonlocal free_at
        with lock:
            free_at = done_at = max(free_at, time.perf_counter()) + len(slot) / bytes_per_second
        read(files, key, slot)
        time.sleep(max(done_at - time.perf_counter(), 0))

    ExpertFiles.read = slow_read  # type: ignore[method-assign, assignment]


def bytes_in_page_cache(path: Path) -> int:
    with path.open("rb") as file:
        mapped = np.memmap(file, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages.ctypes):
        sys.exit(f"mincore failed on {path}")
    return int((pages & 1).sum()) * mmap.PAGESIZE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="as for `laguna-lab synth`")
    parser.add_argument("work", type=Path, help="a folder for the model, which is kept")
    parser.add_argument("--ram", required=True)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--follow-up-tokens", type=int, default=64)
    parser.add_argument("--disk-speed", type=float, help="emulate a drive of so many GB/s")
    parser.add_argument("--prefetch", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--direct-io", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()

    folder = args.work / (f"{args.shape}-{args.layers}" if args.layers else args.shape)
    if not (folder / "manifest.json").exists():
        layers = ["--layers", str(args.layers)] if args.layers else []
        command = "from laguna_lab.apps.cli import main; main()"
        subprocess.run([sys.executable, "-c", command, "synth", args.shape, folder, *layers], check=True)
    if args.disk_speed:
        slow_the_disk(args.disk_speed * 1e9)

    with laguna_lab.load(
        folder, ram=args.ram, prefetch=args.prefetch, direct_io=args.direct_io, profile=False
    ) as model:
        result = bench(model, args.prompt_tokens, args.new_tokens, args.follow_up_tokens, warm_up=False)
        plan = model.plan
    files = list(folder.glob("*.safetensors"))
    result["page_cache_bytes"] = sum(map(bytes_in_page_cache, files))
    result["all_experts_bytes"] = sum(moe.experts for moe in plan.manifest.spec.moe_layers.values()) * plan.slot_bytes
    print(json.dumps(result, indent=1))

    if result["peak_rss_bytes"] > plan.ram:
        sys.exit("The process outgrew its budget.")
    if result["page_cache_bytes"] > plan.ram / 100:
        sys.exit("The page cache holds a second copy.")
    if result["prefill_bytes_read"] > result["all_experts_bytes"] * -(-args.prompt_tokens // plan.chunk):
        sys.exit("Prefill read an expert twice for one chunk.")


if __name__ == "__main__":
    main()
