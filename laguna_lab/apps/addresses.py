"""Who can reach the server or the app: checks of the address to listen on, and of a request's Host header."""

import ipaddress
import re
import socket
from collections.abc import Collection
from contextlib import suppress

from laguna_lab.errors import LagunaError


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def require_loopback(address: str, remedy: str) -> None:
    """For a server with no key or password."""
    if not is_loopback(address):
        raise LagunaError(f"Other machines could reach {address}. {remedy}")


def url_of(address: str, listener: socket.socket) -> str:
    """Where a client on this machine finds a server that listens on this address."""
    host = {"0.0.0.0": "localhost", "::": "::1"}.get(host := address.strip("[]"), host)
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def is_allowed_host(header: str, names: Collection[str] = (), any_address: bool = False) -> bool:
    """Guards against DNS rebinding: a web page can point a name of its own at this machine, but no bare address."""
    host = re.sub(r":\d*$", "", header.lower())
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback or any_address
    return host in ("localhost", *map(str.lower, names))
