"""The server that `launch` gives an agent: one that is running, or a private one that it starts."""

import http.client
import itertools
import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from laguna_lab.errors import LagunaError
from laguna_lab.system.children import call_in_background
from .flags import Options
from .serve import serve
from .terminal import note, plain_errors

ANSWER_SECONDS = 10
SAVING_SECONDS = 120  # for a server that is ending to save its conversations
KEY_REFUSED = "The API key is missing or wrong."  # laguna-lab's own words, by which a server with a key is known


class Server(NamedTuple):
    """A server's address, without /v1, and the key to send it."""

    url: str
    key: str | None = None

    @classmethod
    def at(cls, address: str, key: str | None) -> "Server":
        """From an address as people give it: with or without http:// and /v1."""
        url = re.sub(r"(/v1)?/*$", "", address.strip())
        url = url if "://" in url else f"http://{url}"
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?(/[\w./-]*)?", url, re.ASCII | re.IGNORECASE):
            raise LagunaError(f"server must be an address such as http://127.0.0.1:8000, not {address!r}.")
        return cls(url, key)

    def is_laguna_lab(self) -> bool:
        """Asks without the key."""
        match self._replace(key=None)._request("/v1/models"):
            case 200, {"data": [{"owned_by": "laguna-lab"}]}:
                return True
            case 503, {"error": {"code": "model_loading" | "no_model"}}:  # the app
                return True
            case 401, {"error": {"message": message}}:
                return bool(message == KEY_REFUSED)
        return False

    def get(self, route: str) -> Any:
        """The route's JSON. It waits while the app is loading a model."""
        for attempt in itertools.count():
            match answer := self._request(route):
                case 503, {"error": {"code": "model_loading"}}:
                    if not attempt:
                        note(f"Waiting for the app at {self.url} to load its model.")
                    time.sleep(0.25)
                case _:
                    break
        match answer:
            case 200, dict(body):
                return body
            case 401, _:
                raise LagunaError(f"The server at {self.url} needs its key. Give --api-key, or set LAGUNA_LAB_API_KEY.")
            case _, {"error": {"message": message}}:
                raise LagunaError(f"The server at {self.url} says: {message}")
        raise LagunaError(f"The server at {self.url} does not answer {route}.")

    def _request(self, route: str) -> tuple[int, Any]:
        """The status and the JSON, or 0 and None. http.client uses no proxy, and follows no redirect."""
        url = urlsplit(self.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(kind(url.netloc, timeout=ANSWER_SECONDS)) as connection:
                headers = {"Authorization": f"Bearer {self.key}".encode()} if self.key else {}
                connection.request("GET", url.path + route, headers=headers)
                response = connection.getresponse()
                return response.status, json.loads(response.read(1 << 24))
        except (OSError, ValueError, OverflowError, http.client.HTTPException):
            return 0, None


@contextmanager
def private_server(options: Options, log: Path) -> Iterator[Server]:
    """`serve` with these keywords, on a free port, with a random key. It ends with the block or this process."""
    key = secrets.token_hex(16)
    with (
        log.open("ab") as output,
        log.open(encoding="utf-8", errors="replace") as lines,
        call_in_background(_serve, [options | {"port": 0, "api_key": key}], output, SAVING_SECONDS) as child,
    ):
        line = ""
        while not (match := re.search(r"(http://127\.0\.0\.1:\d+)/v1", line)):
            if line.startswith("Error: ") and line.endswith("\n"):
                raise LagunaError(line.removeprefix("Error: ").strip())
            if line.endswith("\n"):  # such as a notice of lossy settings
                note(line.rstrip())
                line = ""
            has_ended = child.poll() is not None
            line += (more := lines.readline())
            if not more and has_ended:
                raise LagunaError(f"The server ended as it started, with status {child.returncode}.")
            time.sleep(0 if more else 0.05)
        yield Server(match[1], key)
        if child.poll() is not None:
            last = "".join(lines.readlines()[-20:]).rstrip()
            note(f"The server ended before the agent did, with status {child.returncode}.\n{last}".rstrip())


def _serve(options: Options) -> None:
    with plain_errors():
        serve(**options)
