"""A download from the hub: the planned peak on disk against the measured one, and its speed over one connection's.

python benchmarks/download.py WORK_FOLDER [--model granite] [--rounds N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from laguna_lab.lab.intervals import confidence_interval
from laguna_lab.weights.hub.connections import download
from laguna_lab.weights.hub.names import HubName
from laguna_lab.weights.hub.repository import Repository
from laguna_lab.weights.hub.retries import QUERY_RETRY_SECONDS, RetryPolicy

CLI = [sys.executable, "-c", "from laguna_lab.apps.cli import main; main()"]
SAMPLE_BYTES = 1 << 30  # from the end of the largest file


def peak_on_disk(model: str, work: Path) -> dict[str, float]:
    """The blocks that the models folder takes are counted fifty times a second. Hugging Face's cache is left out."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        environment = os.environ | {"LAGUNA_LAB_MODELS": f"{folder}/models", "HF_HUB_CACHE": f"{folder}/cache"}
        plan = json.loads(subprocess.check_output([*CLI, "plan", model, "--json"], env=environment))
        measured = 0
        with subprocess.Popen([*CLI, "pull", model, "--yes"], env=environment) as pull:
            while pull.poll() is None:
                with suppress(FileNotFoundError):  # deleted while it was counted
                    measured = max(measured, sum(512 * path.stat().st_blocks for path in Path(folder).rglob("*")))
                time.sleep(0.02)
    if pull.returncode:
        sys.exit("The pull failed.")
    planned = plan["peak_disk_bytes"]
    return {"planned_peak_bytes": planned, "measured_peak_bytes": measured, "planned_over_measured": planned / measured}


def connections_gain(model: str, rounds: int) -> dict[str, object]:
    repository = Repository(HubName.parse(model), RetryPolicy(QUERY_RETRY_SECONDS))
    file = max(repository.files, key=lambda name: repository.files[name].nbytes)
    start, end = max(repository.files[file].nbytes - SAMPLE_BYTES, 0), repository.files[file].nbytes

    def speed(pieces: Iterator[bytes]) -> float:
        began = time.perf_counter()
        return sum(map(len, pieces)) / (time.perf_counter() - began)

    speeds = np.array(  # [rounds, 2]
        [[speed(repository.stream(file, start, end)), speed(download(repository, file, start))] for _ in range(rounds)]
    )
    one, ours = (speeds.mean(axis=0) / 1e6).tolist()
    return {"one_connection_mb_s": one, "mb_s": ours, "ratio": confidence_interval(speeds[:, 1] / speeds[:, 0])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="granite")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(json.dumps(peak_on_disk(args.model, args.work) | connections_gain(args.model, args.rounds), indent=1))


if __name__ == "__main__":
    main()
