"""What a replica does for the others: it shares its store, and says how far a write has got."""

from collections.abc import Iterator
from typing import NoReturn

import trio
from grpclib import GRPCError, Status

from relay.flags.flag import canonical
from relay.net.grpc_call import Call
from relay.serve.fanout import Fanout, Subscriber
from relay.serve.routes import GrpcRoute, Route
from relay.serve.visitor import Visitor
from relay.state.access import Need
from relay.state.clients import Scope
from relay.state.delivery import Below, Delivery, Inquiry
from relay.state.in_force import in_force, may_read_reasons
from relay.state.node import NodeState
from relay.state.report import own_report
from relay.state.roster import roster
from relay.wire import peers
from relay.wire.generated.relay import v1
from relay.wire.protobuf import parse

LOOK_SECS = 0.1  # Nothing signals that a socket has drained, so a confirmation looks again.
HEARTBEAT_SECS = 0.05, 60
"""The least and the most that a follower may ask for."""


class PeerService:
    def __init__(self, state: NodeState, fanout: Fanout, *, private: bool) -> None:
        self._state, self._fanout, self._private = state, fanout, private

    def routes(self) -> list[Route]:
        return [
            GrpcRoute(peers.FOLLOW_STORE, Need.FOLLOW, self._follow_store, needs_flags=False),
            GrpcRoute(peers.CONFIRM, Need.FOLLOW, self._confirm, needs_flags=False),
        ]

    async def delivery(self, inquiry: Inquiry) -> Delivery:
        """Wait until the writes have got everywhere from here down, or the time is up."""
        deadline = trio.current_time() + inquiry.wait_secs
        with trio.move_on_at(deadline):
            await self._state.store.changed.until(lambda: self._holds(inquiry))
        version = self._state.store.version
        while True:
            delivery = self._look(inquiry, version)
            if delivery.is_complete or trio.current_time() >= deadline:
                return delivery
            await trio.sleep(LOOK_SECS)

    async def _follow_store(self, call: Call, first: bytes, visitor: Visitor) -> NoReturn:
        least, most = HEARTBEAT_SECS
        heartbeat_secs = min(most, max(least, parse(v1.FollowStoreRequest, first).heartbeat_secs))
        store = self._state.store
        stored, emergency = store.overrides.stored, store.overrides.emergency
        with stored.following() as writes, emergency.following() as edits:
            records, in_the_file = list(stored), list(emergency)
            while True:
                if not self._admit_a_replica(visitor):
                    records = [record.redacted() for record in records]
                clears = [record for record in in_the_file if not record.data]
                for part in peers.store_parts(records, clears):
                    await call.send(part)
                await call.send(peers.CAUGHT_UP)
                with trio.move_on_after(heartbeat_secs):
                    await store.changed.until(lambda: writes or edits)
                records, in_the_file = writes.take_nowait(), edits.take_nowait()

    async def _confirm(self, call: Call, first: bytes, visitor: Visitor) -> None:
        reads_reasons = self._admit_a_replica(visitor)
        inquiry = peers.read_json(parse(v1.ConfirmRequest, first).inquiry, Inquiry)
        delivery = await self.delivery(inquiry)
        if not reads_reasons:
            delivery.in_force = [entry.redacted() for entry in delivery.in_force]
        call.send_nowait(bytes(v1.ConfirmResponse(canonical(delivery))), last=True)

    def _admit_a_replica(self, visitor: Visitor) -> bool:
        """Whether it may read reasons. Asked before each message, as its key may be revoked."""
        grant = self._state.access.authorize(visitor.credential, visitor.need)
        if not grant.scope.sees_all:
            raise GRPCError(Status.PERMISSION_DENIED, "a replica's key must see every flag set")
        return may_read_reasons(grant, private=self._private)

    def _holds(self, inquiry: Inquiry) -> bool:
        stored = self._state.store.overrides.stored
        held = {record.flag_set: record.stamp for record in stored.with_key(inquiry.key)}
        return all(held.get(flag_set, 0) >= stamp for flag_set, stamp in inquiry.stamps)

    def _look(self, inquiry: Inquiry, version: int) -> Delivery:
        state, scope = self._state, Scope(inquiry.flag_sets)
        delivery = Delivery(state.name, state.id, applied=self._holds(inquiry))
        if not delivery.applied:
            return delivery
        delivery.in_force = list(in_force(state.store, scope, inquiry.key))
        for subscriber, head in self._watching(inquiry.key, scope):
            delivery.subscribers += 1
            has_it = subscriber.cursor >= min(version, head)
            delivery.sent += has_it and not subscriber.stream.outlet.unsent
        _, *below = roster(own_report(state), inquiry.teams).nodes
        delivery.nodes = [
            Below(node.name, node.up_to_date, node.subscribers, node.last_contact_secs)
            for node in below
            if "stopped" not in node.conditions
        ]
        return delivery

    def _watching(self, key: str, scope: Scope) -> Iterator[tuple[Subscriber, int]]:
        """Those whose view has the flag, or had it made up, each with its view's version."""
        made_up = not self._state.store.flags.with_key(key)
        for topic, subscriber in self._fanout:
            view, flag = topic.view, topic.view.get(key)
            concerned = scope.sees(flag.flag_set) if flag else made_up and scope.sees_all
            if concerned and not view.lens.for_nodes:
                yield subscriber, view.version
