"""Peak memory and speed of `convert` on a synthetic BF16 checkpoint: the first layers of Laguna S, with random weights.

python benchmarks/convert_memory.py WORK_FOLDER [--layers N]
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from laguna_lab.checkpoints.families import spec_from_config
from laguna_lab.checkpoints.names import dense_sources, expert_sources
from laguna_lab.store.writer import safetensors_header

LIMIT = 2e9
CONVERT = """
import sys, laguna_lab
from laguna_lab.plan.available import peak_rss_bytes
folder = laguna_lab.convert(*sys.argv[1:])
print(peak_rss_bytes())
laguna_lab.load(folder, expert_slots=40).logits([1, 2, 3])
"""


def write_checkpoint(folder: Path, layers: int) -> int:
    """One file, so that memory cannot be bounded by a shard's size. Returns its bytes."""
    config = {
        **{"model_type": "laguna", "vocab_size": 100352, "hidden_size": 3072, "intermediate_size": 12288},
        **{"num_experts": 256, "num_experts_per_tok": 10, "moe_intermediate_size": 1024, "num_hidden_layers": layers},
        "shared_expert_intermediate_size": 1024,
        "num_attention_heads_per_layer": [72 if layer % 4 else 48 for layer in range(layers)],
        "layer_types": ["sliding_attention" if layer % 4 else "full_attention" for layer in range(layers)],
    }
    (folder / "config.json").write_text(json.dumps(config))
    spec = spec_from_config(config)
    sources = [source for name, shape in spec.dense_shapes() for source in dense_sources(spec, name, shape, ())]
    for layer in spec.moe_layers:
        for name, shape in spec.expert_shapes(layer).items():
            sources += [source for e in range(256) for source in expert_sources(layer, e, 256, name, shape, ())]

    noise = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(ml_dtypes.bfloat16).view(np.uint16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors_header({source.name: ("BF16", source.shape) for source in sources}))
        for source in sources:
            for left in range(math.prod(source.shape), 0, -len(noise)):
                file.write(noise[:left].data)
        return file.tell()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="needs 15 GB for three layers, and 6.4 GB for each further one")
    parser.add_argument("--layers", type=int, default=3)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.work) as scratch:
        size = write_checkpoint(Path(scratch), args.layers)
        began = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", CONVERT, scratch, Path(scratch, "container")]))
        seconds = time.perf_counter() - began
    print(f"Synthetic, {size / 1e9:.1f} GB of BF16: peak memory {peak / 1e9:.2f} GB, {size / 1e6 / seconds:.0f} MB/s")
    sys.exit(peak > LIMIT)


if __name__ == "__main__":
    main()
