"""A chat template's conventions, which no config states. Small conversations are rendered to find them."""

import re
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from . import calls
from .reasoning import CLOSE, EFFORT_LEVELS, OPEN, Padding

BREAK = "\n\n"  # between messages that are merged

ChatMessage = dict[str, Any]

_LAST, _THOUGHT = "LastWords", "SomeThought"  # texts that no template has of its own

# Orders of roles that some templates refuse, or drop a turn of.
_FIRST_SYSTEM = "system", "user"
_SECOND_SYSTEM = "system", "user", "assistant", "system", "user"
_TWO_USERS = "user", "user"
_NO_USER = "system", "assistant"
_ASSISTANT_FIRST = "assistant", "user"
_MERGED_IF_LOST = {"system": _SECOND_SYSTEM, "user": _TWO_USERS}


class Conventions:
    """How a template sets reasoning apart, how it ends an answer, and which efforts and orders of roles it accepts."""

    def __init__(self, render: Callable[..., str]) -> None:
        """`render(messages, **variables)` gives the prompt with thinking on, or "" if the template refuses it."""
        self._render, self._loses = render, cache(self._find_if_lost)

    @cached_property
    def padding(self) -> Padding:
        found = re.search(f"{OPEN}(\n*){_THOUGHT}(\n*){CLOSE}(\n*){_LAST}", self._with_reasoning)
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
        with_call = self._render([*_turns("user"), {"role": "assistant", "content": _LAST, "tool_calls": [call]}])
        before_calls = re.search(f"{_LAST}(\n*){calls.OPEN}", with_call)
        before_end = re.search(f"{_LAST}(\n*)", self._with_reasoning)
        return Padding(*(found.groups() if found else ()))._replace(
            before_calls=before_calls[1] if before_calls else "", before_end=before_end[1] if before_end else ""
        )

    @cached_property
    def efforts(self) -> dict[str, str]:
        """For each level of effort, the `reasoning_effort` to give the template: the next level up that it knows.

        Templates know few levels. They refuse the others, or take them for their highest: GLM's "low" would be "Max".
        """
        unknown = self._render(_turns("user"), reasoning_effort="unknown")
        prompts = {level: self._render(_turns("user"), reasoning_effort=level) for level in EFFORT_LEVELS}
        efforts, chosen = {}, next((level for level in reversed(EFFORT_LEVELS) if prompts[level]), "")
        for level, prompt in reversed(prompts.items()):
            if prompt and (prompt != unknown or re.search(rf"\b{level}\b", prompt, re.IGNORECASE)):
                chosen = level
            efforts[level] = chosen
        return efforts

    @cached_property
    def model_opens_reasoning(self) -> bool:
        """Does the template support reasoning, but leave it to the model to write <think>?"""
        return OPEN in self._with_reasoning and not self._with_reasoning.rstrip().endswith((OPEN, CLOSE))

    @cached_property
    def after_answer(self) -> list[str]:
        """The text after an answer, before a user's turn and before a tool's. Each begins with an end-of-turn token."""
        answered = [*_turns("user"), {"role": "assistant", "content": _LAST}]
        prompts = (self._render([*answered, *_turns(role)]) for role in ("user", "tool"))
        return [prompt.partition(_LAST)[2].lstrip() for prompt in prompts]

    def fitted(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """The same texts in the same order, in turns that the template accepts.

        A system message that it has no place for becomes the user's. Where roles must alternate, neighbours are merged.
        Where a user must speak first, or at all, an empty turn is added: a compacted history may have lost that turn.
        """
        fitted: list[ChatMessage] = []
        for message in messages:
            role, before = message["role"], fitted[-1]["role"] if fitted else None
            if role == "system" and self._loses(_FIRST_SYSTEM if before in (None, "system") else _SECOND_SYSTEM):
                role = "user"
            if role == before and role in _MERGED_IF_LOST and self._loses(_MERGED_IF_LOST[role]):
                texts = fitted.pop()["content"], message["content"]
                message = message | {"content": BREAK.join(filter(None, texts))}
            fitted.append(message | {"role": role})
        roles = [message["role"] for message in fitted]
        first = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
        if "user" not in roles[: first + 1] and self._loses(_ASSISTANT_FIRST if "user" in roles else _NO_USER):
            fitted.insert(first, {"role": "user", "content": ""})
        return fitted

    @cached_property
    def _with_reasoning(self) -> str:
        thought = dict.fromkeys(("reasoning", "reasoning_content"), _THOUGHT)
        return self._render([*_turns("user"), {"role": "assistant", "content": _LAST, **thought}])

    def _find_if_lost(self, roles: tuple[str, ...]) -> bool:
        """Does the template refuse these turns, or leave one out? False if it fails on a plain chat too."""
        return self._shows(_turns("user", "assistant", "user")) and not self._shows(_turns(*roles))

    def _shows(self, messages: list[ChatMessage]) -> bool:
        prompt = self._render(messages)
        return all(message["content"] in prompt for message in messages)


def _turns(*roles: str) -> list[ChatMessage]:
    return [{"role": role, "content": f"Turn{number}Words"} for number, role in enumerate(roles)]
