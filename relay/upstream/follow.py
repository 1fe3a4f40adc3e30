"""Keeping a network source connected, for ever: retries, and failover down the list of URIs.

The first choice is never given up. While it is failing the next one runs beside it, and so on down
the list; when it feeds the source again, those below it are closed.
"""

import logging
import random
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio
from grpclib import GRPCError, Status

from relay.config.address import Address
from relay.config.settings import RetrySettings, Settings, SourceSettings
from relay.flags.errors import BadDocument
from relay.net.errors import LinkError
from relay.net.grpc_client import open_channel
from relay.state.node import NodeState
from relay.upstream.backend import Backend
from relay.upstream.intake import Intake
from relay.upstream.parent import Parent
from relay.upstream.session import Credentials, Resync, Session
from relay.wire import chain
from relay.wire.protobuf import BadMessage

log = logging.getLogger(__name__)

JITTER = 0.2
STABLE_SECS = 10  # A stream that lasts this long has earned a fresh start for its retries.

type Transport = Callable[[Session], Awaitable[None]]


def backoff(failures: int, retry: RetrySettings, rng: Callable[[], float] = random.random) -> float:
    ceiling = min(retry.max_secs, retry.initial_secs * 2.0 ** min(failures, 64))
    return ceiling * (1 - JITTER * rng())


class Follower:
    def __init__(
        self,
        state: NodeState,
        settings: Settings,
        options: SourceSettings,
        credentials: Credentials,
        intake: Intake,
    ) -> None:
        self._state, self._settings, self._options = state, settings, options
        self._credentials, self._intake = credentials, intake
        self._addresses = options.network_addresses
        alone = len(state.store.sources) == 1
        self._usage = state.usage.outbox(lambda flag_id: alone or flag_id in intake.source.flags)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._credentials.run, self._state.problems)
            nursery.start_soon(self._intake.review_on_time)
            nursery.start_soon(self._keep, 0)

    async def _keep(self, rank: int) -> None:
        tried = trio.Event()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._retry, rank, tried)
                if rank + 1 < len(self._addresses):
                    with trio.move_on_after(self._settings.answer_secs):
                        await tried.wait()
                    await self._stand_in_for(rank)
        finally:
            self._state.problems.clear(self._intake.source.subjects[rank])

    async def _stand_in_for(self, rank: int) -> NoReturn:
        intake = self._intake
        while True:
            await intake.changed.until(lambda: not intake.is_connected_at(rank))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep, rank + 1)
                await intake.changed.until(lambda: intake.feeder and intake.feeder.rank <= rank)
                nursery.cancel_scope.cancel()

    async def _retry(self, rank: int, tried: trio.Event) -> NoReturn:
        address, retry = self._addresses[rank], self._settings.retry
        transport = await _transport(address)
        failures = 0
        while True:
            with self._intake.open_link(rank, address.name) as link:
                session = Session(
                    self._state,
                    self._settings,
                    self._options,
                    self._credentials,
                    self._intake,
                    self._usage,
                    address,
                    link,
                )
                try:
                    await transport(session)
                except Exception as error:
                    kind, message = self._diagnose(_first(error), session)
            self._intake.report(rank, kind, self._credentials.redact(message))
            self._state.meters.count("reconnects")
            tried.set()
            up_for = 0 if link.whole_at is None else trio.current_time() - link.whole_at
            if up_for >= min(STABLE_SECS, retry.max_secs):
                failures = 0
            await trio.sleep(backoff(failures, retry))
            failures += 1

    def _diagnose(self, error: BaseException, session: Session) -> tuple[str, str]:
        """No error stops a node. Returns its kind and what to tell the person on call."""
        match error:
            case LinkError():
                return error.kind, str(error)
            case GRPCError(status=Status.UNAUTHENTICATED | Status.PERMISSION_DENIED):
                return "rejected", f"it rejected our key ({error.status.name}): {error.message}"
            case GRPCError():
                return (
                    "status",
                    f"it answered {error.status.name}: {error.message or 'no reason given'}",
                )
            case Resync() | BadMessage() | BadDocument():
                cause = error.cause if isinstance(error, Resync) else "unreadable"
                if cause != "unreadable":
                    self._intake.mistrust(session.link)
                self._state.meters.count("resyncs", cause=cause)
                return "resync", f"{error}, so we are reconnecting for a snapshot"
        log.error("a fault of ours ended the link to %s", session.address.name, exc_info=error)
        return "internal", f"an internal error ended the link: {type(error).__name__}"


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _transport(address: Address) -> Transport:
    if address.transport == "grpc":
        return _over_grpc
    if address.transport == "websocket":
        return _over_websocket
    await trio.to_thread.run_sync(__import__, "relay.upstream.poll")  # httpx takes 0.2 s to load.
    from relay.upstream.poll import Poller

    return Poller().follow


async def _over_grpc(session: Session) -> None:
    """relay.v1 if the server is a node, and flagd.sync.v1 if it is not."""
    address, limit = session.address, session.max_message_bytes
    async with open_channel(address.host, address.port, tls=session.tls) as channel:
        async with channel.call(
            chain.SUBSCRIBE, session.headers.items(), max_message_bytes=limit
        ) as call:
            parent = Parent(session, call)
            try:
                greeting = await parent.greet()
            except GRPCError as error:
                if error.status is not Status.UNIMPLEMENTED:
                    raise
            else:
                await parent.follow(greeting)
        del parent
        await Backend(session, channel).follow()


async def _over_websocket(session: Session) -> None:
    from relay.net.websocket import open_websocket

    async with open_websocket(
        session.address.url,
        list(session.headers.items()),
        tls=session.tls,
        max_message_bytes=session.max_message_bytes,
    ) as socket:
        parent = Parent(session, socket)
        await parent.follow(await parent.greet())
