"""The calibration text, as sequences of tokens."""

import hashlib
import json
import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from importlib import resources
from itertools import islice
from typing import Any

from laguna_lab.errors import LagunaError, reading, user_path
from laguna_lab.system.text_files import read_text, refuse_stand_in
from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tokenizer import Tokenizer

WINDOW = 1024  # the most tokens of one sequence
MIN_TOKENS = 512
MAX_BYTES = 2_000_000
# Some templates write today's date, and a conversion that resumes tomorrow must see the same tokens.
FIXED_CLOCK = datetime(2025, 1, 15)


@dataclass(frozen=True)
class CalibrationText:
    """Documents, each with a `text`, and chats, each with `messages` and perhaps `tools`."""

    name: str
    items: list[dict[str, Any]]

    @classmethod
    def read(cls, file: object) -> "CalibrationText":
        """A user's file of plain text; or for None, the bundled mix of prose, code, chat and tool calls."""
        if file is None:
            return cls("bundled", json.loads((resources.files("laguna_lab.data") / "calibration.json").read_bytes()))
        if not isinstance(file, str | os.PathLike):
            raise LagunaError(f"calibration_text must be the path of a text file, not {reprlib.repr(file)}.")
        with reading(path := user_path(file)):
            if (size := path.stat().st_size) > MAX_BYTES:
                raise LagunaError(f"{path} has {size:,} bytes, and a calibration text may have {MAX_BYTES:,}. Cut it.")
        text = read_text(path)
        refuse_stand_in(path, text[:64].encode())
        return cls(path.name, [{"text": text}])

    def sequences(self, tokenizer: Tokenizer, template: ChatTemplate, max_positions: int) -> list[list[int]]:
        sequences = list(self.windows(tokenizer, template, min(WINDOW, max_positions)))
        if (count := sum(map(len, sequences))) < MIN_TOKENS:
            raise LagunaError(f"{self.name} has {count} tokens, and calibration needs {MIN_TOKENS} or more.")
        return sequences

    def windows(self, tokenizer: Tokenizer, template: ChatTemplate, window: int) -> Iterator[list[int]]:
        """Sequences of up to `window` tokens, each tokenized only when it is asked for."""
        step, template = max(window - 1, 1), template.at(FIXED_CLOCK)  # one place is for the start token
        for item in self.items:
            tokens = tokenizer.encode_lazily(item["text"] if "text" in item else _chat_text(item, template))
            while ids := list(islice(tokens, step)):
                yield tokenizer.with_start(ids)


def text_record(sequences: list[list[int]], name: str) -> dict[str, Any]:
    """What a manifest says of a text."""
    digest = hashlib.sha256(repr(sequences).encode()).hexdigest()
    return {"text": name, "tokens": sum(map(len, sequences)), "tokens_sha256": digest}


def _chat_text(chat: dict[str, Any], template: ChatTemplate) -> str:
    """A chat in the model's template, so that the experts for its markup are calibrated too; else as plain text."""
    try:
        return template.render(chat["messages"], chat.get("tools"))
    except LagunaError:
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in chat["messages"])
