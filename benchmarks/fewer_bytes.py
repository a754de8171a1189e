"""A synthetic Laguna S in smaller formats, beside the default precision: size, reads and speed.

python benchmarks/fewer_bytes.py WORK_FOLDER

The three models take turns. Each is written anew for its turn and then deleted, so 70 GB of disk is enough.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from ratios import ratio

from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import AS_FOUND, Choice, choose_precision
from laguna_lab.weights.container.synth import synthesize

# The types of Unsloth's UD-Q2_K_XL, by the end of a matrix's name. Those of the embedding and mlp.down are our guess.
UNSLOTH = {"experts.gate_up": "iq2_xs", "experts.down": "iq3_xxs", "attention.qkv": "q5_k,int6,int6"}
UNSLOTH |= {"attention.out": "q5_k", "attention.gate": "q5_k", "mlp.gate_up": "q5_k", "mlp.down": "int6"}
UNSLOTH |= {"head": "q4_k", "embedding": "q4_k"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--ram", default="20GB")
    args = parser.parse_args()
    spec, folder = shape_spec("laguna-s", args.layers), args.work / "fewer-bytes"
    names = choose_precision(spec, AS_FOUND)
    unsloth = {name: kind for name in names for end, kind in UNSLOTH.items() if name.endswith(end)}
    sides = {
        "The default": (AS_FOUND, {}),
        "int3 and int6": (Choice("int3", "int6"), {}),
        "UD-Q2_K_XL's types": (AS_FOUND, unsloth),
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for number in range(args.rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            choice, types = sides[name]
            synthesize(spec, "laguna-s", [folder], choice, 0, types)
            flags = "--ram", args.ram, "--prompt-tokens", "64", "--new-tokens", "96", "--no-warm-up", "--json"
            try:
                runs[name].append(json.loads(subprocess.check_output(["laguna-lab", "bench", folder, *flags])))
                runs[name][-1]["bytes"] = sum(path.stat().st_size for path in folder.iterdir())
            finally:
                shutil.rmtree(folder)
            print(name, json.dumps(runs[name][-1]), file=sys.stderr, flush=True)

    def against_default(name: str, speed: str) -> str:
        smaller, default = ([run[speed] for run in runs[side]] for side in (name, "The default"))
        return f"{np.mean(smaller):.2f} | {ratio(smaller, default)}"

    print("| Weights | Size | Hits | Read a token | Prefill | Ratio | Decode | Ratio |\n" + "|---" * 8 + "|")
    for name, each in runs.items():
        keys = "bytes", "decode_hit_rate", "bytes_per_token"
        size, hits, read = (np.mean([run[key] for run in each]) for key in keys)
        speeds = " | ".join(against_default(name, speed) for speed in ("prefill_tok_s", "decode_tok_s"))
        print(f"| {name} | {size / 1e9:.0f} GB | {hits:.0%} | {read / 1e9:.2f} GB | {speeds} |")


if __name__ == "__main__":
    main()
