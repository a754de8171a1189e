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
DRAWN = "lru", "lfu", "ema", "due", "s3-fifo"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qwen", type=Path, help="the Qwen3-30B-A3B routing trace of Helldez/BigMoeOnEdge")
    granite, qwen = lab.read_trace("granite-test"), lab.read_trace(parser.parse_args().qwen)
    IMAGES.mkdir(exist_ok=True)

    table: dict[str, list[str]] = {}
    with ProcessPoolExecutor() as executor:
        for name, trace, shown, drawn, more in (
            ("Granite", granite, [192, 384], [48, 96, 144, 192, 240, 288, 384, 480, 576], ["static:granite-train"]),
            ("Qwen", qwen, [500, 1400], [200, 300, 400, 500, 750, 1000, 1400, 2000], []),
        ):
            table.setdefault("Policy", []).extend(f"{name}, {slots}" for slots in shown)
            for row in lab.sweep(trace, [*POLICIES, "belady", *more], shown, executor=executor):
                table.setdefault(f"`{row['policy']}`", []).append(f"{row['hit_rate']:.1%} ({row['gap_closed']:z.0%})")
            curves = lab.sweep(trace, DRAWN, drawn, executor=executor)
            plots.miss_curves(curves, trace.name).savefig(IMAGES / f"misses-{name.lower()}.png")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")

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
