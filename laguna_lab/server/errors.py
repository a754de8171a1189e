"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from ..errors import ContextError, LagunaError


class Refusal(LagunaError):
    """An error that has its own HTTP status, and may name OpenAI's error code and the field at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def as_refusal(error: LagunaError) -> Refusal:
    """Clients match the code and the words of a ContextError, to start shortening their history."""
    if isinstance(error, Refusal):
        return error
    return Refusal(400, str(error), "context_length_exceeded" if isinstance(error, ContextError) else None)


def error_body(refusal: Refusal) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    message = str(refusal).encode(errors="backslashreplace").decode()
    kind = kinds.get(refusal.status, "invalid_request_error")
    param = refusal.param and refusal.param.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": param, "code": refusal.code}}


def error_response(refusal: Refusal) -> JSONResponse:
    headers = {429: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}.get(refusal.status)
    return JSONResponse(error_body(refusal), refusal.status, headers)
