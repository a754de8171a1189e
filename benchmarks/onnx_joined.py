"""The speed of an export's joined graphs over that of a session for each layer, by turns in one process.

python benchmarks/onnx_joined.py EXPORT [--rounds 30]

A hook on the embedding, which does nothing, keeps the second model's layers apart.
"""

import argparse
import time
from itertools import islice

import numpy as np
from ratios import order, ratio

import laguna_lab
from laguna_lab import lab

PROMPT_TOKENS, TURNS, TOKENS_A_TURN = 128, 4, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    seconds = np.zeros((1 + arguments.rounds, 2, 2))  # [round, joined or apart, prefill or decode]. Round 0 warms up
    with (
        laguna_lab.load(arguments.export, profile=False, context=512) as joined,
        laguna_lab.load(arguments.export, profile=False, context=512) as apart,
        lab.hook(apart, "embedding", lambda value, where: None),
    ):
        for number, times in enumerate(seconds):
            ids = np.random.default_rng(number).integers(joined.vocab_size, size=512).tolist()
            logits = [model.forced_logits(ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:]) for model in (joined, apart)]
            for turn in range(1 + TURNS):  # the first is the prefill
                for side in order(number + turn):
                    began = time.perf_counter()
                    list(islice(logits[side], TOKENS_A_TURN if turn else 1))
                    times[side, min(turn, 1)] += time.perf_counter() - began
            del logits  # ends both sequences
    for phase, (name, tokens) in enumerate((("prefill", PROMPT_TOKENS), ("decode", TURNS * TOKENS_A_TURN))):
        ours, theirs = seconds[1:, :, phase].T
        rates = f"{tokens / np.median(ours):.1f} against {tokens / np.median(theirs):.1f} tokens/s"
        print(f"{name}: {ratio(theirs, ours)}; {rates}")


if __name__ == "__main__":
    main()
