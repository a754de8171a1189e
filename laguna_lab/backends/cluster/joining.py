"""Joining a Ray cluster that is already running. laguna-lab never starts one, since that opens ports."""

import logging
import os
import reprlib
import socket
from urllib.parse import urlsplit

from laguna_lab.errors import LagunaError

START = "Start one with `ray start --head`, and join other machines to it with `ray start --address HOST:6379`."
PORT, CONNECT_SECONDS = 6379, 5
QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}  # the stages send their warnings themselves


def join_cluster(address: object) -> None:
    """`address` is "auto", or the head's HOST:PORT. A process can join only one cluster, and stays in it."""
    head = None if isinstance(address, str) and address.strip().lower() == "auto" else _host_and_port(address)
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # or SIGTERM makes a server print a stack trace
    try:
        import ray
    except ImportError:
        raise LagunaError('A cluster needs Ray, on every machine: pip install "laguna-lab[cluster]"') from None

    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if head and _reach(head) != _reach(_host_and_port(joined)):
            raise LagunaError(f"This process has joined the Ray cluster at {joined}, so it cannot join {address}.")
        return
    try:
        head = head or _host_and_port(ray._private.services.canonicalize_bootstrap_address("auto"))
    except ConnectionError as error:
        raise LagunaError(f"No Ray cluster is running on this machine. {START}") from error
    _reach(head)
    try:
        ray.init(f"[{head[0]}]:{head[1]}" if ":" in head[0] else f"{head[0]}:{head[1]}", **QUIET)
    except Exception as error:  # such as a wrong token, another version of Ray, or no node on this machine
        raise LagunaError(f"Cannot join the Ray cluster: {error}") from error


def _reach(head: tuple[str, int]) -> tuple[str, int]:
    """The IP address ("" if local) and port at which the head answers. Ray would retry a dead one for minutes."""
    try:
        with socket.create_connection(head, CONNECT_SECONDS) as connection:
            remote, local = connection.getpeername()[0], connection.getsockname()[0]
    except OSError as error:
        why = error.strerror or error
        raise LagunaError(f"No Ray cluster answers at {head[0]}:{head[1]} ({why}). {START}") from error
    return "" if remote == local else remote, head[1]


def _host_and_port(address: object) -> tuple[str, int]:
    try:
        if isinstance(address, str) and (parts := urlsplit(f"//{address.strip()}")).hostname and not parts.path:
            return parts.hostname, parts.port or PORT
    except ValueError:
        pass
    raise LagunaError(f'cluster is "auto", or an address like 192.168.1.5:6379; not {reprlib.repr(address)}.')
