"""The serving side, put together: every interface, behind one gate, on one port."""

import logging
import ssl
from collections.abc import Callable, Iterable

import trio

from relay.config.errors import BadSetting
from relay.config.settings import Settings, TlsSettings
from relay.net.listeners import open_listeners
from relay.net.port import Port
from relay.net.tls import certificate_expiry, server_context
from relay.serve.children import ChildService
from relay.serve.evaluation import evaluation_routes
from relay.serve.fanout import Fanout
from relay.serve.flags import FlagsEndpoint
from relay.serve.fleet import FleetEndpoints
from relay.serve.gate import Gate
from relay.serve.health import Health
from relay.serve.metrics import Metrics
from relay.serve.routes import Route
from relay.serve.streams import Streams
from relay.serve.sync import SyncService
from relay.state.access import WAY_IN
from relay.state.node import NodeState
from relay.watch import Reloading

log = logging.getLogger(__name__)

LAST_WORDS_SECS = 0.05  # For the last statuses to reach the kernel.


class Server:
    def __init__(
        self,
        state: NodeState,
        settings: Settings,
        operator_routes: Callable[[Fanout], Iterable[Route]],
    ) -> None:
        """Raises BadSetting if the certificate cannot be used."""
        self._state, self._settings = state, settings
        self._streams = streams = Streams(state, settings.max_stream_secs)
        self._fanout = fanout = Fanout(state, settings.stall_secs, settings.min_read_bytes_per_sec)
        self._metrics = Metrics(state, lambda: self._port.connections)
        self._tls = tls = _certificate(state, settings.tls) if settings.tls else None
        self.gate = Gate(
            state,
            [
                *SyncService(state, streams, fanout).routes(),
                *ChildService(state, streams, fanout).routes(),
                *(FlagsEndpoint(state).routes() if settings.sync_http_enabled else []),
                *evaluation_routes(state, streams, fanout, settings.cors_origins),
                *operator_routes(fanout),
                *FleetEndpoints(state, streams, private=settings.policy().private).routes(),
                *Health(state).routes(),
                *self._metrics.routes(),
            ],
        )
        self._port: Port = Port(
            http=self.gate.http,
            grpc=self.gate.grpc,
            quick_grpc=self.gate.quick_grpc,
            tls=(lambda: tls.value) if tls else None,
            idle_secs=settings.idle_secs,
            max_connections=settings.max_connections,
            stall_secs=settings.stall_secs,
            on_problem=lambda message: state.problems.mention("port", "connection", message),
        )

    async def start(self, nursery: trio.Nursery) -> None:
        """Open the port. Raises BadSetting."""
        state, settings = self._state, self._settings
        try:
            listeners = await open_listeners(settings.listen, settings.sync_port)
        except OSError as error:
            raise BadSetting(str(error)) from None
        number = listeners[0].socket.getsockname()[1]
        nursery.start_soon(self._fanout.run)
        await nursery.start(self._port.serve, listeners)
        nursery.start_soon(self._metrics.run)
        if self._tls:
            nursery.start_soon(self._tls.run, state.problems)

        secure = " with TLS" if self._tls else ""
        log.info("%s is listening on %s port %d%s", state.name, settings.listen, number, secure)
        if state.access.reads_need_a_key:
            log.info("reads need a key: %s", WAY_IN)

    async def drain(self, secs: float) -> None:
        """Fail readiness first, keep answering, and end the streams a few at a time."""
        log.info("shutting down: ending %d streams over %g s", self._state.subscribers, secs)
        self._state.draining = True
        self._state.store.announce()
        self._port.drain()
        await self._streams.drain(secs)
        await trio.sleep(LAST_WORDS_SECS)


def _certificate(state: NodeState, tls: TlsSettings) -> Reloading[ssl.SSLContext]:
    files = tls.cert_file, tls.key_file, tls.client_ca_file

    def load() -> ssl.SSLContext:
        context = server_context(*files)
        state.meters.set("certificate_expiry_timestamp", certificate_expiry(tls.cert_file))
        return context

    try:
        return Reloading("TLS certificate", files, load)
    except ValueError as error:
        raise BadSetting(str(error)) from None
