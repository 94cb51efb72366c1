"""What surrounds every route: the bearer token, and Prometheus's counts."""

import os
from hmac import compare_digest
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# These hold no pick and no measurement, and a browser or a health check asks for them without a token.
_OPEN_PATHS = ("/", "/healthz", "/docs", "/openapi.json")
_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "gemmpick_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "gemmpick_request_seconds", "Time to answer.", ["route"], buckets=_BUCKETS_S, registry=registry
        )
        self._series: dict[tuple[str, int], tuple[Any, Any]] = {}
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # the workers count in files there
            self._registry = CollectorRegistry()
            MultiProcessCollector(self._registry)
        else:
            ProcessCollector(registry=registry)

    def observe(self, route: str, status: int, seconds: float) -> None:
        if (series := self._series.get((route, status))) is None:
            series = self._series[route, status] = (
                self._requests.labels(route, status),
                self._seconds.labels(route),
            )
        series[0].inc()
        series[1].observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class Guard:
    def __init__(self, app: ASGIApp, token: str, metrics: Metrics) -> None:
        self._app, self._token, self._metrics = app, token.encode(), metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if self._token and not self._admits(scope):
                detail = "this service needs the header `Authorization: Bearer TOKEN`, with its token"
                await JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})(
                    scope, receive, note_status
                )
            else:
                await self._app(scope, receive, note_status)
        finally:
            # A client chooses the path, so only those of routes become labels.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.observe(route, status, perf_counter() - started)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"] in _OPEN_PATHS or scope["path"].startswith("/page/"):
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and compare_digest(given.strip(), self._token)
