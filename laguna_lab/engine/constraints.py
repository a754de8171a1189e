"""Constrained decoding in a chat: a token budget for the reasoning, and a grammar for the answer."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.text.answer import AnswerParser
from laguna_lab.text.calls import CLOSE
from laguna_lab.text.grammar import SchemaError
from laguna_lab.text.tags import ARG, PARAMETER
from laguna_lab.text.tokenizer import Tokenizer


class Grammar:
    """Follows an answer through a grammar. llguidance computes the tokens that may come next."""

    def __init__(
        self, lark: str, tokenizer: Tokenizer, vocab_size: int, ends: frozenset[int], tags: tuple[str, ...] = ()
    ) -> None:
        """`ends` are the tokens that end an answer. Of the other added tokens, only `tags` are allowed."""
        import llguidance

        if not ends:
            raise LagunaError("This model has no token that ends an answer, so it cannot be held to a schema.")
        self._matcher = llguidance.LLMatcher(_vocabulary(tokenizer, vocab_size, min(ends), tags), lark, log_level=0)
        self._encode, self._ends, self._vocab_size = tokenizer.encode, np.array(sorted(ends)), vocab_size
        # The model may have written the line break before a value's closing tag, or not.
        syntaxes = [each for each in (ARG, PARAMETER) if each.value_end in tags]
        self._value_ends = [pad + each.value_end for each in syntaxes for pad in dict.fromkeys(("", each.pad))]
        self._string_ends, self._letter = [self._encode(end) for end in (*self._value_ends, '"')], self._encode("x")
        self.allowed()  # some errors in a schema show only at the first mask

    def allowed(self) -> np.ndarray:
        """The ids that may come next. End tokens are allowed inside a string too, where `string_end` replaces them."""
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self._matcher.is_error():
            why = self._matcher.get_error().splitlines()[0].replace("NoExtensionBias", "no value fits it")
            raise SchemaError(f"The schema cannot be enforced: {why[:200]}.")
        bits[self._ends] = self._matcher.is_accepting() or bool(self.string_end())
        return np.flatnonzero(bits[: self._vocab_size])

    def string_end(self) -> list[int]:
        """The tokens that close the open string, if any: a delimiter after which the grammar allows no letter."""
        fits, ends = self._matcher.validate_tokens, [] if self._matcher.is_accepting() else self._string_ends
        return next((end for end in ends if fits(end + self._letter) == len(end)), [])

    def closing_tokens(self) -> list[int]:
        """The tokens that close the innermost open value or call, or end the answer. Empty if none is allowed yet."""
        if self._matcher.is_accepting():
            return self._ends[:1].tolist()
        closings = (self._encode(closing) for closing in (*self._value_ends, "]", "}", CLOSE))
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
        """Would this text complete the answer?"""
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(self._encode(text)) and matcher.is_accepting()


class _Vocabulary:
    """Adapts a tokenizer for llguidance, which by default would forbid every added token in a grammar's text."""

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
    """Limits one turn. The reasoning is closed when its budget is spent, and the answer may have to follow a grammar.

    An end token that comes too early, inside the reasoning or a grammar's string, is replaced by the closing tokens.
    """

    def __init__(
        self,
        parser: AnswerParser,
        ends: frozenset[int],
        closing: Sequence[int],
        budget: int | None = None,
        grammar: Grammar | None = None,
        force_close_after: int | None = None,
    ) -> None:
        """`ends` are the tokens that end a turn, and `closing` is </think>.

        `force_close_after` is for a model that never learned to close a value. After that many tokens at which it
        could have, the value is closed for it; and its answer is ended as soon as the grammar allows.
        """
        self._parser, self._ends, self._closing, self._grammar = parser, ends, closing, grammar
        self._budget, self._force_close_after, self._chances_to_close = budget, force_close_after, 0
        self._forced, self._reasoning_tokens = deque[int](), 0

    def choose(self, sample: Callable[[np.ndarray | None], int]) -> int:
        """The next token. `sample` draws one from the given ids, or from all ids if given None."""
        parser, forced = self._parser, self._forced
        grammar = None if parser.thinking else self._grammar
        if parser.thinking and not forced and (parser.must_close or self._has_thought_enough()):
            forced.extend(self._closing)
        elif grammar and self._force_close_after and not forced and (closing := grammar.closing_tokens()):
            self._chances_to_close = (self._chances_to_close + 1) % self._force_close_after
            forced.extend(closing if closing[0] in self._ends or not self._chances_to_close else ())
        token = sample(np.array([forced[0]]) if forced else grammar.allowed() if grammar else None)
        if token in self._ends and not forced:
            forced.extend(grammar.string_end() if grammar else () if parser.may_end() else self._closing)
        token = forced.popleft() if forced else token
        if grammar:
            grammar.consume(token)
        elif parser.thinking:
            self._reasoning_tokens += 1
        return token

    def _has_thought_enough(self) -> bool:
        """The budget lets the model finish a call that it has begun. The chat's ceiling does not."""
        limits = self._parser.max_thinking, None if self._parser.in_call else self._budget
        return any(limit is not None and self._reasoning_tokens >= limit for limit in limits)
