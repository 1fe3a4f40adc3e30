"""Following a parent node over relay.v1, whether gRPC or WebSocket carries it."""

from collections.abc import Iterator
from typing import NoReturn, Protocol

import trio

from relay.flags.document import size_of
from relay.flags.entries import read_entries
from relay.flags.errors import BadFlag
from relay.flags.flag import Flag, FlagId, digest, fingerprint
from relay.net.errors import LinkError
from relay.signals import Signal
from relay.state.freshness import Freshness
from relay.state.report import report_for_parent, standing
from relay.upstream.link import paced
from relay.upstream.session import Resync, Session
from relay.wire import chain
from relay.wire.clients import decode_clients
from relay.wire.generated.relay import v1
from relay.wire.overrides import decode_overrides
from relay.wire.protobuf import BadMessage, parse

GREETING_SECS = 10
REPORT_SECS = 1
DRAIN_USAGE_SECS = 0.5
REPORT_DELAY_SECS = 0.2  # A thousand reports should not arrive while the parent is still sending.
SMALLEST_FLAG_BYTES = 64  # No update deletes more flags than the limit has room for.

type _Entry = tuple[FlagId, Flag | BadFlag | None, int]
"""With the fingerprint of the bytes as they were sent, which are not always the bytes we keep."""


class Duplex(Protocol):
    @property
    def received(self) -> int: ...
    async def send(self, message: bytes, /) -> None: ...
    async def receive(self) -> bytes | None: ...


