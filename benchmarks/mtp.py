"""MTP's acceptance by depth, its tokens a pass, and its speed beside plain decoding, in turns. Intervals are 95%.

python benchmarks/mtp.py [--model nano-mtp] [--expert-slots 24] [--rounds 8]
python benchmarks/mtp.py --model SYNTHETIC --ram 8GB --costs

The prompts are stretches of code that neither nano nor its MTP layer has seen. Answers are short, since greedy nano
soon repeats itself, which is easy to foresee. Random weights can tell nothing of acceptance, but `--costs` times their
passes: a draft pays if a pass gives more tokens than its cost.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest import mock

import numpy as np

import laguna_lab
from laguna_lab.lab.intervals import confidence_interval
from laguna_lab.stats import Stats

CODE = (Path(__file__).parents[1] / "notebooks" / "sample.txt").read_text("utf-8")
PROMPTS, NEW_TOKENS, DEPTH = 12, 48, 4
SAMPLING: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.7, "top_k": 20}}
WAYS: dict[str, dict[str, Any]] = {
    "plain": {"speculate": False},
    **{f"drafts of {length}": {"speculate": "mtp", "mtp_tokens": length} for length in range(1, DEPTH + 1)},
    "adaptive": {"speculate": "mtp"},
}


class Run(NamedTuple):
    """The answers to all prompts."""

    answers: list[list[int]]
    seconds: float  # from each answer's first token to its last
    work: Stats


def answer(model: laguna_lab.Model, prompts: list[list[int]], **options: Any) -> Run:
    before, answers, seconds = model.stats, [], 0.0
    for number, prompt in enumerate(prompts):
        model.forget()
        tokens = model.generate(prompt, max_tokens=NEW_TOKENS, stop_ids=[], seed=number, **options)
        first, began = next(tokens), time.perf_counter()
        answers.append([first.id, *(token.id for token in tokens)])
        seconds += time.perf_counter() - began
    return Run(answers, seconds, model.stats - before)


def acceptance(model: laguna_lab.Model, prompts: list[list[int]], sampling: dict[str, Any]) -> str:
    """How often a draft's token is right, given that all before it were."""
    mtp = cast(Any, model.engine.scheduler.backend).mtp
    tried, right, drafts, own = np.zeros(DEPTH, int), np.zeros(DEPTH, int), dict[int, list[int]](), mtp.draft

    def draft(state: Any, token: int, count: int) -> list[int]:
        drafts[state.length + 1] = own(state, token, count)
        return drafts[state.length + 1]

    with mock.patch.object(mtp, "draft", draft):
        for number, prompt in enumerate(prompts):
            drafts.clear()
            options = {"max_tokens": NEW_TOKENS, "stop_ids": [], "seed": number, **sampling}
            text = prompt + [token.id for token in model.generate(prompt, speculate="mtp", mtp_tokens=DEPTH, **options)]
            for start, guesses in drafts.items():
                for depth, (guess, token) in enumerate(zip(guesses, text[start:], strict=False)):
                    tried[depth] += 1
                    if guess != token:
                        break
                    right[depth] += 1
    return ", ".join(f"{hits / max(count, 1):.0%} of {count}" for hits, count in zip(right, tried, strict=True))


def compare(model: laguna_lab.Model, prompts: list[list[int]], sampling: dict[str, Any], rounds: int) -> None:
    runs: dict[str, list[Run]] = {way: [] for way in WAYS}
    for number in range(1 + rounds):  # the first compiles, and warms the cache
        for way in np.random.default_rng(number).permutation(list(WAYS)):
            runs[way] += [answer(model, prompts, **sampling, **WAYS[way])]
    tokens, plain = len(prompts) * (NEW_TOKENS - 1), np.array([run.seconds for run in runs["plain"][1:]])
    print(f"  {'':12}{'tokens/s':>9}{'tokens a pass':>15}{'drafted a pass':>16}{'misses a token':>16}  speed to plain")
    for way, (_, *timed) in runs.items():
        assert all(run.answers == runs["plain"][0].answers for run in timed), f"{way} changed the output"
        seconds = np.array([run.seconds for run in timed])
        ratio, low, high = np.exp(confidence_interval(np.log(plain / seconds)))
        passes = tokens - np.mean([run.work.accepted_tokens for run in timed])
        drafted = np.mean([run.work.drafted_tokens for run in timed])
        misses = np.mean([run.work.misses for run in timed])
        print(
            f"  {way:12}{tokens / seconds.mean():9,.0f}{tokens / passes:15.2f}{drafted / passes:16.2f}"
            f"{misses / tokens:16.2f}  {ratio:.2f} ({low:.2f}-{high:.2f})"
        )


def costs(model: laguna_lab.Model, rounds: int, passes: int = 10) -> None:
    """The time of a pass with a draft, over that of a plain one. One text goes on, with each length in turn."""
    random, seconds = np.random.default_rng(0), np.zeros((1 + rounds, DEPTH))
    text = random.integers(model.vocab_size, size=64).tolist()
    for number, row in enumerate(seconds):
        for length in random.permutation(DEPTH).tolist():
            options = {"speculate": "mtp", "mtp_tokens": length, "temperature": 1, "seed": number}
            tokens = model.generate(text, stop_ids=[], **options)
            text = text + [next(tokens).id for _ in range(2)]
            before, began = model.stats, time.perf_counter()
            text += [next(tokens).id for _ in range(passes)]
            work = model.stats - before
            row[length] = (time.perf_counter() - began) / (work.decode_tokens - work.accepted_tokens)
            del tokens  # which ends the answer
    print(f"A plain pass takes {seconds[1:, 0].mean():.3f} s")
    for length in range(1, DEPTH):
        ratio, low, high = np.exp(confidence_interval(np.log(seconds[1:, length] / seconds[1:, 0])))
        print(f"With a draft of {length}: {ratio:.2f} ({low:.2f}-{high:.2f}) times that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="nano-mtp")
    parser.add_argument("--expert-slots", type=int, default=24, help="of the small cache")
    parser.add_argument("--rounds", type=int, default=8, choices=range(2, 101), metavar="N")
    parser.add_argument("--costs", action="store_true", help="only time the passes, within --ram")
    parser.add_argument("--ram")
    arguments = parser.parse_args()
    if arguments.costs:
        with laguna_lab.load(arguments.model, ram=arguments.ram, profile=False) as model:
            return costs(model, arguments.rounds)
    for slots in None, arguments.expert_slots:
        for name, sampling in SAMPLING.items():
            # Loaded anew, so that the adaptive length brings nothing along from the case before.
            with laguna_lab.load(arguments.model, expert_slots=slots, profile=False) as model:
                if not model.spec.mtp:
                    parser.error(f"{model.name} has no MTP layer.")
                ids = model.prompt_ids(CODE)
                prompts = [ids[:end] for end in np.linspace(40, min(len(ids), 640), PROMPTS, dtype=int)]
                print(f"{model.name}, {name}, {slots or 'all'} experts in memory")
                if slots is None:
                    print(f"  Accepted, by depth: {acceptance(model, prompts, sampling)}")
                compare(model, prompts, sampling, arguments.rounds)


if __name__ == "__main__":
    main()
