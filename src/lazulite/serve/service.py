"""What the routes do: admit a request, prepare it on a thread, and follow it through the worker."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
from starlette.responses import Response

from lazulite.embedding import Encoded
from lazulite.serve.catalog import Catalog, Generator
from lazulite.serve.choices import Choice, Update
from lazulite.serve.errors import ApiError, as_api_error
from lazulite.serve.exchange import Outbox
from lazulite.serve.metrics import Metrics
from lazulite.serve.planning import Plan, chat_prompt
from lazulite.serve.protocols.encoding import EncodingBody
from lazulite.serve.protocols.fields import GenerationBody, Writer
from lazulite.serve.protocols.messages import CountBody
from lazulite.serve.wire import json_response
from lazulite.serve.worker import News, Worker

_T = TypeVar("_T")

# Enough that a few slow schemas or long prompts leave threads for the other requests.
_PREPARING_THREADS = 16
_TOKENS_AT_ONCE = 1024  # of texts to embed, between two steps of the engines


class Service:
    """A server's state. Its methods run on the event loop.

    Attributes:
        catalog: The models, once they have loaded.
        is_draining: Whether it takes no more requests.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, capacity: int) -> None:
        self.catalog: Catalog | None = None
        self.is_draining = False
        self.worker = Worker(loop)
        self.metrics = Metrics(lambda: self.catalog.engines if self.catalog else {})
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "lazulite-requests")
        self._capacity, self._admitted = capacity, 0

    def ready(self) -> Catalog:
        """The models, or a refusal while they load."""
        if self.catalog is None:
            raise ApiError(503, "The server is loading its models.")
        return self.catalog

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.worker.close()

    async def generate(
        self, kind: type[GenerationBody], raw: bytearray, outbox: Outbox
    ) -> Response | None:
        """Answer a request for text."""
        catalog, arrived = self.ready(), time.perf_counter()

        def prepare() -> tuple[bool, Writer]:
            body = kind.parse(raw)
            return body.stream, body.writer(catalog.find(body.model, Generator)[1])

        with self._places(1):
            is_stream, writer = await self._aside(prepare)
        with self._places(len(writer.plan.choices)):
            if is_stream:
                await self._stream(writer, arrived, outbox)
                return None
            await self._follow(writer.plan, arrived, lambda update: None)
        return await self._aside(lambda: json_response(writer.whole()))

    async def count_tokens(self, raw: bytearray, outbox: Outbox) -> Response:
        """Answer with the length of a conversation's prompt."""
        catalog = self.ready()

        def count() -> int:
            body = CountBody.parse(raw)
            _, model = catalog.find(body.model, Generator)
            return len(chat_prompt(model, body.conversation())[0])

        with self._places(1):
            return json_response({"input_tokens": await self._aside(count)})

    async def encode(self, kind: type[EncodingBody], raw: bytearray, outbox: Outbox) -> Response:
        """Answer a request for embeddings or scores."""
        catalog = self.ready()
        with self._places(1):
            job = await self._aside(lambda: kind.parse(raw).job(catalog))
            results = [
                await self.worker.compute(partial(_as_numpy, job.run, texts))
                for texts in _portions(job.texts)
            ]
            return await self._aside(lambda: json_response(job.answer(np.concatenate(results))))

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        """Hold places in the queue. An idle server has room for any request."""
        if self._admitted and self._admitted + count > self._capacity:
            message = (
                f"The server has {self._admitted} replies under way or waiting. Try again soon."
            )
            raise ApiError(429, message, code="queue_full")
        self._admitted += count
        try:
            yield
        finally:
            self._admitted -= count

    async def _aside(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._threads.submit(work))

    async def _stream(self, writer: Writer, arrived: float, outbox: Outbox) -> None:
        def write(update: Update) -> None:
            if outbox.is_far_behind:
                raise ApiError(408, "The client has fallen too far behind this stream.")
            if events := writer.add(update):
                outbox.write(events)

        outbox.write(writer.start())
        try:
            await self._follow(writer.plan, arrived, write)
            outbox.write(writer.finish())
        except Exception as error:
            outbox.write(writer.fail(as_api_error(error)))

    async def _follow(self, plan: Plan, arrived: float, report: Callable[[Update], None]) -> None:
        """Generate the plan's choices to their ends. However this ends, their rows are freed."""
        engine, inbox = plan.model.engine, asyncio.Queue[News]()
        unfinished, has_begun = {choice.reply: choice for choice in plan.choices}, False
        self.worker.add(engine, list(unfinished), inbox)
        try:
            while unfinished:
                reply, pieces = await inbox.get()
                if (choice := unfinished.get(reply)) is None:
                    continue
                if isinstance(pieces, ApiError):
                    raise ApiError(pieces.status, pieces.message)
                if not has_begun:
                    has_begun = True
                    self._observe(self.metrics.first_token, plan, arrived)
                for piece in pieces:
                    report(choice.add(piece))
                    if choice.finish_reason or choice.is_over_budget:
                        self.worker.cancel(engine, reply)
                        del unfinished[reply]
                        break
                if choice.is_over_budget and await self._end_reasoning(choice, report):
                    unfinished[choice.reply] = choice
                    self.worker.add(engine, [choice.reply], inbox)
            self._observe(self.metrics.reply, plan, arrived)
        finally:
            for reply in unfinished:
                self.worker.cancel(engine, reply)

    async def _end_reasoning(self, choice: Choice, report: Callable[[Update], None]) -> bool:
        """Write the end of the reasoning for the model. Is there room for an answer?"""
        budget, choice.budget = choice.budget, None
        assert budget is not None
        said = choice.tokens + [token for _, token in budget.closer]
        if (reply := await self._aside(partial(budget.resume, said))) is None:
            report(Update(choice, choice.finish("length"), None))
            return False
        for text, token in budget.closer:
            report(Update(choice, choice.read(text, token), None))
        choice.reply = reply
        return True

    def _observe(self, histogram: Any, plan: Plan, since: float) -> None:
        histogram.labels(plan.model.name).observe(time.perf_counter() - since)


def _portions(texts: Sequence[Encoded]) -> Iterator[Sequence[Encoded]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text.tokens)
        if size >= _TOKENS_AT_ONCE or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


def _as_numpy(run: Callable[[Sequence[Encoded]], Any], texts: Sequence[Encoded]) -> Any:
    return np.array(run(texts))
