"""Where a decoded token's time goes, with all experts in memory: each large kernel, and what lies between them.

python benchmarks/decode_profile.py MODEL [DEPTH]
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

import laguna_lab
from laguna_lab.model import attention, decoder, kv_cache, moe, weights

TOKENS = 200
PARTS = {
    "Experts": [(moe, "run_experts")],
    "Dense products and head": [(weights, "multiply")],
    "Attention": [(kv_cache, "attend")],
    "Small kernels": [
        (decoder, "rms_norm"),
        *((attention, name) for name in ("norm_heads", "rotate_heads", "softplus")),
        *((moe, name) for name in ("route_softmax", "route_sigmoid", "swiglu", "mix")),
    ],
}
seconds: dict[str, float] = defaultdict(float)


def timed(part: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        began, result = time.perf_counter(), kernel(*inputs)
        seconds[part] += time.perf_counter() - began
        return result

    return run


def main(name: str, depth: int) -> None:
    for part, places in PARTS.items():
        for module, kernel in places:
            setattr(module, kernel, timed(part, getattr(module, kernel)))
    with laguna_lab.load(name, profile=False) as model:
        model.cache.read_all_if_they_fit()
        tokens = np.random.default_rng(0).integers(model.vocab_size, size=depth + 1 + TOKENS).tolist()
        next(steps := model.forced_logits(tokens[: depth + 1], tokens[depth + 1 :]))
        seconds.clear()
        before = model.stats
        for _ in steps:
            pass
        run = model.stats - before
        seconds["Python"] = run.decode_seconds - sum(seconds.values())
        for part, spent in seconds.items():
            print(f"{part}: {1e3 * spent / TOKENS:.1f} ms")
        print(f"All: {1e3 / run.decode_tok_s:.1f} ms, where the limit is {1e3 / (run.limit_tok_s or np.nan):.1f} ms")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 512)
