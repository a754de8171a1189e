"""Four requests at once against the same four in turn, and a short one that arrives during a long prefill.

python benchmarks/batching.py MODEL [--ram 6GB]
python benchmarks/batching.py granite --quick    # shorter answers, and no long prefill: about a minute

It fails if batching changes a bit, the short request does not overtake, or the process outgrows its budget.
"""

import argparse
import hashlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ratios import order, ratio

import laguna_lab
from laguna_lab.engine.runner import IDLE_SECONDS
from laguna_lab.lab.workload import RecordedTurn, read_prompts, run_turn
from laguna_lab.stats import Stats


def feed(model: laguna_lab.Model, turn: RecordedTurn) -> int:
    """A checksum of the logits. The tokens are fixed, since a synthetic model's own would loop."""
    digest = hashlib.sha256()
    for logits in model.forced_logits(turn.tokens[: turn.prompt_tokens], turn.tokens[turn.prompt_tokens :]):
        digest.update(logits[::16].tobytes())
    return int.from_bytes(digest.digest())


def timed(model: laguna_lab.Model, turns: list[RecordedTurn], at_once: int) -> tuple[float, Stats, list[int]]:
    """The seconds by the clock, prefill included; the work; and each turn's checksum."""
    model.forget()
    time.sleep(1.5 * IDLE_SECONDS)  # until the threads of the run before have ended
    before, began = model.stats, time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        checksums = list(pool.map(lambda turn: feed(model, turn), turns))
    return time.perf_counter() - began, model.stats - before, checksums


def throughput(model: laguna_lab.Model, turns: list[RecordedTurn], rounds: int) -> None:
    tokens = sum(len(turn.tokens) - turn.prompt_tokens for turn in turns)
    expected, speeds = timed(model, turns, 1)[2], np.empty((rounds, 2, 2))  # [round, at once?, by the clock or decode]
    for number in range(rounds):
        for together in order(number):
            seconds, work, checksums = timed(model, turns, len(turns) if together else 1)
            speeds[number, together] = tokens / seconds, work.decode_tok_s
            print(
                f"  {'at once' if together else 'in turn'}: {tokens / seconds:.1f} tokens/s; "
                f"decode read {work.bytes_per_token / 1e6:.0f} MB a token, "
                f"and stalled for {work.decode_stall_seconds / work.decode_seconds:.0%} of its time",
                flush=True,
            )
            if checksums != expected:
                sys.exit("Batching changed the logits.")
    for name, (in_turn, at_once) in zip(("With prefill", "Decode alone"), speeds.T, strict=True):
        print(f"{name}: {in_turn.mean():.1f} tokens/s in turn, {at_once.mean():.1f} at once: {ratio(at_once, in_turn)}")


def overtaking(model: laguna_lab.Model, short: RecordedTurn, long_tokens: int) -> None:
    short = short._replace(tokens=short.tokens[: short.prompt_tokens + 16])
    alone = timed(model, [short], 1)[0]
    model.forget()
    long, begun = np.random.default_rng(0).integers(model.vocab_size, size=long_tokens), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        began = time.perf_counter()
        prefill = pool.submit(list, model.forced_logits(long, on_prefill=lambda _: begun.set()))
        begun.wait()
        arrived = time.perf_counter()
        feed(model, short)
        answered, overtook = time.perf_counter(), not prefill.done()
    print(
        f"A request of {short.prompt_tokens} + 16 tokens takes {alone:.1f} s alone, and {answered - arrived:.1f} s "
        f"during a prefill of {long_tokens:,} tokens, which ends after {time.perf_counter() - began:.1f} s"
    )
    if not overtook:
        sys.exit("The short request waited for the long one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ram")
    parser.add_argument("--requests", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, help="default: 128, or 48 with --quick")
    parser.add_argument("--long-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    new_tokens = args.new_tokens or (48 if args.quick else 128)
    with laguna_lab.load(args.model, ram=args.ram, profile=False) as model:
        print(f"{model.name}, with {model.expert_slots:,} slots")
        model.cache.read_all_if_they_fit()
        prompts = list(read_prompts("test").items())[: args.requests]
        turns = [run_turn(model, topic, prompt, new_tokens, seed=0) for topic, prompt in prompts]
        print("Prompts and answers:", *(f"{t.prompt_tokens} + {len(t.tokens) - t.prompt_tokens}," for t in turns))
        throughput(model, turns, args.rounds)
        if not args.quick:
            overtaking(model, turns[0], args.long_tokens)
        peak, budget = model.stats.peak_rss_bytes, model.plan.ram
    print(f"Peak memory: {peak / 1e9:.2f} of {budget / 1e9:.2f} GB")
    sys.exit("The process outgrew its budget." if peak > budget else 0)


if __name__ == "__main__":
    main()
