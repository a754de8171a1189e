"""A checkpoint's tokenizer.json."""

import json
import re
import secrets
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import tokenizers

from laguna_lab.errors import ContextError, LagunaError
from laguna_lab.system.text_files import read_text

WINDOW = 1 << 15  # characters that are tokenized at once. The library needs some 200 bytes for each, and holds the GIL
OVERLAP = 64  # tokens at a window's end, which the text after it may change


def check_text(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = f"U+{ord(text[error.start]):04X} at character {error.start}"
        raise LagunaError(f"{name} holds a lone surrogate ({where}), which is not valid text. Remove it.") from None


class TokenEscaper:
    """An escape for control tokens, such as </assistant>, that a user or a tool has written as text.

    They pass through the chat template under random names that no text can foresee. `Tokenizer.encode_escaped` then
    encodes them as ordinary text, so that a message cannot end its own turn.
    """

    def __init__(self, added: re.Pattern[str]) -> None:
        self._added, self._mark = added, secrets.token_hex(8)

    def escape(self, text: str) -> str:
        return self._added.sub(lambda match: f"{self._mark}{match[0].encode().hex()}z", text)

    def unescape(self, text: str) -> str:
        return re.sub(f"{self._mark}([0-9a-f]+)z", lambda match: bytes.fromhex(match[1]).decode(), text)


class Tokenizer:
    """A model's tokenizer: text to token ids and back, with no truncation or padding."""

    def __init__(self, path: Path) -> None:
        source = read_text(path)
        try:
            self.library = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise LagunaError(f"{path} is not a valid tokenizer: {error}.") from error
        self.library.no_truncation()  # a saved tokenizer may ask for either
        self.library.no_padding()
        sample = self.library.encode("a")
        self.start_ids = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]  # the BOS that it adds, if any

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Exactly the tokens of `text`. Text far over `limit` tokens is refused without tokenizing all of it."""
        return list(self.encode_lazily(text, limit))

    def encode_lazily(self, text: str, limit: int | None = None) -> Iterator[int]:
        """The same tokens. The text is read only as far as they are asked for."""
        check_text("The text", text)
        return (token for token, _, _ in _tokens(self.library, text, limit))

    def token_offsets(self, text: str) -> Iterator[int]:
        """Where each token of `encode(text)` starts, in characters."""
        previous_end = 0
        for _, start, end in _tokens(self.library, text):
            yield min(start, previous_end)  # the library may leave a leading space out of a token's range
            previous_end = end

    def escaper(self) -> TokenEscaper:
        return TokenEscaper(self._added)

    def encode_escaped(self, text: str, escaper: TokenEscaper, limit: int) -> tuple[list[int], Sequence[int]]:
        """As `encode`, but what `escaper` escaped is encoded as ordinary text.

        Also returns where each token ends, in characters of the unescaped text.
        """
        check_text("The text", plain := escaper.unescape(text))
        ids, ends = _ids_and_ends(_tokens(self.library, plain, limit))
        return (ids, ends) if plain == text else _ids_and_ends(self._escaped_tokens(text, escaper))

    def _escaped_tokens(self, text: str, escaper: TokenEscaper) -> Iterator[tuple[int, int, int]]:
        """The template's own added tokens, and all between them as ordinary text."""
        start, at, added = 0, 0, self.added_tokens  # `start` counts the escaped text, and `at` the unescaped
        markers = (each for each in _tokens(self.library, text) if each[0] in added)
        for marker, first, end in chain(markers, [(-1, len(text), len(text))]):
            between = escaper.unescape(text[start:first])
            yield from ((token, at + a, at + b) for token, a, b in _tokens(self._plain, between))
            start, at = end, at + len(between) + end - first
            if marker >= 0:
                yield marker, at - (end - first), at

    @cached_property
    def _added(self) -> re.Pattern[str]:
        """Matches added tokens, also those not marked special, like Laguna's <assistant>, but not runs of spaces."""
        added = self.added_tokens.values()
        return re.compile("|".join(map(re.escape, sorted(filter(str.strip, added), key=len, reverse=True))) or "(?!)")

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.to_json()) | {"added_tokens": []}))

    def with_start(self, ids: list[int]) -> list[int]:
        """Begin with BOS, once, if the model wants one."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.library.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """Each token's bytes, by id. A token may hold a part of a character, which `decode` cannot give."""
        from llguidance import LLTokenizer

        vocabulary = LLTokenizer(self.to_json(), eos_token=0, slices=[])
        return [vocabulary.decode_bytes([token]) for token in range(vocabulary.vocab_size)]

    @property
    def added_tokens(self) -> dict[int, str]:
        return {i: token.content for i, token in self.library.get_added_tokens_decoder().items()}

    def to_json(self) -> str:
        return self.library.to_str()

    def token_id(self, token: str) -> int | None:
        return self.library.token_to_id(token)

    def opening_marker(self, text: str) -> int | None:
        """The id of the added token that `text` begins with, or None."""
        return self.token_id(found[0]) if (found := self._added.match(text)) else None

    def plain_markers(self, ids: frozenset[int]) -> list[str]:
        """The text of those added tokens among `ids` that a model may also spell out in ordinary tokens.

        They are those that are not special, and Laguna's </assistant>, which only some of its tokenizers mark special.
        """
        added = self.library.get_added_tokens_decoder()
        tokens = [added[i] for i in sorted(ids) if i in added]
        return [token.content for token in tokens if not token.special or token.content == "</assistant>"]


def _tokens(tokenizer: tokenizers.Tokenizer, text: str, limit: int | None = None) -> Iterator[tuple[int, int, int]]:
    """Each token's id, start and end. A long text goes window by window, cut where that changes no token."""
    start, size, count = 0, WINDOW, 0
    while True:
        encoding = tokenizer.encode(window := text[start : start + size], add_special_tokens=False)
        ids, offsets, is_last = encoding.ids, encoding.offsets, start + size >= len(text)
        if not is_last and limit is not None and count + len(ids) > limit + OVERLAP:
            raise ContextError(f"more than {limit}", limit)
        cut = len(ids) if is_last else _cut(tokenizer, window, encoding)
        for token, (first, end) in zip(ids[:cut], offsets, strict=False):
            yield token, start + first, start + end
        if is_last:
            return
        start, size, count = (start + offsets[cut - 1][1], WINDOW, count + cut) if cut else (start, 2 * size, count)


def _ids_and_ends(tokens: Iterator[tuple[int, int, int]]) -> tuple[list[int], Sequence[int]]:
    ids, ends = [], array("I")
    for token, _, end in tokens:
        ids.append(token)
        ends.append(end)
    return ids, ends


def _cut(tokenizer: tokenizers.Tokenizer, window: str, encoding: tokenizers.Encoding) -> int:
    """How many of a window's tokens to keep, so that the rest tokenizes the same on its own. 0 if there is no such cut.

    The cut is at the start of a word, unless one word fills half the window.
    """
    ids, offsets, words = encoding.ids, encoding.offsets, encoding.word_ids
    places = range(len(ids) - OVERLAP, len(ids) // 2, -1)
    for at in ([at for at in places if words[at - 1] != words[at] != words[-1]] or places)[:16]:
        if tokenizer.encode(window[offsets[at - 1][1] :], add_special_tokens=False).ids == ids[at:]:
            return at
    return 0
