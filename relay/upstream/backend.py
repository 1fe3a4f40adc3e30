"""Following any flagd.sync.v1 server, with deltas if it has them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import msgspec
import trio
from grpclib import GRPCError, Status

from relay.flags.document import DocumentReader, size_of
from relay.flags.errors import BadDocument, BadFlag
from relay.flags.flag import Flag, FlagId
from relay.flags.selector import BadSelector, Selector
from relay.net.errors import LinkError
from relay.net.grpc_client import Channel
from relay.state.freshness import Freshness
from relay.upstream.link import gather, paced
from relay.upstream.session import Resync, Session
from relay.wire import headers, sync
from relay.wire.generated.flagd.sync import v1
from relay.wire.protobuf import BadMessage, parse

BACKLOG = 8  # Messages read ahead, so that a snapshot that has been overtaken can be skipped.
FETCHES_AT_ONCE = 16
_NO_SUCH_SET = (Status.NOT_FOUND, Status.INVALID_ARGUMENT, Status.PERMISSION_DENIED)

type _Found = dict[FlagId, Flag | BadFlag]


class Backend:
    def __init__(self, session: Session, channel: Channel) -> None:
        self._session, self._link, self._channel = session, session.link, channel
        self._options = options = session.options
        self._provider_id = options.provider_id or options.client_id or session.state.name
        self._reader = session.new_reader()
        self._set_readers: dict[str, DocumentReader] = {}
        self._selector = Selector()
        self._can_fetch = False
        """Whether to ask for each set, in case the stream hides some of its flags."""
        with suppress(BadSelector):  # One that only the backend understands cannot be narrowed.
            self._selector = Selector.parse(
                session.headers.get(headers.SELECTOR) or options.selector
            )
            self._can_fetch = self._selector.flag_set is None
        self._revision: int | None = 0
        """None once the server has shown that it does not count."""
        self._claim = Freshness.current(trio.current_time())

    async def follow(self) -> None:
        """Ends only by raising."""
        session, options = self._session, self._options
        request = v1.SyncFlagsRequest(self._provider_id, options.selector, options.supports_deltas)
        inbox, backlog = trio.open_memory_channel[v1.SyncFlagsResponse](BACKLOG)
        async with (
            self._channel.call(
                sync.SYNC_FLAGS,
                session.headers.items(),
                max_message_bytes=session.max_message_bytes,
            ) as call,
            trio.open_nursery() as nursery,
        ):
            await call.send(bytes(request), end=True)
            nursery.start_soon(session.keep_alive, self._probe, lambda: call.received)
            nursery.start_soon(self._apply_all, backlog, nursery.cancel_scope)
            ended: Exception = LinkError("it ended the stream", kind="closed")
            with inbox:  # What came before the end is still applied.
                try:
                    data = await call.receive()
                    self._proved(call.headers)
                    while data is not None:
                        self._proved({})
                        await inbox.send(self._checked(data))
                        data = await call.receive()
                except (GRPCError, LinkError, BadMessage, Resync) as error:
                    ended = error
        raise ended

    def _checked(self, data: bytes) -> v1.SyncFlagsResponse:
        message = parse(v1.SyncFlagsResponse, data)
        if not message.revision or not self._options.supports_deltas:
            self._revision = None
        if self._revision is not None:
            if self._revision and message.revision != self._revision + 1:
                raise Resync("gap", f"revision {message.revision} came after {self._revision}")
            self._revision = message.revision
        return message

    def _proved(self, reply_headers: Mapping[str, str]) -> None:
        now = self._link.heard_at = trio.current_time()
        if headers.AGE.lower() in reply_headers or headers.SOURCE.lower() in reply_headers:
            self._claim = headers.read_freshness(reply_headers, now)
        elif self._claim.stale_since is None:
            self._claim = msgspec.structs.replace(self._claim, proven_at=now)

    async def _probe(self) -> None:
        """A call, since grpc-go hangs up on clients that ping and a proxy would answer for it."""
        try:
            await self._ask(sync.GET_METADATA, b"", self._session.headers)
        except GRPCError as error:
            if error.status is not Status.UNIMPLEMENTED:
                self._session.intake.mistrust(self._link)
                raise
        if self._link.whole_at is not None:
            self._link.freshness = self._claim
        self._session.heard()

    async def _ask(self, path: str, request: bytes, request_headers: Mapping[str, str]) -> bytes:
        limit = self._session.max_message_bytes
        async with self._channel.call(
            path, request_headers.items(), max_message_bytes=limit
        ) as call:
            await call.send(request, end=True)
            try:
                reply = await call.receive()
                await call.receive()
            except GRPCError as error:
                if error.status is Status.UNIMPLEMENTED:
                    self._proved(call.headers)
                raise
            self._proved(call.headers)
            return reply or b""

    async def _apply_all(
        self, backlog: trio.MemoryReceiveChannel[v1.SyncFlagsResponse], stream: trio.CancelScope
    ) -> None:
        async for first in backlog:
            messages = [first]
            with suppress(trio.WouldBlock, trio.EndOfChannel):
                while True:
                    messages.append(backlog.receive_nowait())
            for message, following in zip(messages, [*messages[1:], None], strict=True):
                if message.is_delta:
                    await self._apply_delta(message)
                else:
                    await self._apply_snapshot(
                        message, overtaken=following is not None and not following.is_delta
                    )
        stream.cancel()

    async def _apply_snapshot(self, message: v1.SyncFlagsResponse, *, overtaken: bool) -> None:
        link = self._link
        try:
            found = await gather(self._reader.read(message.flag_configuration))
            if self._options.incremental_updates:
                found = self._beside_other_sets(found)
            elif hiding := self._sets_that_may_be_hidden(found):
                if overtaken:
                    return
                found |= await self._fetch_sets(hiding)
            context = {} if message.sync_context is None else sync.from_struct(message.sync_context)
            link.replace(found)
            link.context, link.freshness = context, self._claim
        except BadDocument as error:
            link.refuse(error)
        self._session.heard()

    def _beside_other_sets(self, found: _Found) -> _Found:
        """flagd's incrementalUpdates: a message replaces only the sets that it names."""
        link = self._link
        named = {flag_set for flag_set, _ in found}
        if self._reader.flag_set or not found:
            named.add(self._reader.flag_set)
        held: Mapping[FlagId, Flag | BadFlag] = {**link.flags, **link.refused}
        if link.whole_at is None:
            held = self._session.intake.source.flags
        return {flag_id: flag for flag_id, flag in held.items() if flag_id[0] not in named} | found

    def _sets_that_may_be_hidden(self, found: _Found) -> set[str]:
        """Where sets share a key, flagd's stream shows only the flag of the greatest."""
        if not self._can_fetch:
            return set()
        shown = {flag_set for flag_set, _ in found}
        known = self._session.intake.source.flags.flag_sets
        flag_sets = {*shown, *known, *self._options.flag_sets, ""}
        return set() if flag_sets == {""} else flag_sets

    async def _fetch_sets(self, flag_sets: set[str]) -> _Found:
        self._set_readers = {
            name: self._set_readers.get(name) or self._session.new_reader() for name in flag_sets
        }
        found: _Found = {}
        waiting, allowance = iter(flag_sets), self._reader.allowance()

        async def fetch_in_turn() -> None:
            while self._can_fetch and (flag_set := next(waiting, None)) is not None:
                for flag in await self._fetch_set(flag_set):
                    allowance.spend(size_of(flag))
                    found[flag.id] = flag

        secs, refusal = self._options.timeout_secs, None
        try:
            with trio.move_on_after(secs) as timer:
                async with trio.open_nursery() as nursery:
                    for _ in range(FETCHES_AT_ONCE):
                        nursery.start_soon(fetch_in_turn)
        except* BadDocument as group:
            refusal = group.exceptions[0]
        if refusal:
            raise refusal
        if timer.cancelled_caught:
            raise Resync("fetch", f"FetchAllFlags took more than {secs:g} s")
        if not self._can_fetch:
            self._set_readers, found = {}, {}
        return found

    async def _fetch_set(self, flag_set: str) -> list[Flag | BadFlag]:
        selector = f"flagSetId={flag_set}"
        request = v1.FetchAllFlagsRequest(self._provider_id, selector)
        request_headers = self._session.headers
        request_headers.pop(headers.SELECTOR, None)
        request_headers |= headers.selecting(selector)
        try:
            reply = await self._ask(sync.FETCH_ALL_FLAGS, bytes(request), request_headers)
        except GRPCError as error:
            if error.status is Status.UNIMPLEMENTED:
                self._can_fetch = False
            elif error.status not in _NO_SUCH_SET:
                raise
            return []
        document = parse(v1.FetchAllFlagsResponse, reply).flag_configuration
        flags = await paced(self._set_readers[flag_set].read(document))
        if any(isinstance(flag, Flag) and flag.flag_set != flag_set for flag in flags):
            self._can_fetch = False  # It does not select by set, so it has nothing more to show.
        return [flag for flag in flags if flag.id[0] == flag_set and self._is_selected(flag)]

    def _is_selected(self, flag: Flag | BadFlag) -> bool:
        """A refused flag has no source, so it goes by that of its last good version."""
        good = flag if isinstance(flag, Flag) else self._session.intake.source.flags.find(flag.id)
        return self._selector.source in (None, good and good.source)

    async def _apply_delta(self, message: v1.SyncFlagsResponse) -> None:
        link = self._link
        if link.whole_at is None or link.unreadable:
            raise Resync("unreadable", "a delta came with no good snapshot before it")
        if message.flag_configuration:
            raise BadMessage("a message holds both a delta and a snapshot")
        known = [op for op in message.flag_ops if op.op in (v1.FlagOpOp.UPSERT, v1.FlagOpOp.DELETE)]
        changes = dict(await paced(self._read_ops(known)))
        if message.sync_context is not None:
            link.context = sync.from_struct(message.sync_context)
        link.update(changes)
        if len(known) < len(message.flag_ops):
            self._session.heard()
            raise Resync("unknown_op", "a delta held an op that this release does not know")
        link.freshness = self._claim
        self._session.heard()

    def _read_ops(self, ops: Iterable[v1.FlagOp]) -> Iterator[tuple[FlagId, Flag | BadFlag | None]]:
        allowance = self._reader.allowance()
        for op in ops:
            if op.op == v1.FlagOpOp.DELETE:
                yield (op.flag_set_id or self._reader.flag_set, op.flag_key), None
                continue
            json = op.flag_json.encode()
            try:
                msgspec.json.decode(json, type=msgspec.Raw)
            except (msgspec.DecodeError, RecursionError) as error:
                key = op.flag_key[:100]
                raise BadMessage(f"flag {key!r} in a delta is unreadable: {error}") from None
            flag = self._reader.read_flag(op.flag_key, json, op.flag_set_id or "")
            allowance.spend(size_of(flag))
            yield flag.id, flag
