"""Following the operator stores of the region's other replicas. No quorum is ever needed."""

import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import trio
from grpclib import GRPCError

from relay.config.address import Address, parse_address
from relay.config.errors import BadSetting
from relay.config.settings import Settings, SourceSettings
from relay.flags.flag import canonical
from relay.flags.records import Record
from relay.flags.vespa import describe
from relay.net.errors import LinkError, explain
from relay.net.grpc_client import ClientCall, open_channel
from relay.net.peer import join_address
from relay.signals import Signal
from relay.state.delivery import Delivery, Inquiry
from relay.state.node import NodeState
from relay.upstream.credentials import Credentials
from relay.wire import peers
from relay.wire.generated.relay import v1
from relay.wire.protobuf import BadMessage, parse

log = logging.getLogger(__name__)

RETRY_SECS = 1  # Replicas are few, and a kill should not wait out a long back-off.
LOOK_UP_SECS = 2
ANSWER_SECS = 2  # For a replica in the same region, beyond any wait that it was asked for.

_FAILURES = LinkError, GRPCError, BadMessage, trio.TooSlowError


@dataclass(eq=False)
class _Replica:
    address: Address
    ip: str
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    asked: bool = False
    """It has sent its store, or failed to."""

    @property
    def name(self) -> str:
        return join_address(self.ip, self.address.port)


