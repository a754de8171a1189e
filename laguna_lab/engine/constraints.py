"""What a model may say next in a chat: a budget for its reasoning, and a grammar for its answer."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.text.answer import AnswerParser
from laguna_lab.text.calls import CLOSE
from laguna_lab.text.grammar import SchemaError
from laguna_lab.text.tagged_calls import VALUE_END
from laguna_lab.text.tokenizer import Tokenizer


class Grammar:
    """An answer's place in a grammar, which llguidance turns into the tokens that may come next."""

    def __init__(
        self, lark: str, tokenizer: Tokenizer, vocab_size: int, ends: frozenset[int], tags: tuple[str, ...] = ()
    ) -> None:
        """`ends` are the tokens that end an answer. Of the other added tokens, only `tags` can be said."""
        import llguidance

        if not ends:
            raise LagunaError("This model has no token that ends an answer, so it cannot be held to a schema.")
        self._matcher = llguidance.LLMatcher(_vocabulary(tokenizer, vocab_size, min(ends), tags), lark, log_level=0)
        self._encode, self._ends, self._vocab_size = tokenizer.encode, np.array(sorted(ends)), vocab_size
        self._string_ends, self._letter = [self._encode(end) for end in (VALUE_END, '"')], self._encode("x")
        self.allowed()  # some faults show only now

    def allowed(self) -> np.ndarray:
        """The ids that may come next. An end may come inside a string too: `string_end` then takes its place."""
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self._matcher.is_error():
            why = self._matcher.get_error().splitlines()[0].replace("NoExtensionBias", "no value fits it")
            raise SchemaError(f"The schema cannot be enforced: {why[:200]}.")
        bits[self._ends] = self._matcher.is_accepting() or bool(self.string_end())
        return np.flatnonzero(bits[: self._vocab_size])

    def string_end(self) -> list[int]:
        """The tokens that close the string that is open, if one is. They are those after which no letter can follow."""
        fits, ends = self._matcher.validate_tokens, [] if self._matcher.is_accepting() else self._string_ends
        return next((end for end in ends if fits(end + self._letter) == len(end)), [])

    def way_out(self) -> list[int]:
        """The tokens that close the innermost thing that is open, or end the answer. Empty, if none can yet."""
        if self._matcher.is_accepting():
            return self._ends[:1].tolist()
        closings = (self._encode(closing) for closing in (VALUE_END, "]", "}", CLOSE))
        return self.string_end() or next(
            (ids for ids in closings if self._matcher.validate_tokens(ids) == len(ids)), []
        )

    def consume(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)

    def begin_with(self, text: str) -> None:
        if not self._matcher.consume_tokens(self._encode(text)):
            raise LagunaError("The message to continue does not begin as the schema or tool_choice demands.")

    def allows(self, text: str) -> bool:
        """Could this text be all of the rest?"""
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(self._encode(text)) and matcher.is_accepting()


class _Vocabulary:
    """A tokenizer as llguidance reads it. Left to itself, it would keep every added token out of a grammar's text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end: int, tags: tuple[str, ...]) -> None:
        self.tokens = (tokenizer.token_bytes + [b""] * vocab_size)[:vocab_size]
        added = tokenizer.added_tokens.items()
        self.special_token_ids = [i for i, text in added if i < vocab_size and text.strip() and text not in tags]
        self.eos_token_id, self._tokenizer = end, tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)


@functools.lru_cache(maxsize=1)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int, end: int, tags: tuple[str, ...]) -> Any:
    import llguidance

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, end, tags)))


class Constraints:
    """The limits on a turn. Its reasoning is free until its budget is spent, and its answer may follow a grammar.

    A model that ends its turn too early, inside its reasoning or inside a grammar's string, closes that instead.
    """

    def __init__(
        self,
        parser: AnswerParser,
        ends: frozenset[int],
        closing: Sequence[int],
        budget: int | None = None,
        grammar: Grammar | None = None,
        patience: int | None = None,
    ) -> None:
        """`ends` are the tokens that end a turn, and `closing` is </think>.

        `patience` is for a model that never learned to close what it opens: it may pass up that many chances to,
        and ends its answer as soon as it can.
        """
        self._parser, self._ends, self._closing, self._left, self._grammar = parser, ends, closing, budget, grammar
        self._forced, self._patience, self._passed_up = deque[int](), patience, 0

    def choose(self, sample: Callable[[np.ndarray | None], int]) -> int:
        """The next token. `sample` draws one from the ids that it is given, or from all."""
        parser, forced = self._parser, self._forced
        grammar = None if parser.thinking else self._grammar
        if parser.thinking and not forced and (parser.must_close or (self._left == 0 and not parser.in_call)):
            forced.extend(self._closing)
        elif grammar and self._patience and not forced and (way_out := grammar.way_out()):
            self._passed_up = (self._passed_up + 1) % self._patience
            forced.extend(way_out if way_out[0] in self._ends or not self._passed_up else ())
        token = sample(np.array([forced[0]]) if forced else grammar.allowed() if grammar else None)
        if token in self._ends and not forced:
            forced.extend(grammar.string_end() if grammar else () if parser.may_end() else self._closing)
        token = forced.popleft() if forced else token
        if grammar:
            grammar.consume(token)
        elif self._left and parser.thinking:
            self._left -= 1
        return token
