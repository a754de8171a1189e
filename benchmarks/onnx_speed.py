"""Granite on onnxruntime's CPU provider, in each placement, beside the numba engine.

python benchmarks/onnx_speed.py WORK_FOLDER
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

import numpy as np

from laguna_lab import lab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, models = parser.parse_args(), {"numba": "granite"}
    hot = ["--device-experts", "192", "--trace", "granite-long-train"]  # a quarter
    for place, more in (("device", []), ("host", []), ("hot", hot)):
        models[place] = str(arguments.work / f"granite-{place}")
        subprocess.run(["laguna-export", "granite", models[place], "--experts", place, *more], check=True)

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in models}
    for _ in range(arguments.rounds):  # in turns, each in a process of its own
        for name, model in models.items():
            runs[name].append(json.loads(subprocess.check_output(["laguna-lab", "bench", model, "--json"])))
    for key in ("prefill_tok_s", "decode_tok_s", "peak_rss_bytes"):
        figures = {name: sorted(run[key] for run in each) for name, each in runs.items()}
        for name, values in figures.items():
            ratio = statistics.median(values) / statistics.median(figures["numba"])
            print(f"{key:15}{name:7}{statistics.median(values):.4g} ({values[0]:.4g}-{values[-1]:.4g}), {ratio:.2f}x")

    train, test = (lab.read_trace(f"granite-long-{name}").uses().ravel() for name in ("train", "test"))
    for count in (48, 96, 192, 384):  # every layer has as many uses, so this is the exporter's ranking
        hottest = np.argsort(-train, kind="stable")[:count]
        shares = (f"{uses[hottest].sum() / uses.sum():.0%}" for uses in (train, test))
        print(count, "hot experts serve {} of the uses that ranked them, and {} on other prompts".format(*shares))


if __name__ == "__main__":
    main()
