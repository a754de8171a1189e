"""Sends a job's answer to its client, whole or as server-sent events."""

import asyncio
import itertools
import json
import operator
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .answer import AnswerEvent
from .errors import Refusal, error_response
from .protocols import WireProtocol
from .request import Json
from .workers import QueuedRequest

KEEP_ALIVE_SECONDS = 10.0  # agents give up on a silent connection, and a prefill can take minutes
PIECES = 8192  # of JSON, each a few bytes, that are sent at once

_ENCODER = json.JSONEncoder(default=operator.call)


async def send_whole(
    request: Request, protocol: WireProtocol, job: QueuedRequest, ended: Callable[[], Any]
) -> Response:
    gone = asyncio.ensure_future(request.receive())  # all that can still arrive is a disconnect
    gone.add_done_callback(lambda _: job.results.put_nowait(Refusal(400, "The client has gone.")))
    try:
        error = await job.results.get()
    finally:
        gone.cancel()
        ended()
    if error:
        return error_response(error, request.scope)
    chunks = _encoded(protocol.whole(job.answer))
    first = list(itertools.islice(chunks, 2))
    if len(first) == 1:
        return Response(first[0], media_type="application/json")
    return StreamingResponse(itertools.chain(first, chunks), media_type="application/json")


class EventStream(StreamingResponse):
    """A streamed answer. It calls `ended` however the stream ends, even if it never began."""

    def __init__(self, protocol: WireProtocol, job: QueuedRequest, ended: Callable[[], Any]) -> None:
        super().__init__(self._text(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        self._protocol, self._job, self._ended = protocol, job, ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._ended()

    async def _text(self) -> AsyncIterator[str]:
        async for data in self._events():
            if isinstance(data, dict):
                head = f"event: {data['type']}\ndata: " if self._protocol.names_events else "data: "
                for chunk in _encoded(data, head, "\n\n"):
                    yield chunk
            else:
                yield ": keep-alive\n\n" if data is None else f"data: {data}\n\n"

    async def _events(self) -> AsyncIterator[Json | str | None]:
        protocol, answer = self._protocol, self._job.answer
        for opening in protocol.opening(answer):
            yield opening
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    result = await self._job.results.get()
            except TimeoutError:
                yield protocol.keep_alive(answer)
                continue
            for data in (
                protocol.on_event(answer, result)
                if isinstance(result, AnswerEvent)
                else protocol.closing(answer, result)
            ):
                yield data
            if not isinstance(result, AnswerEvent):
                return


def _encoded(data: Json, head: str = "", tail: str = "") -> Iterator[str]:
    pieces = itertools.chain([head], _ENCODER.iterencode(data), [tail])
    return iter(lambda: "".join(itertools.islice(pieces, PIECES)), "")
