"""Puts reasoning back into a history that lost it. Many clients drop it, and Laguna then stops thinking."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from .messages import calls_of

MOST_CHARACTERS = 2_000_000

Messages = Sequence[dict[str, Any]]  # as `clean_messages` gives them


class RememberedReasoning:
    """An LRU cache of the reasoning behind recent answers, for clients that send a history back without it.

    The key is the whole conversation up to the answer, so reasoning never appears in another conversation.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[bytes, str] = OrderedDict()
        self._characters, self._lock = 0, threading.Lock()

    def keep(self, messages: Messages, reasoning: str) -> None:
        """`messages` end with the answer."""
        *_, key = _keys(messages)
        with self._lock:
            self._characters += len(reasoning) - len(self._kept.pop(key, ""))
            self._kept[key] = reasoning
            while self._kept and (self._characters > MOST_CHARACTERS or len(self._kept) > 10_000):
                self._characters -= len(self._kept.popitem(last=False)[1])

    def put_back(self, messages: Messages) -> list[dict[str, Any]]:
        whole = []
        with self._lock:
            for message, key in zip(messages, _keys(messages), strict=True):
                if key in self._kept and not message.get("reasoning"):
                    self._kept.move_to_end(key)
                    message = message | dict.fromkeys(("reasoning", "reasoning_content"), self._kept[key])
                whole.append(message)
        return whole


def _keys(messages: Messages) -> Iterator[bytes]:
    """A hash of each prefix of the conversation. It ignores outer spaces and call ids, which clients change."""
    digest = hashlib.sha256()
    for message in messages:
        calls = [[name, sorted(map(repr, arguments.items()))] for name, arguments in calls_of(message)]
        digest.update(json.dumps([message["role"], message["content"].strip(), calls]).encode())
        yield digest.digest()
