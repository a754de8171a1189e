"""Exact against fast on generated answers: how often they loop, and whether JSON and tool calls stay valid.

python benchmarks/long_answers.py [--model granite] [--expert-slots 288] [--seeds 1] [--answers FILE]

KL scores one token at a time on a given text, so it cannot show an answer that drifts. Here each side writes its own
answers to the same prompts, with the same seeds, and with no grammar to keep them valid. The tool calls are then
asked for again "as served": with the grammar that fast mode adds.
"""

import argparse
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from long_answer_prompts import DOCUMENTS, ESSAYS, REQUESTS, TOOLS, Strict
from pydantic import ValidationError

import laguna_lab
from laguna_lab.text.events import ToolCall
from laguna_lab.text.request import Chat

LOOP_REPEATS, LOOP_TOKENS = 3, 48
Z = 1.96  # for 95% intervals


class Answer(NamedTuple):
    prompt: str
    seed: int
    pieces: list[str]  # each token's text
    checks: dict[str, bool]


def loops(pieces: Sequence[str]) -> bool:
    """Does a block of tokens repeat back to back, LOOP_REPEATS times or more, over LOOP_TOKENS tokens or more?

    All digits count as equal, so a numbered list of one sentence is a loop.
    """
    tokens = np.array([re.sub(r"\d", "0", piece) for piece in pieces])
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        differs = np.flatnonzero(tokens[period:] != tokens[:-period])
        longest_match = np.diff([-1, *differs, len(tokens) - period]).max() - 1
        if period + longest_match >= max(LOOP_REPEATS * period, LOOP_TOKENS):
            return True
    return False


def check_json(text: str, schema: type[Strict]) -> dict[str, bool]:
    """The JSON is the first Markdown code block, or else the whole answer."""
    document = fenced[1] if (fenced := re.search(r"```\w*\n(.*?)```", text, re.DOTALL)) else text
    try:
        json.loads(document)
    except ValueError:
        return {"JSON parses": False, "JSON fits its schema": False}
    return {"JSON parses": True, "JSON fits its schema": _fits(document, schema)}


def check_calls(calls: Sequence[ToolCall], tool: type[Strict]) -> dict[str, bool]:
    right = [call.name == tool.__name__ and _fits(json.dumps(call.arguments), tool) for call in calls]
    return {"A tool call parses": bool(calls), "The right tool, with valid arguments": bool(calls) and all(right)}


def _fits(document: str, schema: type[Strict]) -> bool:
    try:
        schema.model_validate_json(document)
    except ValidationError:
        return False
    return True


def answers(model: laguna_lab.Model, args: argparse.Namespace) -> Iterator[Answer]:
    def ask(
        prompt: str, seed: int, with_tools: bool = False, raw: bool = True
    ) -> tuple[list[str], str, list[ToolCall]]:
        turn = model.turn(Chat([{"role": "user", "content": prompt}], TOOLS if with_tools else None))
        if raw:
            turn.chat = replace(turn.chat, whole_calls=False)
        options = {"max_tokens": args.new_tokens, "temperature": args.temperature, "seed": seed}
        tokens = list(model.read(model.answer(turn, options)))
        events, tokenizer = list(turn.events(tokens)), model.require_tokenizer()
        text = "".join(event.text for event in events if event.kind == "text")
        calls = [event.tool_call for event in events if event.tool_call]
        return [tokenizer.decode([token.id]) for token in tokens], text, calls

    for seed in range(args.seeds):
        for prompt in ESSAYS[: args.prompts]:
            pieces, _, _ = ask(prompt, seed)
            yield Answer(prompt, seed, pieces, {"A long answer loops": loops(pieces)})
        for prompt, schema in DOCUMENTS[: args.prompts]:
            pieces, text, _ = ask(prompt, seed)
            yield Answer(prompt, seed, pieces, check_json(text, schema))
        for prompt, tool in REQUESTS[: args.prompts]:
            pieces, _, calls = ask(prompt, seed, with_tools=True)
            yield Answer(prompt, seed, pieces, check_calls(calls, tool))
        for prompt, tool in REQUESTS[: args.prompts]:
            pieces, _, calls = ask(prompt, seed, with_tools=True, raw=False)
            yield Answer(
                prompt, seed, pieces, {f"{key}, as served": ok for key, ok in check_calls(calls, tool).items()}
            )


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    """The 95% interval of a share. Unlike the normal one, it has a width when the count is 0."""
    middle, margin = count + Z**2 / 2, Z * math.sqrt(count * (total - count) / total + Z**2 / 4)
    return max(middle - margin, 0) / (total + Z**2), (middle + margin) / (total + Z**2)


def mcnemar_p(only_exact: int, only_fast: int) -> float:
    """The chance of a split at least this uneven, if a pair that differs is as likely to go either way."""
    pairs = only_exact + only_fast
    return min(2 * sum(math.comb(pairs, k) for k in range(min(only_exact, only_fast) + 1)) / (1 << pairs), 1.0)


def table(exact: Sequence[Answer], fast: Sequence[Answer]) -> Iterator[str]:
    def share(outcomes: list[bool]) -> str:
        low, high = wilson_interval(sum(outcomes), len(outcomes))
        return f"{sum(outcomes)} of {len(outcomes)} ({low:.0%}-{high:.0%})"

    yield "| | Exact (95%) | Fast (95%) | Only exact | Only fast | p, by McNemar |\n|---|---|---|---|---|---|"
    for check in dict.fromkeys(name for answer in exact for name in answer.checks):
        ours, theirs = ([each.checks[check] for each in side if check in each.checks] for side in (exact, fast))
        pairs = list(zip(ours, theirs, strict=True))
        only = pairs.count((True, False)), pairs.count((False, True))
        yield f"| {check} | {share(ours)} | {share(theirs)} | {only[0]} | {only[1]} | {mcnemar_p(*only):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="granite")
    parser.add_argument("--expert-slots", type=int, default=288)
    parser.add_argument("--seeds", type=int, default=1, choices=range(1, 101), metavar="N", help="answers to a prompt")
    parser.add_argument("--prompts", type=int, help="only so many of each kind")
    parser.add_argument("--new-tokens", type=int, default=450)
    parser.add_argument("--temperature", type=float, default=0.3, help="low, since that is where models loop")
    parser.add_argument("--answers", type=Path, help="write every answer to this JSON file")
    args = parser.parse_args()
    sides = {}
    for side in ("exact", "fast"):
        with laguna_lab.load(args.model, fast=side == "fast", expert_slots=args.expert_slots, profile=False) as model:
            sides[side] = list(answers(model, args))
            tokens, settings = sum(len(each.pieces) for each in sides[side]), ", ".join(model.lossy_settings)
            print(f"{settings or side}: {tokens:,} tokens, {model.stats.hit_rate:.0%} hits", flush=True)
    print(*table(sides["exact"], sides["fast"]), sep="\n")
    if args.seeds > 1:
        print("The intervals take answers to one prompt as independent, so they are somewhat too narrow.")
    if args.answers:
        written = {
            side: [{"prompt": a.prompt, "seed": a.seed, "answer": "".join(a.pieces), **a.checks} for a in each]
            for side, each in sides.items()
        }
        args.answers.write_text(json.dumps(written, indent=1, ensure_ascii=False), "utf-8")


if __name__ == "__main__":
    main()
