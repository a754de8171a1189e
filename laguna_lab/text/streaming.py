"""Text that arrives a token at a time: hold back what is not yet certain, and nothing else."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"  # what a decoder gives for a part of a character


class Detokenizer:
    """An incremental decoder, which gives each token's new text in whole characters.

    A token's text can depend on the one before (a leading space is dropped at the start), so tokens are decoded
    behind a few that are already out.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        tails = (list(prompt[-count:]) for count in range(1, 9))
        self._before = next((tail for tail in tails if INCOMPLETE not in decode(tail)), [])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(INCOMPLETE):
            return ""
        self._before, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What is held back. At the very end, an unfinished character comes out as U+FFFD."""
        return self._decode(self._before + self._pending)[len(self._decode(self._before)) :]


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
            end, at = min(found)  # the one that is complete first, as if the text came a character at a time
            self.held, self.found = "", text[at:end]
            return text[:at], text[end:]
        starts = (at for at in range(len(text)) if any(marker.startswith(text[at:]) for marker in self._markers))
        certain = next(starts, len(text))
        self.held = text[certain:]
        return text[:certain], None
