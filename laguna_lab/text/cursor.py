"""Parsing text that is still arriving. A parser is a generator, which yields when it has to wait for more."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from .streaming import possible_start

T = TypeVar("T")
Parsing = Generator[None, None, T]  # call it with `yield from`, to get a T

_SPACE = re.compile(r"\s*")


class Cursor:
    """A parser's position in a stream of text.

    Each method waits until its result is certain, so a parser cannot tell where the stream was cut into pieces. And
    the cursor never moves back, so parsing takes linear time.
    """

    def __init__(self) -> None:
        self.ended = False  # no more will arrive
        self.record: list[str] | None = None  # while this is a list, consumed text is appended to it
        self._text, self._at = "", 0

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def add(self, piece: str) -> None:
        self._text, self._at = self.unread + piece, 0

    def at_end(self) -> Parsing[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def peek(self, *words: str) -> Parsing[str]:
        """Which of these words comes next, or "" if none does."""
        while True:
            if found := next((word for word in words if self._text.startswith(word, self._at)), ""):
                return found
            left = len(self._text) - self._at
            if self.ended or not any(left < len(word) and word.startswith(self.unread) for word in words):
                return ""
            yield

    def accept(self, *words: str) -> Parsing[str]:
        """As `peek`, and move past the word."""
        return self._take(len((yield from self.peek(*words))))

    def character(self) -> Parsing[str]:
        return "" if (yield from self.at_end()) else self._take(1)

    def span(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Move past a run of characters, and return it. `pattern` is of the form [...]*."""
        parts = []
        while True:
            match = pattern.match(self._text, self._at)
            parts.append(self._take(match.end() - self._at if match else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def space(self) -> Parsing[str]:
        return self.span(_SPACE)

    def until(self, markers: Sequence[str], passed: Callable[[str], object]) -> Parsing[str]:
        """Move up to the first marker, and return it, or "" at the end. `passed` gets the text before the marker."""
        while True:
            if match := _any_of(tuple(markers)).search(self._text, self._at):
                end = match.start()
            else:
                end = len(self._text) if self.ended else possible_start(self._text, markers, self._at)
            if end > self._at:
                passed(self._take(end - self._at))
            if match or self.ended:
                return match[0] if match else ""
            yield

    def _take(self, length: int) -> str:
        taken, self._at = self._text[self._at : self._at + length], self._at + length
        if self.record is not None:
            self.record.append(taken)
        return taken


@functools.lru_cache(64)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
