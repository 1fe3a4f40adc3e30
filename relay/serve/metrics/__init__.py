"""Metrics: Prometheus text at /metrics, and OTLP when the standard OTEL_ variables ask for it.

A node that nobody monitors does not so much as import OpenTelemetry.
"""

import os
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import trio
from grpclib import GRPCError, Status

from relay.net.http import Request, Response
from relay.serve.metrics.catalog import read
from relay.serve.routes import GET, NOT_CACHED, OpenHttpRoute, Route
from relay.signals import tick_after
from relay.state.meters import MAX_SAMPLES
from relay.state.node import NodeState

if TYPE_CHECKING:
    from relay.serve.metrics.telemetry import Telemetry

PROMETHEUS_TEXT = ("Content-Type", "text/plain; version=0.0.4; charset=utf-8")

LAG_PROBE_SECS = 0.2
LAG_WINDOW_SECS = 60  # No stall falls between two scrapes at Prometheus's default interval.
UPDATE_SECS = 1  # What OTLP exports is at most this old.
LAST_EXPORT_SECS = 2  # A receiver that is down must not hold up shutdown.


class Metrics:
    def __init__(self, state: NodeState, connections: Callable[[], int]) -> None:
        self._state, self._connections = state, connections
        self._disabled = _setting("OTEL_SDK_DISABLED") == "true"
        self._otlp = not self._disabled and self._wants_otlp()
        self._lags = deque([0.0], maxlen=round(LAG_WINDOW_SECS / LAG_PROBE_SECS))
        self._telemetry: Telemetry | None = None
        self._turn = trio.Lock()

    def routes(self) -> list[Route]:
        return [OpenHttpRoute("/metrics", GET, self._scrape)]

    async def run(self) -> None:
        if self._disabled:
            return
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._measure_lag)
                while True:
                    await trio.sleep(UPDATE_SECS)
                    if self._otlp or len(self._state.meters.samples) > MAX_SAMPLES // 2:
                        async with self._turn:
                            await self._update()
        finally:
            if self._otlp and self._telemetry:
                with trio.move_on_after(LAST_EXPORT_SECS, shield=True):
                    await trio.to_thread.run_sync(self._telemetry.close, abandon_on_cancel=True)

    async def _scrape(self, request: Request) -> Response:
        async with self._turn:
            if not (telemetry := await self._update()):
                cause = "OTEL_SDK_DISABLED is set, or /health/detail names a bad OTEL_ variable"
                raise GRPCError(Status.NOT_FOUND, f"the metrics are off: {cause}")
            text = await trio.to_thread.run_sync(telemetry.prometheus_text)
        return Response(200, (PROMETHEUS_TEXT, NOT_CACHED), text)

    async def _update(self) -> Telemetry | None:
        state = self._state
        while self._telemetry is None:
            if self._disabled:
                return None
            try:
                self._telemetry = await trio.to_thread.run_sync(self._load)
            except Exception as error:  # Of many kinds, for a bad variable. None may stop the node.
                if self._otlp:
                    self._do_without_otlp(str(error))
                else:
                    self._disabled = True
                    state.problems.report("metrics", "metrics", str(error), outcome="they are off")
        state.meters.set("connections", self._connections())
        state.meters.set("event_loop_lag", round(max(self._lags), 4))
        values, samples = read(state), state.meters.take_samples()
        with trio.CancelScope(shield=True):  # The samples are nowhere else now.
            await trio.to_thread.run_sync(self._telemetry.update, values, samples)
        return self._telemetry

    def _load(self) -> Telemetry:
        from relay.serve.metrics.telemetry import Telemetry

        return Telemetry(self._state.name, otlp=self._otlp)

    async def _measure_lag(self) -> NoReturn:
        while True:
            due = tick_after(LAG_PROBE_SECS)
            await trio.sleep_until(due)
            self._lags.append(trio.current_time() - due)

    def _wants_otlp(self) -> bool:
        """The standard's default is to export to localhost. Here someone has to ask."""
        if exporters := _setting("OTEL_METRICS_EXPORTER"):
            asked = "otlp" in map(str.strip, exporters.split(","))
        else:
            asked = bool(_otlp_setting("ENDPOINT"))
        if asked and (protocol := _otlp_setting("PROTOCOL")) not in ("", "http/protobuf"):
            self._do_without_otlp(f"the protocol must be http/protobuf, not {protocol}")
            return False
        return asked

    def _do_without_otlp(self, cause: str) -> None:
        self._otlp = False
        self._state.problems.report("OTLP", "otlp", cause, outcome="only /metrics has the metrics")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_METRICS_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")
