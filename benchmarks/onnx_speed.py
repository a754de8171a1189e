"""Granite on onnxruntime's CPU provider, in both placements, beside the numba engine.

python benchmarks/onnx_speed.py WORK_FOLDER
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, models = parser.parse_args(), {"numba": "granite"}
    for place in ("device", "host"):
        models[place] = str(arguments.work / f"granite-{place}")
        subprocess.run(["laguna-export", "granite", models[place], "--experts", place], check=True)

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in models}
    for _ in range(arguments.rounds):  # in turns, each in a process of its own
        for name, model in models.items():
            runs[name].append(json.loads(subprocess.check_output(["laguna-lab", "bench", model, "--json"])))
    for key in ("prefill_tok_s", "decode_tok_s", "peak_rss_bytes"):
        figures = {name: sorted(run[key] for run in each) for name, each in runs.items()}
        for name, values in figures.items():
            ratio = statistics.median(values) / statistics.median(figures["numba"])
            print(f"{key:15}{name:7}{statistics.median(values):.4g} ({values[0]:.4g}-{values[-1]:.4g}), {ratio:.2f}x")


if __name__ == "__main__":
    main()
