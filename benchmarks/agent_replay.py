"""Replays a coding agent's conversations, and checks how much of each prompt is reused.

python benchmarks/agent_replay.py MODEL [--chat-template FILE] [--tokenizer FILE] [--ram SIZE] [--tokens N] [--no-cold]

The requests are made here, in the shape of Claude Code's: a system prompt that names the folder and the day, many
tools, and a loop of calls. A step must reuse every whole message that it shares with an earlier prompt, and all but
1,024 of the shared tokens. After the restart, which keeps what `serve` does by default, that holds for the tools and
the system prompt. Each step's logits must equal a cold run's.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import laguna_lab
from laguna_lab.backends.saved_prefixes import common_length
from laguna_lab.text.request import Chat
from laguna_lab.text.tokenizer import Tokenizer
from laguna_lab.weights.container.library import folder_for

WORDS = (Path(__file__).parents[1] / "tests/data/prose.txt").read_text("utf-8").split()
MOST_LOST = 1024
RESTART = "A restart, and a new conversation"

Message = dict[str, Any]


class Result(NamedTuple):
    """One step, in tokens."""

    step: str
    prompt: int
    shared: int  # with an earlier prompt
    required: int
    reused: int
    seconds: float  # to the first token
    kept_bytes: int  # snapshots, parked rows and idle states, afterwards
    is_exact: bool | None  # None if there was no cold run


def requests(tokenizer: Tokenizer, tokens: int) -> Iterator[tuple[str, Chat]]:
    """The steps. The first prompt has about `tokens` tokens."""
    chance = random.Random(0)

    def text(share: float) -> str:
        count = round(share * tokens)
        return tokenizer.decode(tokenizer.encode(" ".join(chance.choices(WORDS, k=count)))[:count]).strip()

    def tool(number: int) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
        return {
            "type": "function",
            "function": {"name": f"t{number}", "description": text(0.12), "parameters": parameters},
        }

    def said(role: str, content: str) -> Message:
        return {"role": role, "content": content}

    def call(share: float) -> list[Message]:
        calls = [{"id": "1", "function": {"name": "t0", "arguments": {"path": text(0.001)}}}]
        return [
            said("assistant", text(0.003)) | {"tool_calls": calls},
            said("tool", text(share)) | {"tool_call_id": "1"},
        ]

    tools, rules, more_rules, notes = [tool(number) for number in range(5)], text(0.2), text(0.05), text(0.1)

    def start(folder: str = "alpha", day: str = "Monday") -> list[Message]:
        system = f"{rules}\nThe folder is /{folder}.\n{more_rules}\nToday is {day}."
        return [said("system", system), said("user", f"{notes}\n{text(0.002)}")]

    def with_reminder(messages: list[Message]) -> list[Message]:
        return [*messages[:-1], messages[-1] | {"content": f"<status>{text(0.02)}</status>\n{messages[-1]['content']}"}]

    first = start()
    third = [*first, *call(0.01), *call(0.1)]
    fourth, other = [*third, *call(0.01)], start()
    steps = {
        "The first prompt": first,
        "A short tool result": third[:4],
        "A long tool result": third,
        "A new conversation": other,
        "The first again, with a reminder": with_reminder(fourth),
        "The reminder is left out": (fifth := [*fourth, *call(0.01)]),
        "The second again": [*other, *call(0.01)],
        "An earlier message is edited": [*third[:4], said("user", text(0.002))],
        "Compaction asks for a summary": [*fifth, said("user", text(0.03))],
        "It goes on from the summary": [first[0], said("user", f"{notes}\n{text(0.04)}")],
        "Another folder": start("beta"),
        "Another day": start(day="Tuesday"),
        RESTART: start(),
        "Another day, after the restart": start(day="Wednesday"),
    }
    return ((step, Chat(messages, tools)) for step, messages in steps.items())


def replay(load: Callable[..., laguna_lab.Model], tokens: int, cold: laguna_lab.Model | None) -> Iterator[Result]:
    earlier: list[tuple[Chat, list[int], int]] = []  # with the tokens of each that may be reused
    with ExitStack() as running:
        model = running.enter_context(load(system_prompt_cache="8GB"))
        for step, chat in list(requests(model.require_tokenizer(), tokens)):
            if step == RESTART:
                running.close()
                del model
                model = running.enter_context(load(system_prompt_cache="8GB"))
                earlier = [
                    (Chat(old.messages[:1], old.tools), ids, tokens_of(model, old, 1)) for old, ids, _ in earlier
                ]
            began = time.perf_counter()
            sequence = model.answer(turn := model.turn(chat), {"max_tokens": 4, "seed": 0}, with_logits=True)
            logits = next(answer := model.read(sequence)).logits
            seconds = time.perf_counter() - began
            list(answer)

            shared = max((min(common_length(ids, turn.ids), most) for _, ids, most in earlier), default=0)
            messages = max((same_messages(old, chat) for old, _, _ in earlier), default=0)
            required = max(shared - MOST_LOST, min(tokens_of(model, chat, messages), shared) if messages else 0)
            earlier.append((chat, turn.ids, len(turn.ids)))
            is_exact = None
            if cold:
                cold.forget()
                is_exact = np.array_equal(np.asarray(logits), next(cold.forced_logits(turn.ids)))
            reused = sequence.counts.reused_tokens
            yield Result(step, len(turn.ids), shared, required, reused, seconds, model.memory.idle_kv, is_exact)


def same_messages(a: Chat, b: Chat) -> int:
    return [*(x == y for x, y in zip(a.messages, b.messages, strict=False)), False].index(False)


def tokens_of(model: laguna_lab.Model, chat: Chat, messages: int) -> int:
    """How many tokens of a chat's prompt stay the same, if all but its first `messages` give way to a question."""
    return common_length(
        model.turn(chat).ids,
        model.turn(Chat([*chat.messages[:messages], {"role": "user", "content": "§"}], chat.tools)).ids,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chat-template", help="for a synthetic model, which has none")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json, for a synthetic model")
    parser.add_argument("--ram")
    parser.add_argument("--tokens", type=int, default=12_000, help="of the first prompt")
    parser.add_argument("--no-cold", action="store_true", help="do not compare logits, which takes a second model")
    given = parser.parse_args()
    folder, failed = folder_for(given.model), False

    def load(**options: Any) -> laguna_lab.Model:
        model = laguna_lab.load(folder, ram=given.ram, chat_template=given.chat_template, profile=False, **options)
        model.tokenizer = Tokenizer(given.tokenizer) if given.tokenizer else model.tokenizer
        return model

    with tempfile.TemporaryDirectory(dir=folder.parent) as saved:
        os.environ["LAGUNA_LAB_MODELS"] = saved  # so that no earlier run's files are found
        print("| Step | Prompt | Shared | Required | Reused | First token, s | Kept, GB | Logits |\n|" + "---|" * 8)
        for each in replay(load, given.tokens, None if given.no_cold else load()):
            counts = " | ".join(f"{count:,}" for count in (each.prompt, each.shared, each.required, each.reused))
            logits = {True: "equal", False: "DIFFER", None: "not compared"}[each.is_exact]
            print(
                f"| {each.step} | {counts} | {each.seconds:.1f} | {each.kept_bytes / 1e9:.2f} | {logits} |", flush=True
            )
            failed |= each.reused < each.required or each.is_exact is False
        print(f"\nOn the disk: {sum(path.stat().st_size for path in Path(saved).rglob('*.prefix')) / 1e9:.2f} GB")
    sys.exit("A step reused too little, or changed the logits." if failed else 0)


if __name__ == "__main__":
    main()
