"""Text that arrives a token at a time. Only what is not yet certain is held back."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from .tokenizer import Tokenizer


class Detokenizer:
    """Gives each new token's text, in whole characters. It adds to DecodeStream a way to flush at the end."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        # A decoder may drop the first token's leading space, so the stream starts with the prompt's last character.
        tails = (list(prompt[-count:]) for count in range(1, 9))
        self._stream = DecodeStream(next((tail for tail in tails if "\ufffd" not in tokenizer.decode(tail)), []))
        self._tokenizer, self._pending = tokenizer, list[int]()  # the tokens since the last text

    def add(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer.library, token)
        except Exception:  # "Invalid prefix": with byte fallback, a bad byte spoils the good bytes that were just sent
            text, self._stream = self.rest(), DecodeStream(self._pending)
        if text:
            self._pending = []
        return text or ""

    def rest(self) -> str:
        """The text that is held back. An unfinished character comes out as U+FFFD."""
        return self._tokenizer.decode(self._pending)


def possible_start(text: str, markers: Sequence[str], first: int = 0) -> int:
    """The index from which the rest of `text` is a prefix of a marker, or else the text's length."""
    places = range(max(len(text) - max(map(len, markers), default=0), first), len(text))
    return next((at for at in places if any(marker.startswith(text[at:]) for marker in markers)), len(text))


class MarkerSearch:
    """A search for the first of some strings in streamed text, however the stream is cut into pieces."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.held = ""  # the end of the text so far, which may yet become a marker
        self.found = ""  # the latest marker

    def add(self, piece: str) -> tuple[str, str | None]:
        """Returns text that is certainly before any marker and, if one was found, the text after it."""
        text = self.held + piece
        found = [(at + len(marker), at) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            end, at = min(found)  # the one that is complete first, as if text came a character at a time
            self.held, self.found = "", text[at:end]
            return text[:at], text[end:]
        certain = possible_start(text, self._markers)
        self.held = text[certain:]
        return text[:certain], None
