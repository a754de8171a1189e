"""What was typed in `chat`, kept for later runs."""

from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import FileHistory

from .terminal import note


class ChatHistory(FileHistory):
    """prompt_toolkit's history in a private file. Trouble with the file, such as a full disk, never stops a chat."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path, self._warned = path, False
        self._error: str | None = None

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError as error:
            self._error = error.strerror
            return []

    def store_string(self, string: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
            super().store_string(string)
        except OSError as error:
            self._error = error.strerror

    def warn_once(self) -> None:
        """Call this between prompts. The other methods run while the editor is drawing, which a note would garble."""
        if self._error and not self._warned:
            self._warned = True
            note(f"The history is kept for this run only. Cannot use {self._path}: {self._error}.")
