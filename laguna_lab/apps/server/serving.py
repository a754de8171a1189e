"""Opens the port, and runs a model's API (model_api.py) on it. This is the place to start."""

import asyncio
import socket
import time
from collections.abc import Collection, Iterator, Sized
from contextlib import closing, contextmanager
from typing import Any, Protocol

import uvicorn
from starlette.types import ASGIApp

from laguna_lab.api import Model
from laguna_lab.apps.addresses import require_loopback
from laguna_lab.errors import LagunaError
from .guard import Access, StallTimeoutProtocol, is_valid_key
from .model_api import ModelApi
from .prompts import check_defaults
from .request import Json

DRAIN_SECONDS = 5.0  # for running requests to finish in. Docker kills a process ten seconds after asking it to end


def open_port(host: str, port: int, api_key: str | None) -> socket.socket:
    """Called before the model is loaded, so that a busy port is reported at once."""
    if api_key is not None and not is_valid_key(api_key):
        raise LagunaError("An API key is one or more ASCII characters, with no spaces.")
    if not api_key:
        require_loopback(host, "Give --api-key, or set LAGUNA_LAB_API_KEY.")
    return listen(host, port)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise LagunaError(f"Cannot listen on {host}, port {port}: {why}. Give another --port or --host.") from error


class Drainable(Protocol):
    """The work that a shutdown waits for. `Workers` is one."""

    @property
    def running(self) -> Sized: ...

    def refuse_more(self) -> None: ...

    def end_running(self) -> None: ...


class DrainingServer(uvicorn.Server):
    """uvicorn's server, which at a shutdown lets answers finish for a while, and ends the rest with an error."""

    def __init__(self, app: ASGIApp, workers: Drainable, lifespan: bool = False) -> None:
        """Without `lifespan`, every ASGI call is an HTTP request."""
        config = uvicorn.Config(
            app,
            loop="asyncio:SelectorEventLoop",  # Windows' default loop stops listening if a client resets as it connects
            http=StallTimeoutProtocol,
            ws="none",
            lifespan="on" if lifespan else "off",
            log_level="warning",
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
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
    **options: Any,
) -> Iterator[uvicorn.Server]:
    """`defaults` and `options` are those of `ModelApi`."""
    check_defaults(model, defaults)
    with closing(ModelApi(model, defaults, Access(api_key, hosts, origins), **options)) as api:
        yield DrainingServer(api.app, api.workers)
