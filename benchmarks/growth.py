"""A prompt of 32,768 tokens through three synthetic layers of Laguna S: memory, and each layer's cost as it grows.

python benchmarks/growth.py WORK_FOLDER
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import laguna_lab
from laguna_lab.model.decoder import Layer
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import AS_FOUND
from laguna_lab.weights.container.synth import synthesize

LAYERS, DECODED = 3, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="needs 4 GB")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--ram", default="3GB")
    args = parser.parse_args()
    seconds = np.zeros(LAYERS)

    class Timed:
        """A layer that adds up its time."""

        def __init__(self, index: int, layer: Layer) -> None:
            self.index, self.layer, self.mixer = index, layer, layer.mixer

        def __call__(self, *inputs: Any) -> np.ndarray:
            began, result = time.perf_counter(), self.layer(*inputs)
            seconds[self.index] += time.perf_counter() - began
            return result

    def milliseconds(tokens: int) -> str:
        """For one token, since the last call: the global layer, and a sliding one."""
        text, seconds[:] = f"{1e3 * seconds[0] / tokens:.2f} | {1e3 * seconds[1:].mean() / tokens:.2f}", 0
        return text

    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        synthesize(shape_spec("laguna-s", LAYERS), "laguna-s", [Path(folder)], AS_FOUND, 0)
        with laguna_lab.load(folder, ram=args.ram, context=args.tokens, profile=False) as model:
            decoder: Any = model.engine.scheduler.backend
            decoder.layers = [Timed(*each) for each in enumerate(decoder.layers)]
            decoder.replays.of = lambda *_: None  # a replay would not pass the timers
            tokens, step = (
                np.random.default_rng(0).integers(model.vocab_size, size=args.tokens).tolist(),
                args.tokens // 4,
            )
            print("| Up to token | Prefill: global | sliding | Decode: global | sliding |\n" + "|---" * 5 + "|")
            for end in range(step, args.tokens + 1, step):
                next(steps := model.forced_logits(tokens[: end - DECODED], tokens[end - DECODED : end]))
                prefill = milliseconds(step - DECODED)
                for _ in steps:
                    pass
                print(f"| {end:,} | {prefill} | {milliseconds(DECODED)} |", flush=True)
            peak, budget = model.stats.peak_rss_bytes, model.plan.ram
    print(f"Peak memory: {peak / 1e9:.2f} of {budget / 1e9:.2f} GB")
    sys.exit("The process outgrew its budget." if peak > budget else 0)


if __name__ == "__main__":
    main()
