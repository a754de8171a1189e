"""Opens the port, and serves a model on it."""

import asyncio
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn

from laguna_lab.api import Model
from laguna_lab.apps.addresses import require_loopback
from laguna_lab.errors import LagunaError
from .guard import ImpatientProtocol
from .intake import Intake
from .protocols.protocol import Shared
from .request import Json
from .routes import build_app
from .workers import Workers

DRAIN_SECONDS = 5.0  # for running requests to finish in. Docker kills a process ten seconds after asking it to end


def open_port(host: str, port: int, api_key: str | None) -> socket.socket:
    """This comes before the model is loaded, which may take long."""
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
    if model.template.exists:
        model.chat([{"role": "user", "content": "?"}], **defaults)  # not run: finds a bad default now
    workers, intake = Workers(model, parallel, queue), Intake()
    shared = Shared({"speculate": True} | defaults, model.context, stream_tool_calls)
    app = build_app(model, workers, intake, shared, api_key, hosts, origins)
    config = uvicorn.Config(
        app,
        loop="asyncio:SelectorEventLoop",  # Windows' default loop stops listening if a client resets while connecting
        http=ImpatientProtocol,
        ws="none",
        log_level="warning",
        proxy_headers=False,
        timeout_graceful_shutdown=2,
    )
    workers.start()
    try:
        yield DrainingServer(config, workers)
    finally:
        workers.close()
        intake.close()
