"""What visitors may name, and what they are told of errors."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress

from laguna_lab.errors import LagunaError
from laguna_lab.plan.budget import TooLittleMemory
from laguna_lab.weights.checkpoints.bundled import BUNDLED
from laguna_lab.weights.container.library import models_folder
from laguna_lab.weights.hub.names import hub_id
from .fitting import memory_shortage

log = logging.getLogger(__name__)


class Visitors:
    """The rules for the app's visitors. With a password they may be strangers, and get no access to paths."""

    def __init__(self, allow_paths: bool, listed: Callable[[], list[str]]) -> None:
        """`listed` gives the names that are always allowed."""
        self.allow_paths, self._listed = allow_paths, listed

    def permitted(self, name: str | None) -> str:
        """The model name that a visitor typed. Raises if it is a path, and paths are not allowed."""
        name = (name or "").strip()
        if not name or "\0" in name:
            raise LagunaError("Name a model first.")
        if self.allow_paths or name in (*BUNDLED, *self._listed()):
            return name
        with suppress(LagunaError):
            hub_id(name)
            if not os.path.lexists(name):  # owner/name may be a path too, and a folder would win
                return name
        raise LagunaError(
            "Visitors cannot name paths on the server. Choose from the list, or give a hub id or address."
        )

    def explain(self, error: Exception) -> str:
        """An error's message for a visitor."""
        if isinstance(error, TooLittleMemory):
            return memory_shortage(error)
        if not isinstance(error, LagunaError):
            log.error("Unexpected error", exc_info=error)
            return f"Something went wrong ({type(error).__name__}). The server's terminal has the details."
        return self.without_paths(str(error))

    def without_paths(self, message: str) -> str:
        """Hide the models folder's path from visitors who may not name paths."""
        return message if self.allow_paths else message.replace(str(models_folder()), "models")