class Peers:
    def __init__(self, state: NodeState, settings: Settings) -> None:
        """Raises BadSetting."""
        self._state, self._settings = state, settings
        self._addresses = [_grpc_address(uri) for uri in settings.overrides.peers]
        self._found: dict[Address, dict[str, _Replica]] = {}
        self._progress = Signal()
        self._shares_the_store = not settings.overrides.zookeeper
        if self._addresses:
            first, *rest = settings.overrides.peers
            self._credentials = Credentials(
                SourceSettings(
                    name="the peers",
                    uri=first,
                    fallback_uris=tuple(rest),
                    client_secret_file=settings.overrides.client_secret_file,
                    ca_file=settings.overrides.ca_file,
                )
            )

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Start it before the sources: it keeps the node from serving until it has asked around."""
        if not self._addresses:
            task_status.started()
            return
        store = self._state.store
        # A replica that has a store of its own is at most a few writes behind.
        patience = RETRY_SECS if any(store.overrides.stored) else self._settings.startup_wait_secs
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._credentials.run, self._state.problems)
            for address in self._addresses:
                nursery.start_soon(self._track, address)
            with store.withholding(), trio.move_on_after(max(patience, RETRY_SECS)):
                task_status.started()
                await self._progress.until(self._all_are_asked)

    async def confirm(self, inquiry: Inquiry) -> list[Delivery]:
        """Ask every replica, which may include this one, how far some writes have got."""
        answers = [
            Delivery(address.name, problem="its name cannot be looked up")
            for address in self._addresses
            if not self._found.get(address)
        ]

        async def ask(replica: _Replica) -> None:
            request = bytes(v1.ConfirmRequest(canonical(inquiry)))
            try:
                with trio.fail_after(inquiry.wait_secs + ANSWER_SECS):
                    async with self._call(replica, peers.CONFIRM, request) as call:
                        response = parse(v1.ConfirmResponse, await _next_message(call))
                answers.append(peers.read_json(response.delivery, Delivery))
            except* _FAILURES as errors:
                answers.append(Delivery(replica.name, problem=self._cause(errors)))

        async with trio.open_nursery() as nursery:
            for replica in self._replicas():
                nursery.start_soon(ask, replica)
        return answers

    def _replicas(self) -> list[_Replica]:
        return [replica for found in self._found.values() for replica in found.values()]

    def _all_are_asked(self) -> bool:
        looked_up = self._found.keys() == set(self._addresses)
        return looked_up and all(replica.asked for replica in self._replicas())

    async def _track(self, address: Address) -> NoReturn:
        """Follow each address that a name stands for, as replicas come and go."""
        problems, subject = self._state.problems, f"peers at {address.name}"
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    ips = await _look_up(address.host)
                    problems.clear(subject)
                except OSError as error:
                    problems.report(subject, "dns", str(explain(error)))
                    ips = set(self._found.get(address, ()))
                found = self._found.setdefault(address, {})
                for ip in found.keys() - ips:
                    found.pop(ip).scope.cancel()
                for ip in ips - found.keys():
                    found[ip] = _Replica(address, ip, asked=not self._shares_the_store)
                    nursery.start_soon(self._keep_following, found[ip])
                self._progress.fire()
                await trio.sleep(LOOK_UP_SECS)

    async def _keep_following(self, replica: _Replica) -> None:
        problems, subject = self._state.problems, f"peer {replica.name}"

        def caught_up() -> None:
            if problems.clear(subject) or not replica.asked:
                log.info("following the overrides of %s", subject)
            replica.asked = True
            self._progress.fire()

        with replica.scope:
            while True:
                try:
                    await self._follow(replica, caught_up)
                except* _FAILURES as errors:
                    missed = "overrides written" if self._shares_the_store else "clears of flag.db"
                    outcome = f"{missed} there do not arrive here"
                    problems.report(subject, "peer", self._cause(errors), outcome=outcome)
                replica.asked = True
                self._progress.fire()
                await trio.sleep(min(RETRY_SECS, self._settings.retry.max_secs))
        problems.clear(subject)

    async def _follow(self, replica: _Replica, caught_up: Callable[[], None]) -> NoReturn:
        settings, overrides = self._settings, self._state.store.overrides
        request = bytes(v1.FollowStoreRequest(settings.heartbeat_secs))
        async with self._call(replica, peers.FOLLOW_STORE, request) as call:
            while True:
                with trio.fail_after(settings.heartbeat_secs + settings.answer_secs):
                    part = parse(v1.StorePart, await _next_message(call))
                if self._shares_the_store:
                    self._merge(peers.read_records(part.records))
                overrides.lift(peers.read_records(part.emergency_clears))
                if part.caught_up:
                    caught_up()

    def _merge(self, records: list[Record]) -> None:
        stored = self._state.store.overrides.stored
        for record in filter(stored.is_news, records):
            action, what = "set" if record.data else "clear", describe(record.id)
            log.info("override %s of %s by %r, from a peer", action, what, record.author)
        stored.merge(records)

    @asynccontextmanager
    async def _call(
        self, replica: _Replica, path: str, request: bytes
    ) -> AsyncIterator[ClientCall]:
        address, credentials = replica.address, self._credentials
        headers = credentials.headers(address).items()
        authority = join_address(address.host, address.port)
        async with (
            open_channel(
                replica.ip, address.port, tls=credentials.tls(address), authority=authority
            ) as channel,
            channel.call(path, headers, max_message_bytes=peers.MAX_PART_BYTES) as call,
        ):
            await call.send(request, end=True)
            yield call

    def _cause(self, error: BaseException) -> str:
        match error:
            case BaseExceptionGroup():
                return self._cause(error.exceptions[0])
            case GRPCError():
                return self._credentials.redact(f"it answered {error.status.name}: {error.message}")
            case trio.TooSlowError():
                return "it does not answer"
        return str(error)


def _grpc_address(uri: str) -> Address:
    address = parse_address(uri)
    if not isinstance(address, Address) or address.transport != "grpc":
        raise BadSetting("each of overrides.peers must be a grpc:// or grpcs:// address")
    return address


async def _look_up(host: str) -> set[str]:
    """One family's addresses, since a replica with one of each is still one replica."""
    found = await trio.socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    first_family = min(family for family, *_ in found)
    return {str(place[0]) for family, *_, place in found if family == first_family}


async def _next_message(call: ClientCall) -> bytes:
    if (message := await call.receive()) is None:
        raise LinkError("it ended the call", kind="closed")
    return message
