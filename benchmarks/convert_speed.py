"""Speed and peak memory of `convert` on the first layers of Laguna S, synthetic, beside a plain copy. Linux only.

python benchmarks/convert_speed.py WORK_FOLDER [--layers N]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from synthetic import drop_from_page_cache, write_gguf, write_safetensors

MOST_BYTES = 2e9
CONVERT = """
import sys, time, laguna_lab
from laguna_lab.system.available import peak_rss_bytes
began = time.perf_counter()
folder = laguna_lab.convert(*sys.argv[1:])
print([time.perf_counter() - began, peak_rss_bytes()])
laguna_lab.load(folder, expert_slots=40, profile=False).logits([1, 2, 3])
"""


def copy_seconds(source: Path, dest: Path, nbytes: int) -> float:
    """What the disk alone takes: read all of `source`, and write `nbytes` of it through."""
    drop_from_page_cache(source)
    buffer, share, began = memoryview(bytearray(8 << 20)), nbytes / source.stat().st_size, time.perf_counter()
    with source.open("rb") as old, dest.open("wb") as new:
        while count := old.readinto(buffer):
            for left in range(int(count * share), 0, -count):
                new.write(buffer[: min(left, count)])
    drop_from_page_cache(dest)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="needs 20 GB for three layers, and 8 GB for each further one")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--only", choices=["BF16", "INT4", "Q4_0"])
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print("| Source | Size | Speed | Share of a plain copy's | Peak memory |\n|---|---|---|---|---|")
    for kind in [args.only] if args.only else ["BF16", "INT4", "Q4_0"]:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            scratch = Path(folder)
            if kind == "Q4_0":
                source = weights = write_gguf(scratch / "model.gguf", "laguna-s", args.layers)
            else:
                source = write_safetensors(scratch / "source", "laguna-s", args.layers, int4=kind == "INT4")
                weights = source / "model.safetensors"
            seconds, peak = json.loads(
                subprocess.check_output([sys.executable, "-c", CONVERT, source, scratch / "out"])
            )
            copy = copy_seconds(weights, scratch / "copy", sum(path.stat().st_size for path in scratch.glob("out/*")))
            size = weights.stat().st_size
        speed = f"{size / 1e6 / seconds:.0f} MB/s | {copy / seconds:.0%}"
        print(f"| {kind} | {size / 1e9:.1f} GB | {speed} | {peak / 1e9:.2f} GB |", flush=True)
        if peak > MOST_BYTES:
            sys.exit("The conversion took more than 2 GB.")


if __name__ == "__main__":
    main()
