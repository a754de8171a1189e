"""MTP drafts: their acceptance rate, the tokens that a pass gives, and their speed over plain decode.

python benchmarks/mtp.py [--model nano-mtp] [--expert-slots 24] [--rounds 8]
python benchmarks/mtp.py --quick    # only greedy, with all experts cached: under a minute
python benchmarks/mtp.py --model SYNTHETIC --ram 8GB --costs

The prompts are stretches of code that neither nano nor its MTP layer has seen. Answers are short, since greedy nano
soon repeats itself, which is easy to predict. Random weights have no meaningful acceptance rate, but `--costs` times
their passes: if a pass with a draft takes twice as long as a plain one, it must give more than two tokens to pay.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ratios import ratio

import laguna_lab
from laguna_lab.stats import Stats

CODE = (Path(__file__).parents[1] / "notebooks" / "sample.txt").read_text("utf-8")
PROMPTS, NEW_TOKENS, DEPTH = 12, 48, 3
SAMPLING: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.7, "top_k": 20}}
WAYS: dict[str, dict[str, Any]] = {
    "plain": {"speculate": False},
    **{f"drafts of {length}": {"speculate": "mtp", "mtp_tokens": length} for length in range(1, DEPTH + 1)},
    "adaptive": {"speculate": "mtp"},
}


class Run(NamedTuple):
    """The answer to one prompt."""

    answer: list[int]
    seconds: float  # from the answer's first token to its last
    work: Stats


def code_prompts(model: laguna_lab.Model) -> list[list[int]]:
    ids = model.prompt_ids(CODE)
    return [ids[:end] for end in np.linspace(40, min(len(ids), 640), PROMPTS, dtype=int)]


def answer(model: laguna_lab.Model, prompt: list[int], **options: Any) -> Run:
    model.forget()
    before, tokens = model.stats, model.generate(prompt, max_tokens=NEW_TOKENS, stop_ids=[], **options)
    first, began = next(tokens), time.perf_counter()
    ids = [first.id, *(token.id for token in tokens)]
    return Run(ids, time.perf_counter() - began, model.stats - before)


def compare(model: laguna_lab.Model, prompts: list[list[int]], sampling: dict[str, Any], rounds: int) -> None:
    """The ways take turns at each prompt, so that a slow spell of the machine falls on all of them."""
    runs: dict[str, list[Run]] = {way: [] for way in WAYS}
    random = np.random.default_rng(0)
    for seed, prompt in list(enumerate(prompts)) * (1 + rounds):  # the first round compiles, and warms the cache
        for way in random.permutation(list(WAYS)):
            runs[way].append(answer(model, prompt, seed=seed, **sampling, **WAYS[way]))
    plain, tokens = runs["plain"][len(prompts) :], len(prompts) * (NEW_TOKENS - 1)  # of a round

    def by_round(values: list[float]) -> np.ndarray:
        return np.reshape(values, (rounds, -1)).sum(axis=1)

    print(f"  {'':12}{'tokens/s':>9}{'tokens a pass':>15}{'accepted':>10}{'misses a token':>16}  speed to plain")
    for way, all_runs in runs.items():
        timed = all_runs[len(prompts) :]
        assert [run.answer for run in timed] == [run.answer for run in plain], f"{way} changed the output"
        seconds, plain_seconds = (by_round([run.seconds for run in each]) for each in (timed, plain))
        accepted = by_round([run.work.accepted_tokens for run in timed]).mean()
        drafted = by_round([run.work.drafted_tokens for run in timed]).mean()
        misses = by_round([run.work.misses for run in timed]).mean()
        print(
            f"  {way:12}{tokens / seconds.mean():9,.0f}{tokens / (tokens - accepted):15.2f}"
            f"{accepted / drafted if drafted else 0:10.0%}{misses / tokens:16.2f}  {ratio(plain_seconds, seconds)}"
        )


def costs(model: laguna_lab.Model, rounds: int, passes: int = 10) -> None:
    """The time of a pass with a draft, over that of a plain one. One text goes on, with each length in turn."""
    random, seconds = np.random.default_rng(0), np.zeros((1 + rounds, 1 + DEPTH))
    text = random.integers(model.vocab_size, size=64).tolist()
    for number, row in enumerate(seconds):
        for length in random.permutation(1 + DEPTH).tolist():
            options = {"speculate": "mtp", "mtp_tokens": length, "temperature": 1, "seed": number}
            tokens = model.generate(text, stop_ids=[], **options)
            text = text + [next(tokens).id for _ in range(2)]
            before, began = model.stats, time.perf_counter()
            text += [next(tokens).id for _ in range(passes)]
            work = model.stats - before
            row[length] = (time.perf_counter() - began) / (work.decode_tokens - work.accepted_tokens)
            del tokens  # which ends the answer
    print(f"A plain pass takes {seconds[1:, 0].mean():.3f} s")
    for length in range(1, 1 + DEPTH):
        print(f"With a draft of {length}: {ratio(seconds[1:, length], seconds[1:, 0])} times that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="nano-mtp")
    parser.add_argument("--expert-slots", type=int, default=24, help="of the small cache")
    parser.add_argument("--rounds", type=int, default=8, choices=range(2, 101), metavar="N")
    parser.add_argument("--quick", action="store_true", help="only the first of the four cases")
    parser.add_argument("--costs", action="store_true", help="only time the passes, within --ram")
    parser.add_argument("--ram")
    arguments = parser.parse_args()
    if arguments.costs:
        with laguna_lab.load(arguments.model, ram=arguments.ram, profile=False) as model:
            return costs(model, arguments.rounds)
    cases = [(slots, name) for slots in (None, arguments.expert_slots) for name in SAMPLING]
    for slots, name in cases[:1] if arguments.quick else cases:
        # Loaded anew, so that the adaptive draft length has learned nothing from the case before.
        with laguna_lab.load(arguments.model, expert_slots=slots, profile=False) as model:
            if not model.spec.mtp:
                parser.error(f"{model.name} has no MTP layer.")
            print(f"{model.name}, {name}, {slots or 'all'} experts cached")
            compare(model, code_prompts(model), SAMPLING[name], arguments.rounds)


if __name__ == "__main__":
    main()
