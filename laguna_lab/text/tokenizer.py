"""A checkpoint's tokenizer.json."""

from collections.abc import Sequence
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


class Tokenizer:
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

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def with_start(self, ids: list[int]) -> list[int]:
        """Begin with BOS, once, if the model wants one."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def plain_markers(self, ids: frozenset[int]) -> list[str]:
        """The text of those of `ids` that are added tokens but not special, like Laguna's </assistant>."""
        added = self._tokenizer.get_added_tokens_decoder()
        return [added[i].content for i in sorted(ids) if i in added and not added[i].special]
