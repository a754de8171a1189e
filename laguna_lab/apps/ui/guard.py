"""Who may reach the app, and what its page may fetch."""

import base64
import logging
import re
import secrets
import socket
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from laguna_lab.apps.addresses import is_allowed_host, require_loopback
from laguna_lab.apps.server.guard import is_valid_key
from laguna_lab.apps.server.serving import listen
from laguna_lab.errors import LagunaError

log = logging.getLogger(__name__)

PORTS = range(7860, 7960)  # without --port, the first of these that is free

# Tells the browser to fetch nothing from another site, whatever an answer's Markdown asks for.
POLICY = (
    b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    b"base-uri 'self'; form-action 'self'; frame-ancestors 'self'"
)
_RELAY = re.compile(r"/(proxy=|file[=/]\s*\w+://)", re.IGNORECASE)  # Gradio's routes that fetch a URL for the page


def open_app_port(address: str, port: int | None, password: str | None) -> socket.socket:
    if password is not None and not password.strip():
        raise LagunaError("The password is empty. Give one, or leave --password out.")
    if not password:
        require_loopback(address, "Give --password, or set LAGUNA_LAB_PASSWORD.")
    elif not is_valid_key(password):
        log.warning("The password is also the API's key, and many clients can send only ASCII with no spaces.")
    address = address.strip("[]")
    for free in PORTS if port is None else ():
        with suppress(LagunaError):
            return listen(address, free)
    return listen(address, PORTS[0] if port is None else port)


def _is_from_another_site(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site only to loopback and over TLS. Elsewhere, the Origin tells."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] in ("cross-site", "same-site")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


class AppAccessMiddleware:
    """ASGI middleware that checks the app's password or Host, and sets the page's content security policy.

    It stands before every route of the page, because Gradio's own login leaves some of them open.
    """

    def __init__(self, app: ASGIApp, password: str | None) -> None:
        self.app, self.password = app, password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", POLICY)]
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self.app)(scope, receive, send_with_policy)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        if self.password:
            if not self._has_password(self.password, headers.get("authorization", "")):
                challenge = {"WWW-Authenticate": 'Basic realm="laguna-lab", charset="UTF-8"'}
                return PlainTextResponse("Give the password, with any user name.", 401, challenge)
        elif not is_allowed_host(headers.get("host", "")):
            return PlainTextResponse("With no password, the app answers only as localhost or 127.0.0.1.", 403)
        if _is_from_another_site(headers) and scope["path"] != "/":
            return PlainTextResponse("Another site may link to the app, and no more.", 403)
        if _RELAY.search(scope["path"]):
            return PlainTextResponse("The app fetches nothing from other sites.", 403)
        return None

    @staticmethod
    def _has_password(password: str, authorization: str) -> bool:
        try:
            given = base64.b64decode(authorization.partition(" ")[2]).partition(b":")[2]
        except ValueError:
            return False
        return secrets.compare_digest(given, password.encode(errors="surrogateescape"))
