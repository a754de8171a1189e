"""Errors, and their JSON in each protocol."""

from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from laguna_lab.errors import ContextError, LagunaError


class Refusal(LagunaError):
    """An error that has its own HTTP status, and may name OpenAI's error code and the field at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def unsupported(name: str, why: str = "") -> Refusal:
    return Refusal(400, f"{name[:100]} is not supported{why}.", "unsupported_parameter", name[:100])


def shutting_down() -> Refusal:
    return Refusal(503, "The server is shutting down.", "shutting_down")


def openai_error(error: LagunaError) -> dict[str, Any]:
    """Clients recognize a full context by this code and wording, and then shorten their history."""
    refusal = error if isinstance(error, Refusal) else Refusal(400, str(error))
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
    code = "context_length_exceeded" if isinstance(error, ContextError) else refusal.code
    kind = kinds.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": refusal.param, "code": code}}


def anthropic_error(error: LagunaError) -> dict[str, Any]:
    """Anthropic's clients recognize a full context by the words "prompt is too long" instead."""
    kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
    kinds |= {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
    message = str(error)
    if isinstance(error, ContextError):
        tokens, context = error.args
        message = f"prompt is too long: {tokens} tokens > {context} maximum. {message}"
    return {
        "type": "error",
        "error": {"type": kinds.get(status_of(error), "invalid_request_error"), "message": message},
    }


def status_of(error: LagunaError) -> int:
    return error.status if isinstance(error, Refusal) else 400


def error_response(error: LagunaError, scope: Scope) -> JSONResponse:
    """In the format of the protocol that the client speaks."""
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    headers = {429: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status_of(error))
    return JSONResponse((anthropic_error if is_anthropic else openai_error)(error), status_of(error), headers)
