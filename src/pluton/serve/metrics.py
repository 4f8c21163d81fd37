"""The server's Prometheus metrics."""

import time
from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pluton.serve.request_handler import RequestHandler

_LATENCY_BUCKETS = (0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class ServerMetrics:
    def __init__(self, get_engine_stats: Callable[[], Mapping[str, int]]) -> None:
        """`get_engine_stats` returns the current value of each gauge, by name."""
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "pluton_requests", "Generation requests.", ["route", "status"], registry=registry
        )
        self._tokens = Counter("pluton_tokens", "Tokens, by kind.", ["kind"], registry=registry)
        self._duration, self._first_token = (
            Histogram(
                f"pluton_{name}_seconds", description, buckets=_LATENCY_BUCKETS, registry=registry
            )
            for name, description in (
                ("request", "End-to-end request latency."),
                ("first_token", "Time to first token of streamed requests."),
            )
        )
        for name in get_engine_stats():
            gauge = Gauge(f"pluton_{name}", "The engine's current count.", registry=registry)
            gauge.set_function(lambda name=name: get_engine_stats()[name])  # type: ignore[misc]

    def record_request(
        self, route: str, status: int, handler: RequestHandler | None, arrival_time: float
    ) -> None:
        self._requests.labels(route, status).inc()
        if handler:
            usage = handler.get_usage()
            self._tokens.labels("prompt").inc(usage["prompt_tokens"])
            self._tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
            self._tokens.labels("generated").inc(handler.generated_tokens)
            self._duration.observe(time.monotonic() - arrival_time)
            if handler.first_token_time:
                self._first_token.observe(handler.first_token_time - arrival_time)
