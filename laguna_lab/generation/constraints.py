"""Ways to limit what a model may say next."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..errors import LagunaError
from ..text.reasoning import ReasoningParser
from ..text.tokenizer import Tokenizer


class Rule(Protocol):
    """A limit on the tokens of a text, which follows that text as it grows."""

    def allowed(self) -> np.ndarray | None:
        """The ids that may come next, or None for all."""

    def consume(self, token: int) -> None: ...


class Opening:
    """A rule that the text must begin in one of these ways, and is free after that."""

    def __init__(self, ways: Sequence[Sequence[int]]) -> None:
        self._ways = list(ways)

    def allowed(self) -> np.ndarray | None:
        return np.unique([way[0] for way in self._ways]) if self._ways and all(self._ways) else None

    def consume(self, token: int) -> None:
        self._ways = [way[1:] for way in self._ways if way and way[0] == token]


class JsonSchema:
    """A rule that the text must be JSON that fits a schema, and then end."""

    def __init__(self, schema: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int, ends: frozenset[int]) -> None:
        import llguidance

        if not ends:
            raise LagunaError("This model has no token that ends an answer, so it cannot be held to a schema.")
        # Bounded white space, or a model can pad an answer for ever.
        style = {"whitespace_pattern": r"[ \n]{1,24}"}
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=style)  # type: ignore[arg-type]
            self._matcher = llguidance.LLMatcher(_vocabulary(tokenizer, vocab_size, min(ends)), grammar, log_level=0)
        except ValueError as error:
            raise LagunaError(f"The schema cannot be enforced: {error}") from error
        self._ends, self._vocab_size = np.array(sorted(ends)), vocab_size
        self._check()

    def allowed(self) -> np.ndarray | None:
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        bits[self._ends] = self._matcher.is_accepting()
        return np.flatnonzero(bits[: self._vocab_size])

    def consume(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise LagunaError(f"The schema cannot be enforced: {self._matcher.get_error().splitlines()[0]}")


@functools.lru_cache(maxsize=1)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int, end: int) -> Any:
    import llguidance

    return llguidance.LLTokenizer(tokenizer.to_json(), n_vocab=vocab_size, eos_token=end)


class Constraints:
    """What a turn may say. Its reasoning is free until its budget is spent, and its answer follows a rule."""

    def __init__(
        self, prompt: str = "", budget: int | None = None, closing: Sequence[int] = (), answer: Rule | None = None
    ) -> None:
        self._parser, self._left = ReasoningParser(prompt), budget
        self._closing, self._answer = Opening([closing]), answer

    def allowed(self) -> np.ndarray | None:
        return rule.allowed() if (rule := self._rule()) else None

    def consume(self, token: int, text: str) -> None:
        if rule := self._rule():
            rule.consume(token)
        elif self._left and self._parser.thinking:
            self._left -= 1
        self._parser.add(text)

    def _rule(self) -> Rule | None:
        return self._answer if not self._parser.thinking else self._closing if self._left == 0 else None
