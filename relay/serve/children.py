"""relay.v1, for child nodes, whether gRPC or WebSocket carries it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import trio
from grpclib import GRPCError, Status

from relay.net.grpc_call import Call
from relay.net.http import Request, Upgrade
from relay.serve.fanout import Fanout, Message, Topic
from relay.serve.routes import GrpcRoute, HttpRoute, Route, blaming_the_caller
from relay.serve.sockets import first_message, refuse_a_foreign_origin
from relay.serve.streams import Streams
from relay.serve.visitor import Visitor, age_headers
from relay.state.access import Need
from relay.state.clients import Grant
from relay.state.fleet import Child
from relay.state.freshness import Freshness
from relay.state.node import NodeState
from relay.state.view import View
from relay.wire import chain
from relay.wire.clients import encode_clients
from relay.wire.generated.relay import v1
from relay.wire.headers import SELECTOR
from relay.wire.protobuf import BadMessage, parse, parse_opening

if TYPE_CHECKING:
    from relay.net.websocket import WebSocket

AGE_TICKS_PER_SEC = 20  # An age is rounded up to a tick, so that a fan-out encodes it only once.


def _snapshot(view: View) -> list[bytes]:
    return chain.flag_parts({flag.id: flag for flag in view}, view.digest, snapshot=True)


@functools.lru_cache(maxsize=1)
def _age(freshness: Freshness, tick: int) -> bytes:
    return chain.age_field(freshness, (tick + 1) / AGE_TICKS_PER_SEC)


@dataclass(frozen=True)
class Chain(Topic):
    grant: Grant = field(compare=False)
    told_of: object
    """Children that are told of the same clients share their messages, whatever their own keys."""

    @property
    def head(self) -> int:
        store, view = self.state.store, self.view
        return max(
            view.version,
            view.overrides_version,
            store.loaded.version,
            store.announced.version,
            store.context.version,
            store.lineage.version,
            self.state.access.clients.version,
        )

    @property
    def flags_version(self) -> int:
        return max(self.view.version, self.view.overrides_version, self.state.store.loaded.version)

    def messages(self, cursor: int, has_flags: bool) -> Sequence[Message]:
        """The child learns who is above it first, and of overrides before the flags under them."""
        overrides = chain.override_parts(self.view.overrides_since(cursor))
        first_flags, *more_flags = self._flags(cursor, has_flags) or [b""]
        messages: list[Message] = [(part,) for part in overrides or [b""]]
        messages[0] = (self._facts(cursor), *messages[0])
        messages[-1] = (*messages[-1], first_flags)
        if not any(messages[0]) and self.state.store.announced.version <= cursor:
            return []
        return messages + [(part,) for part in more_flags]

    def stamp(self, revision: int, at_head: bool) -> bytes:
        freshness = self.state.store.freshness
        if freshness is None or not at_head:
            return chain.revision_field(revision)
        tick = int(trio.current_time() * AGE_TICKS_PER_SEC)
        return chain.revision_field(revision) + _age(freshness, tick)

    def _flags(self, cursor: int, has_flags: bool) -> list[bytes]:
        view, loaded = self.view, self.state.store.loaded
        if not loaded.value or cursor >= max(view.version, loaded.version):
            return []
        if has_flags:
            return chain.flag_parts({}, view.digest, snapshot=False)
        if cursor < loaded.version or (changes := view.changes_since(cursor)) is None:
            return view.derive(_snapshot)
        return chain.flag_parts(changes, view.digest, snapshot=False)

    def _facts(self, cursor: int) -> bytes:
        store, access = self.state.store, self.state.access
        facts: dict[str, Any] = {}
        if store.lineage.version > cursor:
            facts["lineage"] = chain.write_lineage(self.state.name, store.lineage.value)
        if store.context.version > cursor:
            facts["context"] = store.context.value
        if access.clients.version > cursor:
            facts["clients"] = encode_clients(access.clients_for(self.grant), trio.current_time())
        return bytes(v1.FromParent(**facts)) if facts else b""


class ChildService:
    def __init__(self, state: NodeState, streams: Streams, fanout: Fanout) -> None:
        self._state, self._streams, self._fanout = state, streams, fanout

    def routes(self) -> list[Route]:
        return [
            GrpcRoute(chain.SUBSCRIBE, Need.FOLLOW, self._over_grpc, needs_flags=False),
            HttpRoute(
                chain.WEBSOCKET_PATH, ["GET"], Need.FOLLOW, self._over_websocket, needs_flags=False
            ),
        ]

    async def _over_grpc(self, call: Call, first: bytes, visitor: Visitor) -> None:
        await self._serve(call, first, visitor, call.headers.get(SELECTOR))

    async def _over_websocket(self, request: Request, visitor: Visitor) -> Upgrade:
        refuse_a_foreign_origin(request)

        async def run(socket: WebSocket) -> None:
            first = await first_message(socket)
            with blaming_the_caller():
                await self._serve(socket, first, visitor, request.headers.get(SELECTOR))

        return Upgrade(age_headers(self._state), run)

    async def _serve(
        self, peer: Call | WebSocket, first: bytes, visitor: Visitor, selector: str | None
    ) -> None:
        state, grant = self._state, visitor.grant
        hello = parse_opening(v1.FromChild, first).hello
        if hello is None:
            raise BadMessage("a child's first message must be its hello")
        if hello.node_id in state.store.lineage.value.path:
            raise GRPCError(
                Status.FAILED_PRECONDITION, "this would be a loop: our flags come from you"
            )
        told_of = grant.client_id is not None and (grant.teams, grant.scope.link)
        with (
            self._streams.open(visitor, peer, "relay.v1") as stream,
            visitor.holding(selector or hello.selector, for_nodes=True) as view,
            self._fanout.subscribed(
                stream, Chain(state, view, grant, told_of), hello.digest
            ) as subscriber,
            state.fleet.joined(hello.node_id, hello.name, grant, subscriber.is_newest) as child,
        ):
            heartbeats = 0
            while (data := await peer.receive()) is not None:
                message = parse(v1.FromChild, data)
                heartbeats += message.heartbeat
                receipt = self._hear(message, child)
                if message.heartbeat or receipt:
                    subscriber.say(chain.answer_fields(heartbeats, receipt))
            await trio.sleep_forever()  # It has no more to say, but may still be listening.

    def _hear(self, message: v1.FromChild, child: Child) -> bytes:
        """Returns the receipt for its usage, if it had any."""
        child.spoke()
        try:
            if message.report:
                child.heard(message.applied_revision, message.report)
            if message.usage:
                grant = child.grant
                return self._state.usage.receive(message.usage, grant.client_id, grant.scope)
        except (ValueError, RecursionError) as error:
            raise BadMessage(f"a child's report or usage is unreadable: {error}") from None
        return b""
