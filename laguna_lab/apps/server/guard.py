"""Access control for the server, and limits on slow clients."""

import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from laguna_lab.apps.addresses import is_allowed_host
from .errors import Refusal, error_response

MAX_CONNECTIONS = 256
SLOW_SECONDS = 30.0  # for a request's headers, for its body, and for a client to read what we send


class Access(NamedTuple):
    """Who may use the API."""

    api_key: str | None = None
    hosts: Collection[str] | None = ()  # names for the Host header, besides localhost and bare addresses. None is any
    origins: Collection[str] = ()  # of web pages


def is_valid_key(key: str) -> bool:
    """Can every client send it in a header?"""
    return key.isascii() and key.isprintable() and key.split() == [key]


class ServerAccessMiddleware:
    """ASGI middleware that checks each request's Host, Origin and API key before any route of the server sees it."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope["path"], Headers(scope=scope)):
            await error_response(refusal, scope)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        api_key, hosts, origins = self.access
        if hosts is not None and not is_allowed_host(headers.get("host", ""), hosts, any_address=True):
            return Refusal(403, "This Host is not allowed. Use localhost, or `laguna-lab serve --allow-host NAME`.")
        if "origin" in headers and not {headers["origin"], "*"} & set(origins):
            return Refusal(403, "Web pages may not use this server. `laguna-lab serve --cors ORIGIN` allows one.")
        if api_key and path != "/health":
            wanted = api_key.encode(errors="surrogateescape")
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            if not any(secrets.compare_digest(key.encode("latin-1"), wanted) for key in given):
                return Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
        return None


class StallTimeoutProtocol(H11Protocol):
    """uvicorn's HTTP protocol, with a limit on connections and a timeout for stalled ones.

    uvicorn itself would wait for ever for a client that stops halfway through its headers, or stops reading.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._stalled = False
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()
        self._timer = self.loop.call_later(SLOW_SECONDS / 2, self._check_stall)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._stalled = False
        super().on_response_complete()

    def _check_stall(self) -> None:
        stalled = self.cycle is None or self.cycle.response_complete or self.flow.write_paused
        if stalled and self._stalled:
            self.transport.abort()
        self._stalled, self._timer = stalled, self.loop.call_later(SLOW_SECONDS / 2, self._check_stall)
