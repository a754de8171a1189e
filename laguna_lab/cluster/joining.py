"""Joining a Ray cluster that is already running. laguna-lab never starts one, since that opens ports."""

import logging
import reprlib
import socket
from urllib.parse import urlsplit

from ..errors import LagunaError

START = "Start one with `ray start --head`, and join other machines to it with `ray start --address HOST:6379`."
PORT, CONNECT_SECONDS = 6379, 5


def join_cluster(address: object) -> None:
    """`address` is "auto", or the head's HOST:PORT. A process can join only one cluster, and stays in it."""
    head = None if isinstance(address, str) and address.strip().lower() == "auto" else _host_and_port(address)
    try:
        import ray
    except ImportError:
        raise LagunaError('A cluster needs Ray, on every machine: pip install "laguna-lab[cluster]"') from None

    if head:  # Ray would try for minutes
        try:
            socket.create_connection(head, CONNECT_SECONDS).close()
        except OSError as error:
            raise LagunaError(f"No Ray cluster answers at {address} ({error.strerror or error}). {START}") from error
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if head and head[1] != _host_and_port(joined)[1]:
            raise LagunaError(f"This process has joined the Ray cluster at {joined}, so it cannot join {address}.")
        return
    try:
        where = "auto" if not head else f"[{head[0]}]:{head[1]}" if ":" in head[0] else f"{head[0]}:{head[1]}"
        ray.init(where, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise LagunaError(f"No Ray cluster is running on this machine. {START}") from error
    except Exception as error:  # such as another version of Ray or of Python, or a missing token
        raise LagunaError(f"Cannot join the Ray cluster: {error}") from error


def _host_and_port(address: object) -> tuple[str, int]:
    try:
        if isinstance(address, str) and (parts := urlsplit(f"//{address.strip()}")).hostname and not parts.path:
            return parts.hostname, parts.port or PORT
    except ValueError:
        pass
    raise LagunaError(f'cluster is "auto", or an address like 192.168.1.5:6379; not {reprlib.repr(address)}.')
