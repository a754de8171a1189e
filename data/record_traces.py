"""Records the long bundled traces, and keeps only what a replay needs, which is under a third of the size.

python data/record_traces.py FOLDER
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from laguna_lab import lab

OF_THE_RUN = "weights", "scores", "outcomes", "capacity", "dropped", "timeline"


def routing_only(trace: lab.Trace) -> lab.Trace:
    columns = {name: column for name, column in trace.columns.items() if name not in OF_THE_RUN}
    return lab.Trace(trace.name, trace.shape, columns, trace.sizes, [], trace.topics, trace.texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for prompts in ("long-train", "long-test"):
        with tempfile.TemporaryDirectory() as scratch:
            flags = "--prompts", prompts, "--new-tokens", "400"
            subprocess.run(["laguna-lab", "trace", "granite", whole := Path(scratch, "whole"), *flags], check=True)
            lab.write_trace(routing_only(lab.read_trace(whole)), folder / f"granite-{prompts}.trace")


if __name__ == "__main__":
    main()
