"""A node, put together. Read down for start-up, and up for shutdown.

    upstream ─┐                  ┌─ gate ── port ── providers, flagd, child nodes
              ├──▶  state  ──▶ serve
    storage ──┘                  └─ fan-out

Flags flow one way. The three sides know nothing of each other, and meet only in `state`.
"""

import logging
import secrets
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import msgspec
import trio

from relay.config.address import FileAddress
from relay.config.errors import BadSetting
from relay.config.settings import Settings
from relay.kill_switch import KillSwitch
from relay.net.port import Port, open_listeners
from relay.net.tls import certificate_expiry, server_context
from relay.serve.children import ChildService
from relay.serve.evaluation import evaluation_routes
from relay.serve.fanout import Fanout
from relay.serve.flags import FlagsEndpoint
from relay.serve.fleet import FleetEndpoints
from relay.serve.gate import Gate
from relay.serve.health import Health
from relay.serve.metrics import Metrics
from relay.serve.streams import Streams
from relay.serve.sync import SyncService
from relay.sources import Sources
from relay.state.access import WAY_IN, Access
from relay.state.node import NodeState
from relay.state.source import Source
from relay.state.store import Store
from relay.storage.folder import default_state_dir, locked
from relay.watch import Reloading

log = logging.getLogger(__name__)

RELOADED = ("clients", "teams", "allow_anonymous", "client_stale_if_error_secs")
TICK_SECS = 0.5
LAST_WORDS_SECS = 0.05  # For the last statuses to reach the kernel.


@dataclass
class Node:
    settings: Settings
    state: NodeState
    state_dir: Path
    port: int
    gate: Gate
    streams: Streams
    server: Port
    sources: Sources

    def reconfigure(self, settings: Settings) -> None:
        """Take new clients, teams and secrets. Other settings wait for a restart."""
        live = {name: getattr(settings, name) for name in RELOADED}
        running = msgspec.structs.replace(self.settings, **live)
        self.state.access.set_policy(running.policy())
        self.sources.reconfigure(settings)
        if running.without_secrets() != settings.without_secrets():
            log.warning("only secrets, %s change without a restart", ", ".join(RELOADED))

    async def drain(self, secs: float) -> None:
        """Fail readiness first, keep answering, and end the streams a few at a time."""
        log.info("shutting down: ending %d streams over %g s", self.state.subscribers, secs)
        self.state.draining = True
        self.state.store.announce()
        self.server.drain()
        await self.streams.drain(secs)
        await trio.sleep(LAST_WORDS_SECS)


@asynccontextmanager
async def open_node(settings: Settings) -> AsyncIterator[Node]:
    """Run a node for the length of the block. One that cannot start raises BadSetting."""
    state = new_state(settings, secrets.token_hex(8))
    state_dir = settings.state_dir or default_state_dir(settings.sync_port)
    sources = Sources(state, settings, state_dir)
    failure = None
    with locked(state_dir, state.problems):
        async with trio.open_nursery() as nursery:
            try:
                kill_switch = KillSwitch(state, settings, state_dir)
                async with kill_switch.starting(nursery):
                    await sources.start(nursery)
                node = await _start_serving(
                    nursery, state, settings, state_dir, sources, kill_switch
                )
            except BadSetting as error:
                failure = error
            else:
                nursery.start_soon(sources.settle)
                nursery.start_soon(_tick, state)
                yield node
                await sources.save()
            nursery.cancel_scope.cancel()
    if failure:
        raise failure  # Outside the nursery, so that it is not wrapped in a group.


def new_state(settings: Settings, node_id: str) -> NodeState:
    if not settings.sources:
        raise BadSetting("there are no sources: give --uri, or [[sources]] in a --config file")
    sources = [
        Source(
            options.source_name,
            options.link_names,
            is_file=isinstance(options.address, FileAddress),
        )
        for options in settings.sources
    ]
    store = Store(node_id, sources, context=settings.context, fractional=settings.fractional)
    access = Access(store, settings.policy())
    return NodeState(
        node_id,
        settings.node_name,
        store,
        access,
        settings.ready_max_age_secs,
        settings.heartbeat_secs,
    )


async def _start_serving(
    nursery: trio.Nursery,
    state: NodeState,
    settings: Settings,
    state_dir: Path,
    sources: Sources,
    kill_switch: KillSwitch,
) -> Node:
    streams = Streams(state, settings.max_stream_secs)
    fanout = Fanout(state, settings.stall_secs, settings.min_read_bytes_per_sec)
    metrics = Metrics(state, lambda: server.connections)
    routes = [
        *Health(state).routes(),
        *metrics.routes(),
        *FleetEndpoints(state, streams, private=settings.policy().private).routes(),
        *SyncService(state, streams, fanout).routes(),
        *evaluation_routes(state, streams, fanout, settings.cors_origins),
        *ChildService(state, streams, fanout).routes(),
        *kill_switch.routes(fanout),
        *(FlagsEndpoint(state).routes() if settings.sync_http_enabled else []),
    ]
    gate = Gate(state, routes)
    nursery.start_soon(fanout.run)

    server = Port(
        http=gate.http,
        grpc=gate.grpc,
        tls=_start_tls(nursery, state, settings),
        idle_secs=settings.idle_secs,
        max_connections=settings.max_connections,
        stall_secs=settings.stall_secs,
        on_problem=lambda message: state.problems.mention("port", "connection", message),
    )
    try:
        listeners = await open_listeners(settings.listen, settings.sync_port)
    except OSError as error:
        raise BadSetting(str(error)) from None
    port = listeners[0].socket.getsockname()[1]
    await nursery.start(server.serve, listeners)
    nursery.start_soon(metrics.run)

    log.info(
        "%s is listening on %s port %d%s",
        state.name,
        settings.listen,
        port,
        " with TLS" * bool(settings.tls),
    )
    if state.access.reads_need_a_key:
        log.info("reads need a key: %s", WAY_IN)
    return Node(settings, state, state_dir, port, gate, streams, server, sources)


def _start_tls(
    nursery: trio.Nursery, state: NodeState, settings: Settings
) -> Callable[[], ssl.SSLContext] | None:
    if (tls := settings.tls) is None:
        return None
    files = tls.cert_file, tls.key_file, tls.client_ca_file

    def load() -> ssl.SSLContext:
        loaded = server_context(*files)
        state.meters.set("certificate_expiry_timestamp", certificate_expiry(tls.cert_file))
        return loaded

    try:
        context = Reloading("TLS certificate", files, load)
    except ValueError as error:
        raise BadSetting(str(error)) from None
    nursery.start_soon(context.run, state.problems)
    return lambda: context.value


async def _tick(state: NodeState) -> NoReturn:
    """Notice what changes with nothing but the time."""
    phase = state.phase
    while True:
        await trio.sleep(TICK_SECS)
        state.access.review()
        state.problems.forget_the_past()
        if phase != (phase := state.phase):
            log.info("the state is now %s", phase)
