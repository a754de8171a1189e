"""Each weight format's product, in weights multiplied per second, on synthetic weights.

python benchmarks/formats.py [--threads N] [FORMAT ...]
"""

import argparse
import statistics
import time

import numpy as np

from laguna_lab.kernels.formats.table import FORMATS
from laguna_lab.kernels.formats.tiles import Layout
from laguna_lab.kernels.jit import default_threads, using_threads
from laguna_lab.kernels.ops.matmul import matmul
from laguna_lab.weights.container.synth import noise

COLUMNS, ROUNDS = 3072, 9
ROWS = {1: 1 << 17, 4: 1 << 16, 64: 1 << 12}  # by tokens. The first two do not fit a CPU's cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=[name for name, each in FORMATS.items() if each.quantized])
    parser.add_argument("--threads", type=int, default=default_threads())
    args, random = parser.parse_args(), np.random.default_rng(0)
    x = random.standard_normal((max(ROWS), COLUMNS), np.float32)
    tiles = {name: noise(Layout(ROWS[1], COLUMNS, name), random, 1).ravel() for name in args.formats}
    speeds: dict[tuple[str, int], list[float]] = {}
    with using_threads(args.threads):
        for _ in range(ROUNDS):  # in turns. The first compiles, which the median ignores
            for tokens, rows in ROWS.items():
                for name in args.formats:
                    began = time.perf_counter()
                    matmul(tiles[name], Layout(rows, COLUMNS, name), x[:tokens])
                    speeds.setdefault((name, tokens), []).append(
                        tokens * rows * COLUMNS / (time.perf_counter() - began)
                    )
    print("| Format | Bits | 1 token, G/s | GB/s | 4 tokens | 64 tokens |\n|---|---|---|---|---|---|")
    for name in args.formats:
        one, four, many = (statistics.median(speeds[name, tokens]) / 1e9 for tokens in ROWS)
        bits = 8 * len(tiles[name]) / ROWS[1] / COLUMNS
        print(f"| `{name}` | {bits:.2f} | {one:.0f} | {one * bits / 8:.1f} | {four:.0f} | {many:.0f} |")


if __name__ == "__main__":
    main()
