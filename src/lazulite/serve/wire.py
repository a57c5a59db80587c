"""JSON and server-sent events as bytes."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

# In ASCII, no client can take a character of a reply for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def event(content: object) -> str:
    """An event with no name."""
    return f"data: {_encode(content)}\n\n"


def named_event(kind: str, /, **fields: Any) -> str:
    """An event that has its type as its name, and as a field too."""
    return f"event: {kind}\n{event({'type': kind, **fields})}"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
