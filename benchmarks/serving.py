"""A server or the app in a process of its own, for the other benchmarks."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

LOAD_SECONDS = 300


@contextmanager
def server(*arguments: str) -> Iterator[tuple[int, int]]:
    """Its port and its process id."""
    with _started("serve", *arguments, "--port", "0") as found:
        yield found


@contextmanager
def app(*flags: str) -> Iterator[tuple[int, int]]:
    """Its port and its process id, once its model is loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    with _started("app", *flags, "--port", str(free)) as (port, pid):
        deadline = time.monotonic() + LOAD_SECONDS
        while (status := poll(port)["status"])["busy"] and time.monotonic() < deadline:
            time.sleep(0.25)
        if not status["model"]:
            raise SystemExit(f"The model did not load: {status['text']}")
        yield port, pid


def poll(port: int, seen: object = "") -> dict[str, Any]:
    """What the app's page asks for, four times a second."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/news/poll?seen={seen}") as response:
        return dict(json.load(response))


@contextmanager
def _started(*arguments: str) -> Iterator[tuple[int, int]]:
    command, no_browser = ["laguna-lab", *arguments], os.environ | {"BROWSER": "true"}
    with (
        subprocess.Popen(command, env=no_browser, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child,
        ThreadPoolExecutor(1) as reader,
    ):
        assert child.stdout
        log = None
        try:
            for line in child.stdout:
                if match := re.search(r":(\d+)/v1", line):
                    log = reader.submit(child.stdout.read)
                    yield int(match[1]), child.pid
                    return
            raise SystemExit(f"The server did not start: {line}")
        finally:
            child.terminate()
            if log and "Traceback" in log.result():
                raise SystemExit(log.result())
