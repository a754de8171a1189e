"""Opens the port, and serves a model on it."""

import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn

from ..api import Model
from ..errors import LagunaError
from .answers import Json
from .guard import ImpatientProtocol, is_loopback
from .routes import build_app
from .workers import Workers


def open_port(host: str, port: int, api_key: str | None) -> socket.socket:
    """This comes before the model is loaded, which may take long."""
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise LagunaError("An API key is one or more ASCII characters, with no spaces.")
    if not api_key and not is_loopback(host):
        raise LagunaError(f"Other machines could reach {host}. Give --api-key, or set LAGUNA_LAB_API_KEY.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise LagunaError(f"Cannot listen on {host}, port {port}: {why}. Give another --port or --host.") from error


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
) -> Iterator[uvicorn.Server]:
    """`defaults` are the options of `chat` for requests that leave them unset."""
    model.require_tokenizer()
    if model.template.exists:
        model.chat([{"role": "user", "content": "?"}], **defaults)  # not run: finds a bad default now
    workers = Workers(model, parallel, queue)
    app = build_app(model, workers, {"speculate": True} | defaults, api_key, hosts, origins)
    config = uvicorn.Config(
        app, http=ImpatientProtocol, ws="none", log_level="warning", proxy_headers=False, timeout_graceful_shutdown=2
    )
    workers.start()
    try:
        yield uvicorn.Server(config)
    finally:
        workers.close()
