"""Prompts to run a model on: the bundled ones, or a user's."""

import json
import os
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laguna_lab.api import Model
from laguna_lab.errors import LagunaError, user_path, whole_number
from laguna_lab.system.text_files import read_json

BUNDLED = "train", "test", "long-train", "long-test"
RANDOM_PROMPT_TOKENS = 32


class RecordedTurn(NamedTuple):
    """A prompt and the answer that a model gave, to be fed again."""

    topic: str
    tokens: list[int]  # the prompt, then the answer
    prompt_tokens: int


def read_prompts(source: str | os.PathLike[str]) -> dict[str, str]:
    """A bundled set, or a JSON file that maps each topic to a prompt."""
    if isinstance(source, str) and source.lower() in BUNDLED and not Path(source).exists():
        return json.loads((resources.files("laguna_lab.data") / "prompts.json").read_text("utf-8"))[source.lower()]
    prompts = read_json(user_path(source), unique_keys=True)
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts.values()):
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
