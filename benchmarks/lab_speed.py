"""How fast the lab replays, what idle probes cost, and a sweep on Dask. docs/performance.md gives the method.

python benchmarks/lab_speed.py
"""

import functools
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import laguna_lab
from laguna_lab import lab
from laguna_lab.experts.lookup import POLICIES
from laguna_lab.lab.bench import feed
from laguna_lab.lab.oracles import Static
from laguna_lab.probes import Probes

LAYERS, EXPERTS, TOP_K, SLOTS = 48, 256, 10, 1000


def even_trace(accesses: int) -> lab.Trace:
    """Laguna S's shape with even, independent routing: nearly every access evicts, which is the slowest case."""
    events = accesses // TOP_K
    random = np.random.default_rng(0)
    first, stride = random.integers(EXPERTS, size=(events, 1)), 2 * random.integers(EXPERTS // 2, size=(events, 1)) + 1
    columns = {
        "layer": (np.arange(events) % LAYERS).astype("i2"),
        "first_token": (np.arange(events) // LAYERS).astype("i4"),
        "token_count": np.ones(events, "i4"),
        "pick_count": np.full(events, TOP_K, "i4"),
        "guess_count": np.zeros(events, "i2"),
        "prefill": np.zeros(events, bool),
        "experts": ((first + stride * np.arange(TOP_K)) % EXPERTS).astype("i2").ravel(),
        "tokens": np.full(events // LAYERS + 1, -1, "i4"),
    }
    return lab.Trace("even", (LAYERS, EXPERTS), columns)


def timed(name: str, work: Callable[[], object]) -> None:
    began = time.perf_counter()
    work()
    print(f"{name:40}{time.perf_counter() - began:6.1f} s", flush=True)


def idle_probes() -> None:
    """The cost is far below the noise between runs. So count the tests for a listener, and time one of them."""
    tests = 0

    class Counted(Probes):
        def __getattribute__(self, name: str) -> Any:
            nonlocal tests
            tests += name in ("listeners", "hooks")
            return super().__getattribute__(name)

    with laguna_lab.load("granite", profile=False) as model:
        tokens = np.random.default_rng(0).integers(model.vocab_size, size=96).tolist()
        feed(model, tokens, 32)
        token_seconds = 1 / feed(model, tokens, 32)[1].decode_tok_s
        test_seconds = timeit.timeit("if probes.hooks: pass", globals={"probes": model.engine.probes}) / 1e6
        next(steps := model.forced_logits(tokens, [0]))
        model.engine.probes.__class__ = Counted
        next(steps)
    print(f"Idle probes: {tests} tests a token, {tests * test_seconds / token_seconds:.3%} of decode")


def on_dask() -> None:
    from distributed import Client, LocalCluster

    grid = "granite-test", ["ema", "s3-fifo", "static:granite-train"], [192, 384]
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        spread = lab.sweep(*grid, executor=client.get_executor())
    if spread != lab.sweep(*grid):
        sys.exit("A sweep on Dask gave other results.")
    print(f"A sweep on a local Dask cluster gave the same {len(spread)} rows.")


def main() -> None:
    trace = even_trace(1_000_000)
    policies: dict[str, Any] = {name: name for name in (*POLICIES, "belady")}
    policies["static"] = functools.partial(Static, uses=trace.uses())
    for name, policy in policies.items():
        timed(f"A million accesses, {name}", functools.partial(lab.simulate, trace, policy, SLOTS))
    timed("Ten million accesses, the LRU curve", functools.partial(lab.lru_curve, even_trace(10_000_000)))
    idle_probes()
    on_dask()


if __name__ == "__main__":
    main()
