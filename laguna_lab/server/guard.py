"""Who may ask, and how much they may send."""

import asyncio
import ipaddress
import json
import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from .errors import Refusal, error_response

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_CONNECTIONS = 256
SLOW_SECONDS = 30.0  # for a request's headers, for its body, and for a client to take what we send


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


class ServerAccessMiddleware:
    """ASGI middleware that checks each request's Host, Origin and API key before any route of the server sees it."""

    def __init__(self, app: ASGIApp, api_key: str | None, hosts: Collection[str], origins: Collection[str]) -> None:
        self.app, self.api_key, self.origins = app, api_key, origins
        self.hosts = {"localhost", *(host.lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope["path"], Headers(scope=scope))):
            await error_response(refusal)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        # A web page can point a name of its own at this machine. It cannot do that with a bare address.
        host = headers.get("host", "").lower()
        host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            ipaddress.ip_address(host)
        except ValueError:
            if host not in self.hosts:
                return Refusal(403, "This Host is not allowed. Start the server with --allow-host NAME.")
        if "origin" in headers and not {headers["origin"], "*"} & set(self.origins):
            return Refusal(403, "Web pages may not use this server. Start it with --cors ORIGIN.")
        if self.api_key and path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), self.api_key.encode()):
                return Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
        return None


async def read_body(request: Request) -> dict[str, Any]:
    too_large, body = Refusal(413, f"A request may have at most {MAX_BODY_BYTES >> 20} MiB."), bytearray()
    if float(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(SLOW_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
        level = [value := json.loads(body)]
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The request did not arrive whole within {SLOW_SECONDS:g} seconds.") from None
    except RecursionError:
        raise Refusal(400, f"The body is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None
    for _ in range(MAX_DEPTH):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [inner for container in containers for inner in container]
    if level:
        raise Refusal(400, f"The body is nested more than {MAX_DEPTH} deep.")
    if not isinstance(value, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return value


class ImpatientProtocol(H11Protocol):
    """uvicorn's HTTP protocol, with a limit on connections and a timeout for stalled ones.

    uvicorn itself would wait for ever for a client that stops halfway through its headers, or stops reading.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._stalled = False
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()
        self._timer = self.loop.call_later(SLOW_SECONDS / 2, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._stalled = False
        super().on_response_complete()

    def _look(self) -> None:
        stalled = self.cycle is None or self.cycle.response_complete or self.flow.write_paused
        if stalled and self._stalled:
            self.transport.abort()
        self._stalled, self._timer = stalled, self.loop.call_later(SLOW_SECONDS / 2, self._look)
