"""A node, put together. `open_node` reads down as start-up, and on down as shutdown.

    files, upstreams, snapshots ── sources ──┐
                                             ├─▶ state ─▶ server ─▶ providers, flagd, children
    flag.db, operators, peers ─ kill switch ─┘

Flags flow one way. The parts meet in `state`, which does no I/O, and every task of theirs runs in
the one nursery below.
"""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from relay.config.address import FileAddress
from relay.config.errors import BadSetting
from relay.config.settings import Settings
from relay.kill_switch import KillSwitch
from relay.net.tasks import background
from relay.server import Server
from relay.signals import next_tick
from relay.sources import Sources
from relay.state.access import Access
from relay.state.node import NodeState
from relay.state.source import Source
from relay.state.store import Store
from relay.storage.children import KnownChildren
from relay.storage.folder import default_state_dir, locked

log = logging.getLogger(__name__)

RELOADED = ("clients", "teams", "allow_anonymous", "client_stale_if_error_secs")
TICK_SECS = 0.5


@asynccontextmanager
async def open_node(settings: Settings) -> AsyncIterator[Node]:
    """Run a node for the length of the block. One that cannot start raises BadSetting."""
    state = new_state(settings, secrets.token_hex(8))
    state_dir = settings.state_dir or default_state_dir(settings.sync_port)
    with locked(state_dir, state.problems):
        sources = Sources(state, settings, state_dir)
        kill_switch = KillSwitch(state, settings, state_dir)
        children = KnownChildren(state.fleet, settings.retry, state_dir)
        server = Server(state, settings, kill_switch.routes)
        async with background() as nursery:
            # Whatever is on disk, overrides too, is in force before the port opens.
            async with kill_switch.starting(nursery):
                await sources.start(nursery)
            await server.start(nursery)
            nursery.start_soon(sources.settle)
            nursery.start_soon(children.run)
            nursery.start_soon(_tick, state)

            yield Node(settings, state, sources, server)

            await sources.save()
            await children.save()


@dataclass
class Node:
    settings: Settings
    state: NodeState
    sources: Sources
    server: Server

    def reconfigure(self, settings: Settings) -> None:
        """Take new clients, teams and secrets. Other settings wait for a restart."""
        live = {name: getattr(settings, name) for name in RELOADED}
        running = msgspec.structs.replace(self.settings, **live)
        if gone := self.state.access.own_clients - {client.id for client in running.clients}:
            log.warning("no longer clients: %s", ", ".join(sorted(gone)))
        self.state.access.set_policy(running.policy())
        self.sources.reconfigure(settings)
        if running.without_secrets() != settings.without_secrets():
            log.warning("only secrets, %s change without a restart", ", ".join(RELOADED))

    async def drain(self, secs: float) -> None:
        """Do this before leaving `open_node`, for a shutdown that subscribers barely notice."""
        await self.server.drain(secs)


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


async def _tick(state: NodeState) -> NoReturn:
    """Notice what changes with nothing but the time."""
    phase = state.phase
    while True:
        await next_tick(TICK_SECS)
        state.access.review()
        state.problems.forget_the_past()
        if phase != (phase := state.phase):
            log.info("the state is now %s", phase)
