"""Opens the port, and builds the server from its routes and middleware. This is the place to start."""

import asyncio
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from laguna_lab.api import Model
from laguna_lab.apps.addresses import require_loopback
from laguna_lab.errors import LagunaError
from .about import add_about_routes
from .errors import Refusal, error_response
from .guard import ServerAccessMiddleware, StallTimeoutProtocol
from .intake import Intake
from .monitor import Monitor
from .prompts import check_defaults
from .protocols.protocol import ServerState
from .request import Json
from .routes import UNENFORCED_HEADER, add_answer_routes
from .workers import Workers

DRAIN_SECONDS = 5.0  # for running requests to finish in. Docker kills a process ten seconds after asking it to end


def open_port(host: str, port: int, api_key: str | None) -> socket.socket:
    """Called before the model is loaded, so that a busy port is reported at once."""
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise LagunaError("An API key is one or more ASCII characters, with no spaces.")
    if not api_key:
        require_loopback(host, "Give --api-key, or set LAGUNA_LAB_API_KEY.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise LagunaError(f"Cannot listen on {host}, port {port}: {why}. Give another --port or --host.") from error


class DrainingServer(uvicorn.Server):
    """uvicorn's server, which at a shutdown lets answers finish for a while, and ends the rest with an error."""

    def __init__(self, config: uvicorn.Config, workers: Workers) -> None:
        super().__init__(config)
        self._workers = workers

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._workers.refuse_more()
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._workers.running and time.monotonic() < deadline and not self.force_exit:  # a second Ctrl-C
            await asyncio.sleep(0.05)
        self._workers.end_running()
        self.force_exit = False  # the errors still have to be sent
        await super().shutdown(sockets)


@contextmanager
def server_for(
    model: Model,
    defaults: Json,
    *,
    api_key: str | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    queue: int = 32,
    parallel: int = 4,
    stream_tool_calls: bool = False,
) -> Iterator[uvicorn.Server]:
    """`defaults` are the options of `chat` for requests that leave them unset."""
    model.require_tokenizer()
    check_defaults(model, defaults)
    workers, intake = Workers(model, parallel, queue), Intake()
    shared = ServerState({"speculate": True} | defaults, stream_tool_calls)
    app = FastAPI(openapi_url=None, exception_handlers={LagunaError: _refuse, HTTPException: _refuse})
    monitor = Monitor(app, model, workers)
    add_answer_routes(app, model, workers, intake, shared)
    add_about_routes(app, model, workers, intake, shared)
    app.add_api_route("/metrics", monitor.metrics)
    app.add_middleware(ServerAccessMiddleware, api_key=api_key, hosts=hosts, origins=origins)
    if origins:  # any method and header
        app.add_middleware(CORSMiddleware, list(origins), ["*"], ["*"], expose_headers=[UNENFORCED_HEADER])
    config = uvicorn.Config(
        monitor,
        loop="asyncio:SelectorEventLoop",  # Windows' default loop stops listening if a client resets while connecting
        http=StallTimeoutProtocol,
        ws="none",
        lifespan="off",  # so every ASGI call is an HTTP request
        log_level="warning",
        proxy_headers=False,
        timeout_graceful_shutdown=2,
    )
    try:
        yield DrainingServer(config, workers)
    finally:
        workers.close()
        intake.close()


async def _refuse(request: Request, error: LagunaError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        routes = request.app.routes
        known = ", ".join(f"{method} {route.path_format}" for route in routes for method in route.methods)
        message = f"There is no route {request.method} {request.url.path[:100]}. The routes are: {known}."
        error = Refusal(error.status_code, message)
    return error_response(error, request.scope)
