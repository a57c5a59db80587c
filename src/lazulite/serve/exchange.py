"""One POST, from its body on. The work never waits for the client, and ends with it."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lazulite.serve import limits
from lazulite.serve.errors import ApiError, as_api_error

_PING_SECONDS = 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Outbox:
    """What is yet to be sent: one whole response, or a stream of events."""

    def __init__(self) -> None:
        self._whole: Response | None = None
        self._events: list[str] = []
        self._unsent = 0
        self._is_closed = False
        self._changed = asyncio.Event()
        self._ping: asyncio.TimerHandle | None = None

    @property
    def is_far_behind(self) -> bool:
        return self._unsent > limits.UNSENT_BYTES

    def write(self, events: str) -> None:
        """Add to the stream. The first call starts it."""
        self._events.append(events)
        self._unsent += len(events)
        self._changed.set()

    def close(self, whole: Response | None) -> None:
        """End the stream, or give the response that stands in its place."""
        self._whole, self._is_closed = whole, True
        self._changed.set()

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._changed.wait()
        if self._whole is not None:
            await self._whole(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._keep_alive("")
        try:
            goes_on = True
            while goes_on:
                await self._changed.wait()
                self._changed.clear()
                body, goes_on = "".join(self._events).encode(), not self._is_closed
                self._events, self._unsent = [], 0
                await send({"type": "http.response.body", "body": body, "more_body": goes_on})
        finally:
            assert self._ping is not None
            self._ping.cancel()

    def _keep_alive(self, comment: str = ": ping\n\n") -> None:
        """Proxies and clients give up on a stream that is silent while a long prompt is read."""
        self.write(comment)
        self._ping = asyncio.get_running_loop().call_later(_PING_SECONDS, self._keep_alive)


class Uploads:
    """Reads bodies, within limits on each and on all of them together."""

    def __init__(self) -> None:
        self._arriving = 0

    async def read(self, scope: Scope, receive: Receive) -> bytearray | None:
        """The body, or None if the client has left."""
        body = bytearray()
        self._check(int(Headers(scope=scope).get("content-length", 0)))
        try:
            async with asyncio.timeout(limits.PATIENCE_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message["body"]
                    self._arriving += len(message["body"])
                    self._check(len(body))
                    if not message["more_body"]:
                        return body
                    if self._arriving > limits.UPLOADING_BYTES:
                        raise ApiError(429, "Too many large requests are arriving. Try again soon.")
        except TimeoutError:
            seconds = limits.PATIENCE_SECONDS
            raise ApiError(408, f"The request did not arrive within {seconds} seconds.") from None
        finally:
            self._arriving -= len(body)
        return None

    def _check(self, size: int) -> None:
        if size > limits.BODY_BYTES:
            raise ApiError(413, f"The request is larger than {limits.BODY_BYTES >> 20} MiB.")


# It returns a response, or else writes a stream.
Handler = Callable[[bytearray, Outbox], Awaitable[Response | None]]


class Exchange:
    """An ASGI app that runs `handler` on the body, and cancels it if the client leaves."""

    def __init__(self, handler: Handler, uploads: Uploads) -> None:
        self._handler, self._uploads = handler, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (body := await self._uploads.read(scope, receive)) is None:
            return
        outbox = Outbox()
        answering = asyncio.ensure_future(self._answer(scope, body, outbox))
        # After the body, the only message is that the client has left.
        ends = [*map(asyncio.ensure_future, (outbox.deliver(scope, receive, send), receive()))]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (answering, *ends):
                task.cancel()

    async def _answer(self, scope: Scope, body: bytearray, outbox: Outbox) -> None:
        try:
            outbox.close(await self._handler(body, outbox))
        except Exception as error:
            outbox.close(as_api_error(error).response(scope))
