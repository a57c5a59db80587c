"""The one thread that runs models. The event loop leaves it orders, and never waits for it."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lazulite.engine import Engine, Request
from lazulite.serve.errors import ApiError, as_api_error, internal_error
from lazulite.text.reply import Piece, Reply

_T = TypeVar("_T")
News: TypeAlias = tuple[Reply, list[Piece] | ApiError]


class _Row(NamedTuple):
    reply: Reply
    inbox: asyncio.Queue[News]


class Worker:
    """Steps each busy engine in turn, with at most one other computation between two rounds."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._rows: dict[Engine, dict[Request, _Row]] = {}
        self._computations: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._news: list[tuple[asyncio.Queue[News], News]] = []
        self._refusal: ApiError | None = None
        self._thread = threading.Thread(target=self._run, name="lazulite-models", daemon=True)
        self._thread.start()

    def add(self, engine: Engine, replies: Sequence[Reply], inbox: asyncio.Queue[News]) -> None:
        """Start on these replies together, and put their pieces in `inbox`."""
        self._orders.put(partial(self._add, engine, [_Row(reply, inbox) for reply in replies]))

    def cancel(self, engine: Engine, reply: Reply) -> None:
        """Free the reply's row before the next step."""
        self._orders.put(partial(self._end, engine, reply.request))

    async def compute(self, work: Callable[[], _T]) -> _T:
        """The result of `work`, which should take about as long as a step."""
        future: Future[_T] = Future()
        self._orders.put(partial(self._computations.append, (work, future)))
        return await asyncio.wrap_future(future)

    def refuse(self, error: ApiError) -> None:
        """End all that is under way with this error, and all that comes later."""
        self._orders.put(partial(self._refuse, error))

    def close(self) -> None:
        """End the thread, once its step is done."""
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            if self._computations or any(self._rows.values()):
                orders = [self._orders.get() for _ in range(self._orders.qsize())]
            else:
                orders = [self._orders.get()]
            if None in orders:
                return
            for order in filter(None, orders):
                order()
            for engine, rows in self._rows.items():
                if rows:
                    self._step(engine, rows)
                self._publish()
            if self._computations:
                self._compute(*self._computations.popleft())

    def _add(self, engine: Engine, rows: list[_Row]) -> None:
        for row in rows:
            self._rows.setdefault(engine, {})[row.reply.request] = row
            try:
                if self._refusal is None:
                    engine.add(row.reply.request)
                else:
                    self._end(engine, row.reply.request, self._refusal)
            except Exception as error:
                self._end(engine, row.reply.request, as_api_error(error))

    def _step(self, engine: Engine, rows: dict[Request, _Row]) -> None:
        try:
            advanced = engine.step()
        except Exception as error:
            failure = internal_error(error)
            for request in list(rows):
                self._end(engine, request, failure)
            return
        for request in advanced:
            reply, inbox = rows[request]
            try:
                self._news.append((inbox, (reply, reply.new_pieces(engine))))
            except Exception as error:
                self._end(engine, request, as_api_error(error))
            if request.finish_reason:
                rows.pop(request, None)

    def _end(self, engine: Engine, request: Request, error: ApiError | None = None) -> None:
        if row := self._rows[engine].pop(request, None):
            engine.cancel(request)
            if error is not None:
                self._news.append((row.inbox, (row.reply, error)))

    def _refuse(self, error: ApiError) -> None:
        self._refusal = error
        for engine, rows in self._rows.items():
            for request in list(rows):
                self._end(engine, request, error)

    def _compute(self, work: Callable[[], _T], future: Future[_T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        if self._refusal is not None:
            future.set_exception(self._refusal)
            return
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    def _publish(self) -> None:
        """Wake the event loop once, however many rows have news."""
        if self._news and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_deliver, self._news)
        self._news = []


def _deliver(news: list[tuple[asyncio.Queue[News], News]]) -> None:
    for inbox, item in news:
        inbox.put_nowait(item)
