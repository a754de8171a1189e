"""Prompts to run a model on: the bundled ones, or a user's."""

import json
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laguna_lab.api import Model
from laguna_lab.errors import LagunaError, user_path, whole_number
from laguna_lab.system.text_files import read_json

BUNDLED = "train", "test", "long-train", "long-test"
RANDOM_PROMPT_TOKENS = 32

Prompts = str | os.PathLike[str] | Mapping[str, str] | Sequence[str]


class RecordedTurn(NamedTuple):
    """A prompt and the answer that a model gave, to be fed again."""

    topic: str
    tokens: list[int]  # the prompt, then the answer
    prompt_tokens: int


def read_prompts(source: Prompts) -> dict[str, str]:
    """Prompts by topic: from a bundled set's name, a JSON file that maps topics to prompts, such a dict, or a list."""
    if isinstance(source, str) and source.lower() in BUNDLED and not Path(source).exists():
        return json.loads((resources.files("laguna_lab.data") / "prompts.json").read_text("utf-8"))[source.lower()]
    if isinstance(source, str | os.PathLike):
        if " " in str(source) and not str(source).lower().endswith(".json") and not os.path.exists(source):
            raise LagunaError(f"{reprlib.repr(source)} is no file or bundled set. Give prompts themselves in a list.")
        prompts = read_json(user_path(source), unique_keys=True)
    elif isinstance(source, Mapping):
        prompts, source = {str(topic): prompt for topic, prompt in source.items()}, "prompts"
    elif isinstance(source, Sequence):
        prompts, source = {f"prompt {number}": prompt for number, prompt in enumerate(source, 1)}, "prompts"
    else:
        raise LagunaError(f"prompts is a list of texts, a dict of them or a file's name, not {reprlib.repr(source)}.")
    if not prompts:
        raise LagunaError(f"There are no prompts{'' if source == 'prompts' else f' in {source}'}.")
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise LagunaError(f'{source} must map topics to prompts, as in {{"poetry": "Write a sonnet."}}.')
    if empty := [topic for topic, prompt in prompts.items() if not prompt]:
        raise LagunaError(f"{source}: the prompt for {empty[0]!r:.60} is empty.")
    return prompts


def run_turn(model: Model, topic: str, prompt: str, new_tokens: int, seed: int) -> RecordedTurn:
    """Let the model answer, at temperature 0.8. Without a tokenizer it is fed random ids: its own would loop."""
    whole_number("new-tokens", new_tokens, 2)
    model.forget()
    if model.tokenizer is None:
        random = np.random.default_rng([whole_number("seed", seed, 0), *topic.encode(errors="replace")])
        ids = random.integers(model.vocab_size, size=RANDOM_PROMPT_TOKENS + new_tokens).tolist()
        turn = RecordedTurn(topic, ids, RANDOM_PROMPT_TOKENS)
        for _ in forced_logits(model, turn):
            pass
        return turn
    ids = model.prompt_ids(prompt)
    if model.template.exists:
        ids = model.tokenizer.encode(model.template.render([{"role": "user", "content": prompt}]), model.context)
    answer = [token.id for token in model.generate(ids, max_tokens=new_tokens, temperature=0.8, seed=seed)]
    return RecordedTurn(topic, ids + answer[:-1], len(ids))


def forced_logits(model: Model, turn: RecordedTurn) -> Iterator[np.ndarray]:
    """Prefill a turn's prompt with no prefix reuse, then decode its answer by teacher forcing."""
    model.forget()
    return model.forced_logits(turn.tokens[: turn.prompt_tokens], turn.tokens[turn.prompt_tokens :])