class Parent:
    def __init__(self, session: Session, stream: Duplex) -> None:
        self._session, self._link, self._stream = session, session.link, stream
        self._reader = session.new_reader()
        self._sending = trio.Lock()
        self._spoke = Signal()
        self._usage_backlog = Signal()
        self._age: Freshness | None = None
        self._heartbeats_sent = self._heartbeats_answered = 0
        self._revision = 0
        self._updated = 0
        """The last revision that brought flags or overrides."""

        source = session.intake.source
        self._held = {flag.id: flag for flag in source.flags.flags()}
        self._digest_held = source.flags.digest if source.freshness else b""
        self._fingerprints = {flag_id: flag.fingerprint for flag_id, flag in self._held.items()}
        self._sum = sum(self._fingerprints.values())
        self._parts: list[_Entry] | None = None
        self._upserts, self._deletes = self._reader.allowance(), self._reader.allowance()
        self._parts_are_snapshot = False

    async def greet(self) -> bytes | None:
        """Say hello, and return the first answer. A server that is no node raises GRPCError."""
        state, options = self._session.state, self._session.options
        hello = v1.Hello(state.id, state.name, options.selector, self._digest_held)
        with trio.move_on_after(GREETING_SECS):
            await self._send(v1.FromChild(hello=hello))
            return await self._stream.receive()
        raise LinkError(
            f"it took the connection, but gave no answer in {GREETING_SECS} s", kind="silent"
        )

    async def follow(self, message: bytes | None) -> None:
        """Ends only by raising."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                self._session.keep_alive, self._heartbeat, lambda: self._stream.received
            )
            nursery.start_soon(self._report)
            nursery.start_soon(self._flush_usage)
            nursery.start_soon(self._flush_usage_at_shutdown)
            while message is not None:
                await self._take(message)
                self._spoke.fire()
                message = await self._stream.receive()
            raise LinkError("it ended the stream", kind="closed")

    async def _send(self, message: v1.FromChild) -> None:
        async with self._sending:
            await self._stream.send(bytes(message))

    async def _heartbeat(self) -> None:
        self._heartbeats_sent += 1
        await self._send(v1.FromChild(heartbeat=True, usage=self._session.usage.batch()))
        await self._spoke.until(lambda: self._heartbeats_answered >= self._heartbeats_sent)

    async def _flush_usage(self) -> NoReturn:
        """Counts that waited out an outage need not wait for a heartbeat each as well."""
        while True:
            if batch := self._session.usage.batch():
                await self._send(v1.FromChild(usage=batch))
            await self._usage_backlog.wait()

    async def _flush_usage_at_shutdown(self) -> NoReturn:
        """There will be no next heartbeat to carry the counts."""
        state = self._session.state
        await state.store.changed.until(lambda: state.draining)
        while True:
            self._usage_backlog.fire()
            await trio.sleep(DRAIN_USAGE_SECS)

    async def _report(self) -> NoReturn:
        state, told, applied = self._session.state, None, 0
        while True:
            await trio.sleep(REPORT_DELAY_SECS)
            if self._link is self._session.intake.feeder:
                applied = self._updated
            if (news := (applied, standing(state))) != told:
                report = report_for_parent(state)
                await self._send(v1.FromChild(applied_revision=applied, report=report))
                await trio.sleep(REPORT_SECS - REPORT_DELAY_SECS)
                told = news
            else:
                # Subscribers come and go, and children report, with no word from the parent.
                with trio.move_on_after(REPORT_SECS - REPORT_DELAY_SECS):
                    await self._spoke.wait()

    async def _take(self, data: bytes) -> None:
        session, link = self._session, self._link
        now = trio.current_time()
        message = parse(v1.FromParent, data)
        if message.revision != self._revision + 1:
            raise Resync("gap", f"revision {message.revision} came after {self._revision}")
        self._revision += 1
        self._heartbeats_answered = message.heartbeats or self._heartbeats_answered
        if message.lineage is not None:
            lineage = chain.read_lineage(message.lineage)
            session.refuse_a_loop(lineage.path)
            link.lineage, link.parent = lineage, message.lineage.name
        try:
            if message.clients:
                link.clients = decode_clients(message.clients, now)
            if message.context:
                link.context = chain.read_context(message.context)
            if message.overrides:
                records = decode_overrides(message.overrides)
                session.state.store.overrides.inherit(session.intake.source.name, records)
        except (ValueError, RecursionError) as error:
            raise BadMessage(f"unreadable clients, context or overrides: {error}") from None

        if message.usage_receipt and session.usage.confirm(message.usage_receipt):
            self._usage_backlog.fire()

        if message.flags is not None:
            await self._take_part(message.flags)
        if message.age is not None:
            self._age = chain.read_age(message.age, now)
        if self._parts is not None and message.flags is not None and message.flags.digest:
            self._apply(self._parts, message.flags.digest)
            self._parts = None
        # Halfway through an update, the age is that of flags which we do not have yet.
        if self._parts is None or link.whole_at is None:
            link.freshness = self._age
        if self._parts is None and (message.flags is not None or message.overrides):
            self._updated = self._revision
        session.heard()

    async def _take_part(self, part: v1.Flags) -> None:
        if part.snapshot or self._parts is None:
            self._parts, self._parts_are_snapshot = [], part.snapshot
            self._upserts, self._deletes = self._reader.allowance(), self._reader.allowance()
        self._parts += await paced(self._read(part.entries))

    def _read(self, entries: bytes) -> Iterator[_Entry]:
        for flag_id, json in read_entries(entries):
            if json is None:
                self._deletes.spend(SMALLEST_FLAG_BYTES + sum(map(len, flag_id)))
                yield flag_id, None, 0
            else:
                flag, as_sent = self._read_flag(flag_id, json)
                self._upserts.spend(size_of(flag))
                yield flag_id, flag, as_sent

    def _read_flag(self, flag_id: FlagId, json: bytes) -> tuple[Flag | BadFlag, int]:
        flag_set, key = flag_id
        flag: Flag | BadFlag | None = self._session.intake.source.flags.find(flag_id)
        if not isinstance(flag, Flag) or flag.json != json:
            flag = self._reader.read_flag(key, json, flag_set)
        if flag.id != flag_id:
            raise BadMessage(f"flag {key[:100]!r} is not in the set that it is listed in")
        unchanged = isinstance(flag, Flag) and flag.json == json and flag.fingerprint
        return flag, unchanged or fingerprint(key, json)

    def _apply(self, entries: list[_Entry], expected: bytes) -> None:
        if self._age is None:
            raise BadMessage("flags came with no age")
        if self._parts_are_snapshot:
            self._fingerprints, self._sum = {}, 0
        for flag_id, flag, as_sent in entries:
            self._sum += as_sent - self._fingerprints.pop(flag_id, 0)
            if flag is not None:
                self._fingerprints[flag_id] = as_sent
        if digest([self._sum]) != expected:
            raise Resync("digest", "its flags and ours have different digests")

        changes = {flag_id: flag for flag_id, flag, _ in entries}
        if self._parts_are_snapshot:
            self._link.replace(changes)
        elif self._link.whole_at is None:
            self._link.replace({**self._held, **changes})  # Our digest was current.
        else:
            self._link.update(changes)
        self._held = {}
