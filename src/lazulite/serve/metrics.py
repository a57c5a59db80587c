"""What /metrics reports. No label holds anything that a client wrote."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lazulite.engine import Engine

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES = {
    "running": ("requests_running", "Replies that have a row in the batch."),
    "waiting": ("requests_waiting", "Replies that wait for a row."),
    "nbytes": ("cache_bytes", "Memory for the state of replies and prefixes."),
}


class Metrics:
    """One server's metrics. Those of its `engines` are read when they are asked for."""

    def __init__(self, engines: Callable[[], Mapping[str, Engine]]) -> None:
        self._engines = engines
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._responses = Counter(
            "lazulite_responses", "HTTP responses.", ["path", "status"], registry=registry
        )
        self.first_token, self.reply = (
            Histogram(
                f"lazulite_{name}_seconds", text, ["model"], registry=registry, buckets=_SECONDS
            )
            for name, text in (
                ("first_token", "From a request's arrival to its first token."),
                ("reply", "From a request's arrival to its last token."),
            )
        )

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for model, engine in self._engines().items():
            for attribute, (name, text) in _GAUGES.items():
                gauge = GaugeMetricFamily(f"lazulite_{name}", text, labels=["model"])
                families.setdefault(name, gauge).add_metric([model], getattr(engine, attribute))
            for name, count in dataclasses.asdict(engine.counters).items():
                text = f"The engine's {name.replace('_', ' ')}."
                counter = CounterMetricFamily(f"lazulite_{name}", text, labels=["model"])
                families.setdefault(name, counter).add_metric([model], count)
        yield from families.values()

    def counting(self, app: ASGIApp, paths: Collection[str]) -> ASGIApp:
        """The app, with its responses counted under these paths or "other"."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def noting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    path = scope["path"] if scope["path"] in paths else "other"
                    self._responses.labels(path, message["status"]).inc()
                await send(message)

            await app(scope, receive, noting)

        return counted
