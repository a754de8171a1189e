"""Decode with speculation and without, in turns, on a task of copying and on prose.

python benchmarks/speculation.py [--model granite] [--expert-slots N]
"""

import argparse
import statistics
from pathlib import Path

import laguna_lab

CODE = (Path(__file__).parents[1] / "notebooks" / "sample.txt").read_text("utf-8")
TASKS = {
    "copy and edit": "Rename the class Shelf to Library, and repeat the whole code with no other change.\n\n"
    f"```python\n{CODE[: CODE.index('    def find')]}```",
    "prose": "Write a short story about a lighthouse keeper and a storm.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="granite")
    parser.add_argument("--expert-slots", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with laguna_lab.load(arguments.model, expert_slots=arguments.expert_slots, profile=False) as model:
        for task, prompt in TASKS.items():
            ratios, texts, messages = [], set(), [{"role": "user", "content": prompt}]
            for number in range(arguments.rounds):
                works = {}
                for speculate in (True, False) if number % 2 else (False, True):
                    before = model.stats
                    events = model.chat(messages, max_tokens=200, temperature=0, speculate=speculate)
                    texts.add("".join(event.text for event in events))
                    works[speculate] = model.stats - before
                ratios.append(works[True].decode_tok_s / works[False].decode_tok_s)
            assert len(texts) == 1
            work = works[True]
            print(
                f"{task}: {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}); "
                f"of {work.decode_tokens} tokens, {work.accepted_tokens} came from {work.drafted_tokens} drafted"
            )


if __name__ == "__main__":
    main()
