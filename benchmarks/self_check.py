"""The time, the reads and the memory of the self-check, on any container.

python benchmarks/self_check.py CONTAINER [--ram 20GB]    # such as one from `laguna-lab synth laguna-s CONTAINER`

A synthetic model has no tokenizer, so it gets nano's tokens, which are a few more than a real model's.
"""

import argparse
import time
from pathlib import Path

from laguna_lab.api.self_check import small_model, text_ids, worst_loss
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.library import locate
from laguna_lab.weights.container.manifest import weights_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("container", type=Path)
    parser.add_argument("--ram")
    args = parser.parse_args()
    began, cpu_began = time.perf_counter(), time.process_time()
    container = Container(args.container)
    manifest = container.manifest
    ids, passages = text_ids(Path(locate("nano")) if manifest.synthetic else args.container)
    with small_model(container, len(ids), args.ram, threads=None) as model:
        loaded, cpu_loaded = time.perf_counter(), time.process_time()
        loss, stats = worst_loss(model, ids, passages), model.stats
    ended, cpu_ended = time.perf_counter(), time.process_time()
    dense_gb, experts_gb = manifest.dense_bytes / 1e9, (weights_bytes(manifest) - manifest.dense_bytes) / 1e9
    print(f"{manifest.name}: a loss of {loss}, on a text of {len(ids)} tokens, with {model.threads} threads")
    print(f"Loading: {loaded - began:.1f} s, {cpu_loaded - cpu_began:.2f} s of CPU, {dense_gb:.2f} GB read")
    read = f"{stats.bytes_read / 1e9:.2f} of {experts_gb:.2f} GB read"
    print(f"Scoring: {ended - loaded:.1f} s, {cpu_ended - cpu_loaded:.2f} s of CPU, {read}")
    print(f"In all: {ended - began:.1f} s, and {stats.peak_rss_bytes / 1e9:.2f} GB of memory at the peak")


if __name__ == "__main__":
    main()
