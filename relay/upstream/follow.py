"""Keeping a network source connected, for ever: retries, and failover down the list of URIs.

The first choice is never given up. While it is failing the next one runs beside it, and so on down
the list; when it feeds the source again, those below it are closed.

When a secret changes, a second connection tries it, and the first closes only once that works. So
the old key can be revoked with no gap, and a wrong new one breaks nothing.
"""

import functools
import logging
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

import trio
from grpclib import GRPCError, Status

from relay.config.address import Address
from relay.config.settings import RetrySettings, Settings, SourceSettings
from relay.flags.errors import BadDocument
from relay.net.errors import LinkError
from relay.net.grpc_client import open_channel
from relay.state.node import NodeState
from relay.state.problems import Problem
from relay.upstream.backend import Backend
from relay.upstream.credentials import Credentials
from relay.upstream.intake import Intake
from relay.upstream.parent import Parent
from relay.upstream.session import Resync, Session
from relay.wire import chain
from relay.wire.protobuf import BadMessage

log = logging.getLogger(__name__)

JITTER = 0.2
STABLE_SECS = 10  # A stream that lasts this long has earned a fresh start for its retries.
HEAD_START_SECS = 3  # For one URI, before the next is tried too. Start-up waits longer than this.
MAX_MESSAGE_CHARS = 1000

type Transport = Callable[[Session], Awaitable[None]]


def backoff(failures: int, retry: RetrySettings, rng: Callable[[], float] = random.random) -> float:
    ceiling = min(retry.max_secs, retry.initial_secs * 2.0 ** min(failures, 64))
    return ceiling * (1 - JITTER * rng())


@dataclass
class _Attempt:
    session: Session
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    failure: Problem | None = None

    @property
    def whole_at(self) -> float | None:
        return self.session.link.whole_at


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
        self._credentials.on_change = self._intake.changed.fire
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
                    with trio.move_on_after(min(HEAD_START_SECS, self._settings.answer_secs)):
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

    async def _retry(self, rank: int, tried: trio.Event) -> None:
        retry, failures = self._settings.retry, 0
        transport = await _transport(self._addresses[rank])
        async with trio.open_nursery() as nursery:
            connect = functools.partial(nursery.start, self._attempt, rank, transport)
            while True:
                attempt = await self._until_lost(connect)
                assert attempt.failure
                self._intake.report(rank, attempt.failure.kind, attempt.failure.message)
                self._state.meters.count("reconnects")
                tried.set()
                up_for = 0 if attempt.whole_at is None else trio.current_time() - attempt.whole_at
                if up_for >= min(STABLE_SECS, retry.max_secs):
                    failures = 0
                await self._pause(attempt, failures)
                failures += 1

    async def _until_lost(self, connect: Callable[[], Awaitable[_Attempt]]) -> _Attempt:
        """Hold one connection, or one after another as the secret changes. Returns the last."""
        changed, problems = self._intake.changed, self._state.problems
        old, failures = await connect(), 0
        subject = f"new secret for {old.session.address.name}"

        def is_over() -> bool:
            return old.failure is not None

        def is_outdated() -> bool:
            return old.session.has_old_secrets

        def is_decided() -> bool:
            return (
                bool(is_over() or new.failure) or old.whole_at is None or new.whole_at is not None
            )

        try:
            while True:
                if not is_outdated():
                    problems.clear(subject)
                await changed.until(lambda: is_over() or is_outdated())
                if is_over():
                    return old
                new = await connect()
                await changed.until(is_decided)
                if failure := new.failure:
                    problems.report(
                        subject, failure.kind, failure.message, outcome="keeping the old"
                    )
                    await self._pause(new, failures, unless=is_over)
                    failures += 1
                else:
                    old.scope.cancel()
                    old, failures = new, 0
        finally:
            problems.clear(subject)

    async def _pause(
        self, failed: _Attempt, failures: int, unless: Callable[[], bool] = lambda: False
    ) -> None:
        """Back off, but try a new secret at once."""
        with trio.move_on_after(backoff(failures, self._settings.retry)):
            await self._intake.changed.until(lambda: failed.session.has_old_secrets or unless())

    async def _attempt(
        self, rank: int, transport: Transport, task_status: trio.TaskStatus[_Attempt]
    ) -> None:
        address = self._addresses[rank]
        with self._intake.open_link(rank, address.name) as link:  # Closing it fires `changed`.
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
            task_status.started(attempt := _Attempt(session))
            try:
                with attempt.scope:
                    async with trio.open_nursery() as nursery:
                        if rank:
                            nursery.start_soon(_leave_an_empty_node, session)
                        await transport(session)
            except* Exception as errors:
                # A link that is being closed may fail on its way out, and that is no news.
                if (
                    not attempt.scope.cancel_called
                    and trio.current_effective_deadline() > -math.inf
                ):
                    attempt.failure = self._diagnose(_first(errors), session)

    def _diagnose(self, error: BaseException, session: Session) -> Problem:
        """No error stops a node. This is what to tell the person on call."""

        def quote(words: object) -> str:
            return session.redact(str(words or "no reason given"))[:MAX_MESSAGE_CHARS]

        match error:
            case LinkError():
                return Problem(error.kind, quote(error))
            case GRPCError(status=Status.UNAUTHENTICATED | Status.PERMISSION_DENIED as status):
                return Problem(
                    "rejected", f"it rejected our key ({status.name}): {quote(error.message)}"
                )
            case GRPCError():
                return Problem("status", f"it answered {error.status.name}: {quote(error.message)}")
            case Resync() | BadMessage() | BadDocument():
                cause = error.cause if isinstance(error, Resync) else "unreadable"
                if cause != "unreadable":
                    self._intake.mistrust(session.link)
                self._state.meters.count("resyncs", cause=cause)
                return Problem("resync", f"{quote(error)}, so we are reconnecting for a snapshot")
        # A library's error, or one behind it, may quote a request or an answer.
        safe = RuntimeError(quote(repr(error))).with_traceback(error.__traceback__)
        log.error("a fault of ours ended the link to %s", session.address.name, exc_info=safe)
        return Problem("internal", f"an internal error ended the link: {type(error).__name__}")


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _leave_an_empty_node(session: Session) -> None:
    """A fallback may want our flags, and while we follow it, its following us would be a loop."""
    await trio.sleep(session.settings.answer_secs)
    if session.link.lineage.path and session.link.freshness is None:
        raise LinkError("it has no flags to give", kind="no_flags")


async def _transport(address: Address) -> Transport:
    if address.transport == "grpc":
        return _over_grpc
    if address.transport == "websocket":
        return _over_websocket
    await trio.to_thread.run_sync(__import__, "relay.upstream.poll")  # httpx takes 0.2 s to load.
    from relay.upstream import poll

    return functools.partial(poll.follow, poll.Accepted())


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
