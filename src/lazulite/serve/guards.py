"""Who may talk to the server: by the name that they use for it, their origin and their key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from lazulite.serve.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")
_KEY = re.compile(r"[!-~]+")


@dataclass
class Access:
    """The rules for a server that listens on `host`."""

    host: str
    api_key: str | None = field(repr=False)
    origins: Collection[str]
    hosts: Collection[str]

    def __post_init__(self) -> None:
        if self.api_key is not None and not _KEY.fullmatch(self.api_key):
            raise ValueError("The API key must be printable ASCII with no spaces, and not empty.")
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(
                f"Other machines can reach {self.host or 'that address'}, so it needs a key. "
                "Set --api-key or LAZULITE_API_KEY."
            )
        self.origins = {origin.lower().removesuffix("/") for origin in self.origins}
        for origin in self.origins:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise ValueError(f"{origin!r} is no origin. Write it as https://example.com.")
        for name in self.hosts:
            if name != "*" and _name_in(name) is None:
                raise ValueError(f"{name!r} is no host's name. Write it as llm.example.com.")
        self.hosts = {_name_in(name) or name for name in self.hosts} | {self.host.lower()}
        if self.api_key is None and "*" in {*self.origins, *self.hosts}:
            raise ValueError("With * any web page could use the server, so it needs --api-key.")

    def check_source(self, headers: Headers) -> None:
        """Refuse what a foreign web page may have sent, even through a name that it has rebound."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if "host" in headers and not self._is_ours(_name_in(host)):
            raise ApiError(403, f"The Host {host:.100} is not allowed. See --allow-host.")
        allowed = {*self.origins, f"http://{host}", f"https://{host}"}
        if origin is not None and not allowed & {origin.lower(), "*"}:
            raise ApiError(403, f"The Origin {origin:.100} is not allowed. See --allow-origin.")

    def check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [
            bearer.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        ]
        # Digests have one length, so the time does not tell the key's.
        if not sum(hmac.compare_digest(_digest(key), _digest(self.api_key)) for key in offered):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _is_ours(self, name: str | None) -> bool:
        if name is None:
            return False
        if name in self.hosts or "*" in self.hosts or is_loopback(name):
            return True
        # Only a name can be rebound.
        return _address(name) is not None and not is_loopback(self.host)


def guarded(app: ASGIApp, access: Access, public: Collection[str]) -> ASGIApp:
    """The app under those rules. The `public` paths need no key."""

    async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in public:
            access.check_key(Headers(scope=scope))
        await app(scope, receive, send)

    inner = _refusing(with_key)
    if access.origins:
        inner = CORSMiddleware(inner, list(access.origins), ["GET", "POST"], ["*"])

    async def from_known_source(scope: Scope, receive: Receive, send: Send) -> None:
        access.check_source(Headers(scope=scope))
        await inner(scope, receive, send)

    return _refusing(from_known_source)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def _refusing(app: ASGIApp) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except ApiError as error:
            await error.response(scope)(scope, receive, send)

    return answer


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _name_in(host: str) -> str | None:
    """A Host header without its port."""
    match = _HOST.fullmatch(host.lower())
    return match and (match[1] or match[2])


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
