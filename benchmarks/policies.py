"""The tables and plots of docs/policies.md.

python benchmarks/policies.py QWEN_TRACE
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from laguna_lab import lab
from laguna_lab.experts.lookup import POLICIES
from laguna_lab.lab import plots

IMAGES = Path(__file__).parents[1] / "docs" / "images"
DRAWN = "lru", "lfu", "ema", "due", "knn"


def predictors() -> None:
    test = lab.read_trace("granite-long-test")
    learned = {f"Learned, {ahead} ahead": lab.train_predictor("granite-long-train", ahead) for ahead in (1, 2)}
    print(lab.recall(test, learned["Learned, 2 ahead"]).to_pandas().to_string())
    for name, prefetch in {"None": False, "Lookahead": "always", **learned}.items():
        replay = lab.simulate(test, "due", 288, prefetch=prefetch)
        early, wasted = replay.prefetch_hits / replay.misses, replay.wasted_guesses / replay.misses
        print(f"| {name} | {early:.1%} | {wasted:.1%} | {(replay.bytes_per_token or 0) / 1e6:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qwen", type=Path, help="the Qwen3-30B-A3B routing trace of Helldez/BigMoeOnEdge")
    granite, qwen = lab.read_trace("granite-test"), lab.read_trace(parser.parse_args().qwen)
    IMAGES.mkdir(exist_ok=True)

    table: dict[str, list[str]] = {}
    with ProcessPoolExecutor() as executor:
        for name, trace, sizes, more in (
            ("Granite", lab.read_trace("granite-long-test"), [192, 384], ["static:granite-long-train"]),
            ("Qwen", qwen, [500, 1400], []),
        ):
            table.setdefault("Policy", []).extend(f"{name}, {slots}" for slots in sizes)
            for row in lab.sweep(trace, [*POLICIES, "belady", *more], sizes, executor=executor):
                margin = row["gap_closed_interval"][1] - row["gap_closed"]
                cell = f"{row['hit_rate']:.1%} ({100 * row['gap_closed']:z.0f} ± {100 * margin:.0f})"
                table.setdefault(f"`{row['policy']}`", []).append(cell)
        for name, trace, sizes in (
            ("granite", granite, [48, 96, 144, 192, 240, 288, 384, 480, 576]),
            ("qwen", qwen, [200, 300, 400, 500, 750, 1000, 1400, 2000]),
        ):
            curves = lab.sweep(trace, DRAWN, sizes, executor=executor)
            plots.miss_curves(curves, trace.name).savefig(IMAGES / f"misses-{name}.png")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")
    predictors()

    replays = [lab.simulate(granite, policy, 288) for policy in ("lru", "ema", "due", "belady")]
    plots.hit_rate(*replays).savefig(IMAGES / "hit-rate.png")
    plots.routing_ema(granite).savefig(IMAGES / "routing-ema.png")
    plots.lookahead_recall(granite).savefig(IMAGES / "lookahead.png")

    replay = lab.simulate(granite, granite.live["policy"], prefetch=True)
    print("\nThe replay of granite-test with prefetch, against the run that recorded it:")
    for name in ("hits", "misses", "prefetch_hits", "wasted_guesses"):
        print(f"  {name}: {getattr(replay, name)} against {granite.live[name]}")
    nbytes = (replay.misses + replay.wasted_guesses) * granite.sizes[0]
    print(f"  bytes: {nbytes / granite.live['bytes_read'] - 1:+.2%}")


if __name__ == "__main__":
    main()
