"""A checkpoint's tokenizer.json."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from ..checkpoints.files import read_text
from ..errors import ContextError, LagunaError


def check_text(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = f"U+{ord(text[error.start]):04X} at character {error.start}"
        raise LagunaError(f"{name} holds a lone surrogate ({where}), which is not valid text. Remove it.") from None


class TokenEscaper:
    """An escape for control tokens, such as </assistant>, that a user or a tool has written as text.

    They pass through the chat template under random names that no text can foresee. `Tokenizer.encode_escaped` then
    spells them in ordinary tokens, so that a message cannot end its own turn.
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
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise LagunaError(f"{path} is not a valid tokenizer: {error}.") from error
        self._tokenizer.no_truncation()  # a saved tokenizer may ask for either
        self._tokenizer.no_padding()
        sample = self._tokenizer.encode("a")
        self.start_ids = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]  # the BOS that it adds, if any

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Exactly the tokens of `text`. Text that is far beyond `limit` tokens is refused without reading it all."""
        check_text("The text", text)
        if limit is not None:
            size = 8 * limit + 1024
            while size < len(text):
                if len(self._encode(text[:size])) > limit + 64:  # a cut changes only the last few tokens
                    raise ContextError(f"more than {limit}", limit)
                size *= 2
        return self._encode(text)

    def escaper(self) -> TokenEscaper:
        return TokenEscaper(self._added)

    def encode_escaped(self, text: str, escaper: TokenEscaper, limit: int) -> list[int]:
        """As `encode`, but what `escaper` escaped is spelled in ordinary tokens."""
        ids = self.encode(plain := escaper.unescape(text), limit)
        if plain == text:
            return ids
        encoding, added = (
            self._tokenizer.encode(text, add_special_tokens=False),
            self._tokenizer.get_added_tokens_decoder(),
        )
        ids, start = [], 0
        controls = [(i, span) for i, span in zip(encoding.ids, encoding.offsets, strict=True) if i in added]
        for token, (first, end) in controls:
            ids += [*self._spell(escaper.unescape(text[start:first])), token]
            start = end
        ids += self._spell(escaper.unescape(text[start:]))
        return ids

    @cached_property
    def _added(self) -> re.Pattern[str]:
        """Special or not: Laguna's <assistant> is not. Some tokenizers add runs of spaces, which control nothing."""
        added = (token.content for token in self._tokenizer.get_added_tokens_decoder().values())
        return re.compile("|".join(map(re.escape, sorted(filter(str.strip, added), key=len, reverse=True))) or "(?!)")

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.to_json()) | {"added_tokens": []}))

    def _spell(self, text: str) -> list[int]:
        return self._plain.encode(text, add_special_tokens=False).ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def with_start(self, ids: list[int]) -> list[int]:
        """Begin with BOS, once, if the model wants one."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def to_json(self) -> str:
        return self._tokenizer.to_str()

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def plain_markers(self, ids: frozenset[int]) -> list[str]:
        """The text of those of `ids` that are added tokens but not special, like Laguna's </assistant>."""
        added = self._tokenizer.get_added_tokens_decoder()
        return [added[i].content for i in sorted(ids) if i in added and not added[i].special]
