"""Errors, in the shape that each protocol gives them."""

import logging
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from lazulite.files.errors import abridged
from lazulite.serve.wire import json_response

_log = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ApiError(Exception):
    """A request that gets no answer, with its HTTP status and the field that is to blame."""

    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, abridged(message), code, param

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES[429] if self.status == 429 else kind
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, scope: Scope) -> Response:
        """The error as the client of this request expects it."""
        is_anthropic = scope["path"].startswith("/v1/messages")
        is_anthropic |= "anthropic-version" in Headers(scope=scope)
        content = self.for_anthropic() if is_anthropic else self.for_openai()
        return json_response(content, self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    """The library refuses bad input with a ValueError. Any other exception is our fault."""
    if isinstance(error, ApiError):
        return error
    return ApiError(400, str(error)) if isinstance(error, ValueError) else internal_error(error)


def internal_error(error: Exception) -> ApiError:
    """A failure that no client is to blame for."""
    if isinstance(error, MemoryError):
        return ApiError(503, "The server has run out of memory. Try a shorter prompt, or later.")
    _log.error("A request failed.", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
