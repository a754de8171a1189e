"""Pruning by REAP, by use and at random: the table in docs/policies.md.

python benchmarks/pruning.py [MODEL] [--shares 0.125 0.25 0.5] [--seeds 3]

Experts are ranked on the bundled calibration text. Each pruned container is written, and scored on two other texts.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import laguna_lab
from laguna_lab import lab
from laguna_lab.lab.quality import Windows, first_scored, score
from laguna_lab.weights.container.manifest import weights_bytes

ROOT = Path(__file__).parents[1]
TEXTS = {"prose": ROOT / "tests/data/prose.txt", "code": ROOT / "laguna_lab/weights/hub/retries.py"}
WINDOW, MAX_WINDOWS = 512, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="granite")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.125, 0.25, 0.5])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    loading = {"threads": args.threads, "profile": False, "context": 1024}

    with laguna_lab.load(args.model, **loading) as whole:
        rows, size = lab.saliency(whole), weights_bytes(whole.plan.manifest)
        texts = [Windows(whole, path.read_text("utf-8"), WINDOW, MAX_WINDOWS) for path in TEXTS.values()]
        # The whole model's logits are computed once, for all of the pruned ones.
        expected = [[whole.logits(ids[:-1])[first_scored(ids) - 1 :].copy() for ids in text] for text in texts]
    uses = [row["uses"] for row in rows]
    print(f"{whole.name}: {size / 1e6:.0f} MB. Each expert had from {min(uses):,} to {max(uses):,} uses.\n")
    random = [f"seed {seed}" for seed in range(args.seeds)]
    for seed, column in enumerate(random):
        for row, draw in zip(rows, np.random.RandomState(seed).rand(len(rows)), strict=True):
            row[column] = draw

    def measure(share: float, by: str) -> tuple[int, list[float]]:
        """The pruned container's bytes, and its KL on each text."""
        with tempfile.TemporaryDirectory() as folder:
            laguna_lab.convert(whole.folder, folder, keep_experts=rows.kept(share, by))
            with laguna_lab.load(folder, **loading) as model:
                results = [score(model, text, iter(each), False) for text, each in zip(texts, expected, strict=True)]
                return weights_bytes(model.plan.manifest), [result["kl"] for result in results]

    print("| Dropped | MB | Ranked | " + " | ".join(f"KL on {name}" for name in TEXTS) + " |")
    print("|---" * (3 + len(TEXTS)) + "|")
    for share in args.shares:
        for method, columns in {"By REAP": ["reap"], "By use": ["uses"], "At random": random}.items():
            sizes, kls = zip(*(measure(share, column) for column in columns), strict=True)
            cells = " | ".join(map(summary, np.transpose(kls)))
            print(f"| {100 * share:g}% | {sizes[0] / 1e6:.0f} | {method} | {cells} |", flush=True)


def summary(kls: np.ndarray) -> str:
    """The mean over seeds, and their range."""
    return f"{kls.mean():.3f}" + f" ({kls.min():.3f}-{kls.max():.3f})" * (len(kls) > 1)


if __name__ == "__main__":
    main()
