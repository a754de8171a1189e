"""Reads and parses requests' bodies, in memory that does not grow with the number of clients."""

import asyncio
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from laguna_lab.errors import LagunaError
from laguna_lab.system.memory import return_scratch_memory
from laguna_lab.text.arguments import valid_text
from . import guard
from .errors import Refusal
from .request import Json

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_CONTAINERS = 200_000  # lists and objects in a body. Python needs some 30 times their text
LARGE_BODIES = 3  # that are read at once
SMALL_BYTES = 64 << 10  # a body up to this size never waits

R = TypeVar("R")

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Intake:
    """A large body waits, unread, for its turn. One thread parses and tokenizes, a body at a time."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(LARGE_BODIES)
        self._thread = ThreadPoolExecutor(1, "intake")
        self._closed: Callable[[], Refusal] | None = None  # makes the error for requests that come too late
        self._lock = threading.Lock()  # so that nothing is submitted to a thread that has been shut down

    async def take(self, request: Request, prepare: Callable[[Json], R]) -> R:
        """What `prepare` makes of the request's JSON. The body's length is left in `request.state.body_bytes`."""
        size = int(request.headers.get("content-length", MAX_BODY_BYTES))
        if size > MAX_BODY_BYTES:
            raise _too_large()
        async with self._turns if size > SMALL_BYTES else nullcontext():
            request.state.body_bytes = len(body := await _read(request))
            with self._lock:
                self._require_open()
                prepared = self._thread.submit(self._prepare, body, prepare)
            return await asyncio.wrap_future(prepared)

    def close(self, why: Callable[[], Refusal]) -> None:
        """Any thread may call this. It waits for the body that is being prepared."""
        with self._lock:
            self._closed = why
        self._thread.shutdown()

    def _prepare(self, body: bytearray, prepare: Callable[[Json], R]) -> R:
        """An error is raised without its traceback, whose frames would keep copies of the text alive."""
        self._require_open()
        is_large = len(body) > 1 << 20
        try:
            return prepare(_parsed(body))
        except LagunaError as error:
            error.__cause__ = error.__context__ = error.__traceback__ = None
            raise
        finally:
            if is_large:
                return_scratch_memory()

    def _require_open(self) -> None:
        if self._closed:
            raise self._closed()


def _too_large() -> Refusal:
    return Refusal(413, f"A request may have at most {MAX_BODY_BYTES >> 20} MiB.")


async def _read(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(guard.SLOW_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The request did not arrive whole within {guard.SLOW_SECONDS:g} seconds.") from None
    return body


def _parsed(body: bytearray) -> Json:
    if len(body) > MAX_CONTAINERS and sum(map(_STRING.sub(b"", body).count, b"[{")) > MAX_CONTAINERS:
        raise Refusal(400, f"The body has more than {MAX_CONTAINERS:,} lists and objects.")
    try:
        value = _repaired(json.loads(body), MAX_DEPTH)
    except RecursionError:
        raise Refusal(400, f"The body is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None
    body.clear()
    if not isinstance(value, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return value


def _repaired(value: Any, depth: int) -> Any:
    """Replace the lone surrogates in every string, and limit the nesting depth."""
    if not depth:
        raise RecursionError
    if isinstance(value, dict):
        return {valid_text(key): _repaired(each, depth - 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_repaired(each, depth - 1) for each in value]
    return valid_text(value) if isinstance(value, str) else value
