"""The answers that the model is working on, in chats and for the API, and what the status line says of them."""

from typing import NamedTuple, Protocol

from .markup import counted


class Progress(Protocol):
    """How far an answer has come: a chat's `Answering`, or the server's `Answer`."""

    prompt_tokens: int
    tokens: int  # written so far. There are none during the prefill


class Activity(NamedTuple):
    """The answers at one moment."""

    chats: list[Progress]
    requests: list[Progress]  # of the API
    waiting: int  # further requests

    @property
    def running(self) -> list[Progress]:
        return self.chats + self.requests

    @property
    def source(self) -> str:
        """Whose experts the live map shows, if they may be those of an API request."""
        return ("a chat or an API request" if self.chats else "an API request") if self.requests else ""

    @property
    def summary(self) -> str:
        """Of the API's requests alone. Every visitor sees it, so it holds none of their text."""
        parts = [
            f"writing, {counted(each.tokens, 'token')} so far"
            if each.tokens
            else f"reading a prompt of {counted(each.prompt_tokens, 'token')}"
            for each in self.requests
        ]
        parts += [f"{self.waiting} waiting"] if self.waiting else []
        count = len(self.requests) + self.waiting
        return f"{counted(count, 'API request')}: {' · '.join(parts)}" if count else ""
