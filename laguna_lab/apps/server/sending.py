"""Sends a job's answer to its client, whole or as server-sent events."""

import asyncio
import itertools
import json
import operator
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from .answer import AnswerEvent
from .errors import Refusal, error_response
from .protocols import WireProtocol
from .request import Json
from .workers import QueuedRequest

KEEP_ALIVE_SECONDS = 10.0  # agents give up on a silent connection, and a prefill can take minutes
PIECES = 8192  # JSON fragments, each a few bytes, that are sent in one write

_ENCODER = json.JSONEncoder(default=operator.call)  # a function in the JSON stands for its result


async def send_whole(request: Request, protocol: WireProtocol, job: QueuedRequest) -> Response:
    gone = asyncio.ensure_future(request.receive())  # all that can still arrive is a disconnect
    gone.add_done_callback(lambda _: job.results.put_nowait(Refusal(400, "The client has gone.")))
    try:
        error = await job.results.get()
    finally:
        gone.cancel()
    if error:
        return error_response(error, request.scope)
    chunks = _encoded(protocol.whole(job.answer))
    first = list(itertools.islice(chunks, 2))
    if len(first) == 1:
        return Response(first[0], media_type="application/json")
    return StreamingResponse(itertools.chain(first, chunks), media_type="application/json")


def send_stream(protocol: WireProtocol, job: QueuedRequest) -> Response:
    async def text() -> AsyncIterator[str]:
        async for events in _events(protocol, job):
            for event in events:
                for chunk in _server_sent(event):
                    yield chunk

    return StreamingResponse(text(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


async def _events(protocol: WireProtocol, job: QueuedRequest) -> AsyncIterator[Iterable[Json | str]]:
    """The protocol's events for each of the job's results, and for each long silence."""
    yield protocol.opening(job.answer)
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                result = await job.results.get()
        except TimeoutError:
            yield [protocol.keep_alive(job.answer)]
            continue
        if not isinstance(result, AnswerEvent):
            break
        yield protocol.on_event(job.answer, result)
    yield protocol.closing(job.answer, result)


def _server_sent(event: Json | str) -> Iterable[str]:
    if isinstance(event, str):
        return [f"{event}\n\n"]
    name = f"event: {event['type']}\n" if "type" in event else ""
    return _encoded(event, f"{name}data: ", "\n\n")


def _encoded(data: Json, head: str = "", tail: str = "") -> Iterator[str]:
    pieces = itertools.chain([head], _ENCODER.iterencode(data), [tail])
    return iter(lambda: "".join(itertools.islice(pieces, PIECES)), "")
