"""Renders a chat template in a child process, within limits on the time, memory and text of the whole rendering."""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.system.limited import LimitedChild, Limits, OverLimit
from . import renderer

BASE = Limits(cpu_seconds=2.0, memory_bytes=64_000_000, reply_bytes=4_000_000)  # for any conversation
PER_BYTE = Limits(cpu_seconds=1e-6, memory_bytes=48, reply_bytes=16)  # added for each byte of the conversation
SECONDS_PER_PAIR = 1e-5  # of messages: some templates search all of them for each one

_child = LimitedChild(Path(renderer.__file__))  # one for all models


class TemplateFailed(LagunaError):
    """A template raised an error, which is also how it refuses a conversation."""


def render(
    sources: Mapping[str, Any], name: str, defaults: Mapping[str, Any], conversation: Mapping[str, Any], now: datetime
) -> str:
    """The text of the template `name`, which may include the other `sources`.

    Its variables are the model's `defaults` and the caller's `conversation`. Only the conversation raises the limits.
    """
    template, given = _encoded([sources, name, defaults, now.isoformat()]), _encoded(conversation)
    limits = _limits(len(given), len(conversation["messages"]))
    try:
        reply = json.loads(_child.ask(b"[%f, %b, %b]" % (limits.cpu_seconds, template, given), limits))
    except OverLimit as error:
        reply = {"runaway": str(error)}
    except OSError as error:
        raise LagunaError(f"Cannot run the model's chat template: {error.strerror or error}.") from error
    if "runaway" in reply:
        remedy = "Give another with --chat-template."
        raise LagunaError(f"The model's chat template was stopped: it {reply['runaway']}. {remedy}")
    if "error" in reply:
        raise TemplateFailed(f"The model's chat template failed: {reply['error']}")
    return reply["text"]


def _limits(nbytes: int, messages: int) -> Limits:
    return Limits(
        BASE.cpu_seconds + PER_BYTE.cpu_seconds * nbytes + SECONDS_PER_PAIR * messages**2,
        BASE.memory_bytes + PER_BYTE.memory_bytes * nbytes,
        BASE.reply_bytes + PER_BYTE.reply_bytes * nbytes,
    )


def _encoded(value: object) -> bytes:
    """A caller's message may hold more than JSON, such as a timestamp. A template gets the text of such a value."""

    def as_json(other: object) -> object:
        return dict(other) if isinstance(other, Mapping) else str(other)

    try:
        return json.dumps(value, ensure_ascii=False, default=as_json).encode(errors="surrogatepass")
    except (TypeError, ValueError, RecursionError) as error:
        raise LagunaError(f"The messages and tools cannot be written as JSON: {error}.") from error
