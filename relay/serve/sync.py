"""flagd.sync.v1, for providers and flagd: snapshots, and deltas for those who ask."""

import functools
from collections.abc import Sequence

import trio
from grpclib import GRPCError

from relay.flags.flag import Changes
from relay.net.grpc_call import Call
from relay.serve.documents import document
from relay.serve.fanout import NOWHERE, Fanout, Message, Topic
from relay.serve.routes import GrpcRoute, OpenGrpcRoute, Route
from relay.serve.streams import Streams
from relay.serve.visitor import Visitor, age_headers, credential_of
from relay.state.access import Need
from relay.state.clients import KEY_PREFIX
from relay.state.node import NodeState
from relay.state.view import View
from relay.wire import sync
from relay.wire.generated.flagd.sync import v1
from relay.wire.headers import SELECTOR
from relay.wire.protobuf import parse_opening

PROVIDER_LIMIT = 4 << 20  # What stock providers take. Python's and JavaScript's cannot raise it.
MAX_OPS = 2048  # A larger delta takes longer to encode than a snapshot takes to send.


class Snapshots(Topic):
    def messages(self, cursor: int, has_flags: bool) -> Sequence[Message]:
        context = self.state.store.context
        if cursor != NOWHERE and context.version <= cursor:
            changes = self.view.changes_since(cursor)
            if changes == {}:
                return []
            if changes and (delta := self.delta(changes)):
                return [(delta + sync.context_field(context.value),)]
        return [_snapshot(self.view, self.state, sync.context_field(context.value))]

    def delta(self, changes: Changes) -> bytes | None:
        return None


class Deltas(Snapshots):
    def delta(self, changes: Changes) -> bytes | None:
        return sync.delta_message(changes) if len(changes) <= MAX_OPS else None

    def stamp(self, revision: int, at_head: bool) -> bytes:
        return sync.revision_field(revision)


class SyncService:
    def __init__(self, state: NodeState, streams: Streams, fanout: Fanout) -> None:
        self._state, self._streams, self._fanout = state, streams, fanout

    def routes(self) -> list[Route]:
        return [
            GrpcRoute(
                sync.SYNC_FLAGS, Need.READ, self._sync, needs_flags=False, key_in_request=_key
            ),
            GrpcRoute(sync.FETCH_ALL_FLAGS, Need.READ, self._fetch_all, key_in_request=_key),
            OpenGrpcRoute(sync.GET_METADATA, self._get_metadata),
        ]

    async def _sync(self, call: Call, data: bytes, visitor: Visitor) -> None:
        state, store = self._state, self._state.store
        request = _request(data)
        kind = Deltas if request.supports_deltas else Snapshots
        with (
            self._streams.open(visitor, call, "flagd.sync.v1") as stream,
            visitor.holding(_selector(call, request)) as view,
        ):
            await store.changed.until(lambda: store.loaded.value)
            visitor.require_known_source(view)
            call.response_headers = age_headers(state)
            with self._fanout.subscribed(stream, kind(state, view)):
                await trio.sleep_forever()

    async def _fetch_all(self, call: Call, data: bytes, visitor: Visitor) -> None:
        view = visitor.view(_selector(call, _request(data)))
        visitor.require_known_source(view)
        call.send_nowait(*_snapshot(view, self._state), last=True)

    async def _get_metadata(self, call: Call, data: bytes) -> None:
        """The Python provider cannot send a key here, and gives up unless this succeeds."""
        credential = credential_of(call.headers, call.peer)
        context = self._state.store.context.value
        try:
            Visitor(self._state, credential, Need.READ)
        except GRPCError:
            if credential.key_sha256:
                raise
            context = b"{}"
        call.response_headers = age_headers(self._state)
        call.send_nowait(sync.metadata_message(context), last=True)


def _snapshot(view: View, state: NodeState, *more: bytes) -> Message:
    message = (*sync.snapshot_message(view.derive(document)), *more)
    if sum(map(len, message)) > PROVIDER_LIMIT:
        state.meters.count("oversized_snapshots")
        state.problems.mention(
            "snapshot size",
            "oversized",
            "a subscriber's flags come to more than 4 MiB, which stock providers cannot take; "
            "divide them into flag sets and select one",
        )
    return message


@functools.lru_cache(maxsize=1)  # It is read for its key, and then again. A crowd sends the same.
def _request(data: bytes) -> v1.SyncFlagsRequest:
    """FetchAllFlags has the same first two fields."""
    return parse_opening(v1.SyncFlagsRequest, data)


def _selector(call: Call, request: v1.SyncFlagsRequest) -> str:
    return call.headers.get(SELECTOR) or request.selector


def _key(data: bytes) -> str | None:
    provider_id = _request(data).provider_id
    return provider_id if provider_id.startswith(KEY_PREFIX) else None
