"""Speed under numba's `workqueue` threads, which Macs have, over that under OpenMP.

python benchmarks/threading_layers.py MODEL
"""

import json
import os
import sys

import numpy as np
from peer import output_of

from laguna_lab.lab.intervals import confidence_interval
from laguna_lab.lab.provenance import machine

ROUNDS = 20
TOKENS = 64  # of prefill, and then of decode


def speeds(model: str, layer: str) -> tuple[float, float]:
    """Tokens a second of prefill and of decode, in a new process: numba chooses its layer once."""
    os.environ["NUMBA_THREADING_LAYER"] = layer
    run = json.loads(
        output_of("laguna-lab", "bench", model, "--prompt-tokens", TOKENS, "--new-tokens", TOKENS, "--json")
    )
    return run["prefill_tok_s"], run["decode_tok_s"]


def main(model: str) -> None:
    ratios = np.array([np.divide(speeds(model, "workqueue"), speeds(model, "omp")) for _ in range(ROUNDS)])
    print(f"{machine()}; workqueue over OpenMP, in {ROUNDS} rounds")
    for work, each in zip(("Prefill", "Decode"), ratios.T, strict=True):
        print("{}: {:.2f} ({:.2f}-{:.2f})".format(work, *np.exp(confidence_interval(np.log(each)))))


if __name__ == "__main__":
    main(sys.argv[1])
