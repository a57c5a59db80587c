"""A server from its socket to its last reply."""

import asyncio
import contextlib
import logging
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

import lazulite.core as mx
from lazulite.formats.sources import Source
from lazulite.serve import limits
from lazulite.serve.app import make_app
from lazulite.serve.catalog import Models, by_name, load_catalog
from lazulite.serve.errors import ApiError
from lazulite.serve.guards import Access
from lazulite.serve.service import Service

_log = logging.getLogger(__name__)

_BACKLOG = 2048
# Longer than load balancers keep an idle connection, or they would send on one as it closes.
_KEEP_ALIVE_SECONDS = 75
_LAST_WORDS_SECONDS = 5


class Server:
    """Serves models from threads of its own, for the length of a `with` block.

    Entering it listens, and returns once the models have loaded. Leaving it drains.

    Args:
        models: One source as for `load`, several, or a dict from the names that requests use.
            Models that embed or rerank may be among them.
        adapters: LoRA adapters by name. A request asks for one as its model.
        host: The address to listen on. Any but a loopback address needs `api_key`.
        port: The port, or 0 for a free one.
        api_key: What each request must carry, but for /health and the chat page.
        allow_origins: Web origins whose pages may call the server.
        allow_hosts: Further names under which the server may be reached.
        parallel: The most replies that each model generates at once.
        max_queue: The most replies that may wait beyond those.
        max_memory: Bytes for the KV caches of all the models. By default, half of what the
            weights leave of the machine's memory.
        speculate: "auto" or "off", as for `stream_generate`.
        draft_model: A small model that guesses tokens for the first model that generates.
        kv_bits: As for `stream_generate`.
        drain_seconds: How long replies may go on once the server is told to stop.
        tokenizer, dtype, quantize, max_damage, model_code: As for `load`.

    Attributes:
        url: Where it listens, once it does.
    """

    def __init__(
        self,
        models: Models,
        *,
        adapters: Mapping[str, Source] | None = None,
        host: str = "127.0.0.1",
        port: int = 8080,
        api_key: str | None = None,
        allow_origins: Sequence[str] = (),
        allow_hosts: Sequence[str] = (),
        parallel: int = 16,
        max_queue: int = 256,
        max_memory: int | None = None,
        speculate: Literal["auto", "off"] = "auto",
        draft_model: Source | None = None,
        kv_bits: int | None = None,
        drain_seconds: float = 60,
        tokenizer: Source | None = None,
        dtype: mx.Dtype | str | None = None,
        quantize: str | None = None,
        max_damage: float | None = None,
        model_code: Source | None = None,
    ) -> None:
        counts = {"parallel": (parallel, 1), "max_queue": (max_queue, 0), "port": (port, 0)}
        if max_memory is not None:
            counts["max_memory"] = max_memory, 1
        for name, (count, least) in counts.items():
            if not isinstance(count, Integral) or count < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}.")
        sources = by_name(models)
        if tokenizer is not None and len(sources) > 1:
            raise ValueError("A tokenizer can be named only for a single model.")
        self.url = ""
        self._on_loaded: Callable[[], object] = lambda: None
        self._access = Access(host, api_key, _listed(allow_origins), _listed(allow_hosts))
        self._port, self._drain_seconds = port, drain_seconds
        self._capacity = parallel * len(sources) + max_queue
        loading = {"tokenizer": tokenizer, "dtype": dtype, "quantize": quantize}
        self._load = partial(
            load_catalog,
            sources,
            adapters or {},
            draft_model=draft_model,
            max_memory=max_memory,
            max_damage=max_damage,
            loading={**loading, "model_code": model_code},
            running={"max_rows": parallel, "speculate": speculate, "kv_bits": kv_bits},
        )

    def __enter__(self) -> Self:
        listener = _listen(self._access.host, self._port)
        host = self._access.host
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        loop = asyncio.new_event_loop()
        self._service = Service(loop, self._capacity)
        config = uvicorn.Config(
            make_app(self._service, self._access),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._run, args=(loop, listener), name="lazulite-http", daemon=True
        )
        self._thread.start()
        try:
            catalog = self._load()
            self._on_loaded()
            self._service.catalog = catalog
        except BaseException:
            self._stop(0)
            raise
        _log.info("Serving %s at %s", ", ".join(catalog.models), self.url)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop(self._drain_seconds)

    def _run(self, loop: asyncio.AbstractEventLoop, listener: socket.socket) -> None:
        with listener, asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._http.serve([listener]))

    def _stop(self, seconds: float) -> None:
        """Take no more connections, and give those that there are so long to finish."""
        self._service.is_draining = self._http.should_exit = True
        try:
            self._thread.join(seconds)
        finally:
            self._service.worker.refuse(ApiError(503, "The server has shut down."))
            self._thread.join(_LAST_WORDS_SECONDS)
            self._http.force_exit = True
            self._service.close()
            self._thread.join(_LAST_WORDS_SECONDS)


def serve(models: Models, **options: Any) -> None:
    """Run a `Server` with these arguments until SIGTERM or Ctrl-C, and then let it drain."""
    server, terminated = Server(models, **options), threading.Event()
    with contextlib.ExitStack() as running:
        if threading.current_thread() is threading.main_thread():
            running.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            # Until the models have loaded there is nothing to drain, and it may end the process.
            server._on_loaded = partial(signal.signal, signal.SIGTERM, lambda *_: terminated.set())
        running.enter_context(server)
        running.callback(_log.info, "Finishing the replies under way. Ctrl-C ends them now.")
        # A signal that another thread received does not end the wait by itself.
        while not terminated.wait(0.2):
            pass


class _Connection(H11Protocol):
    """Closes a connection that does not get to the end of a request's headers in time."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(limits.PATIENCE_SECONDS)

    def on_response_complete(self) -> None:
        self._watch(_KEEP_ALIVE_SECONDS + limits.PATIENCE_SECONDS)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch(None)
        super().connection_lost(exc)

    def _watch(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = (
            None if seconds is None else self.loop.call_later(seconds, self._close_if_idle)
        )

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise OSError(f"Cannot listen on {host}, port {port}: {cause}. Try another.") from None
    # Connections inherit these. Each token leaves at once, and a client that stops reading is
    # dropped.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        patience = int(limits.PATIENCE_SECONDS * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
    return listener
