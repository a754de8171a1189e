"""A synthetic Laguna S at full size, with `--fast` over the default: decode, and a follow-up of 64 tokens.

python benchmarks/fast.py WORK_FOLDER [--rounds 4]    # 72 GB of disk, 20 GB of RAM, and two minutes a round

The two take turns, each loaded anew. Before it is timed, a prompt and a short answer fill its cache.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from ratios import order, ratio

import laguna_lab
from laguna_lab.lab.bench import bench, feed
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import AS_FOUND
from laguna_lab.weights.container.synth import synthesize

ROWS = {  # the keys of `bench`, with their titles and units
    "decode_tok_s": ("Decode, tokens/s", 1),
    "share_of_limit": ("Its share of the limit, %", 0.01),
    "decode_hit_rate": ("Hit rate, %", 0.01),
    "bytes_per_token": ("Read a token, GB", 1e9),
    "follow_up_seconds": ("A follow-up, seconds", 1),
    "follow_up_bytes_read": ("Read for it, GB", 1e9),
    "disk_bytes_s": ("The disk, GB/s", 1e9),
    "memory_bytes_s": ("The memory, GB/s", 1e9),
    "peak_rss_bytes": ("Peak memory, GB", 1e9),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the models, which are kept")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--ram", default="20GB")
    args = parser.parse_args()
    folders = args.work / "laguna-s", args.work / "laguna-s+fast"
    if not (folders[0] / "manifest.json").exists():
        synthesize(shape_spec("laguna-s"), "laguna-s", [folders[0]], AS_FOUND, 0)
    if not (folders[1] / "manifest.json").exists():
        laguna_lab.convert(*folders, fast=True)

    runs: tuple[list[dict[str, float]], ...] = [], []
    for side in (side for number in range(args.rounds) for side in order(number)):
        with laguna_lab.load(folders[side], ram=args.ram, fast=bool(side), profile=False) as model:
            feed(model, np.random.default_rng(0).integers(model.vocab_size, size=80).tolist(), 64)
            runs[side].append(bench(model, 32, 64, 64, warm_up=False))
        print(json.dumps(runs[side][-1]), file=sys.stderr, flush=True)

    print("| | Default | `--fast` | Ratio |\n|---|---|---|---|")
    for key, (title, unit) in ROWS.items():
        default, fast = ([run[key] / unit for run in side] for side in runs)
        print(f"| {title} | {np.mean(default):.3g} | {np.mean(fast):.3g} | {ratio(fast, default)} |")


if __name__ == "__main__":
    main()
