"""flagd.evaluation's EventStream: which flags a provider must drop from its cache.

Naming a flag too many costs one call, and naming one too few leaves a wrong value for good.
Providers keep their caches when they reconnect, perhaps from another node, so a new stream begins
by naming every flag.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import trio

from relay.net.grpc_call import Call
from relay.serve.fanout import NOWHERE, Fanout, Message, Topic
from relay.serve.routes import GrpcRoute, Route
from relay.serve.streams import Streams
from relay.serve.visitor import Visitor, age_headers
from relay.state.access import Need
from relay.state.node import NodeState
from relay.state.view import View
from relay.wire import evaluation as wire
from relay.wire.headers import SELECTOR

KEEP_ALIVE_SECS = 20  # flagd's.
MAX_DELETED_KEYS = 100_000


@dataclass(frozen=True)
class _Changes(Topic):
    every_set: View
    """With the flags that another set's hide. The JavaScript provider sends its selector with
    each Resolve call but not for this stream, so it may have cached any of them."""
    added: dict[str, float] = field(compare=False)
    """The version at which each key was first seen, or infinity once it is deleted."""

    @property
    def head(self) -> int:
        return max(self.view.version, self.every_set.version, self.every_set.overrides_version)

    def messages(self, cursor: int, has_flags: bool) -> Sequence[Message]:
        events = self._greeting() if cursor == NOWHERE else self._since(cursor)
        return [(event,) for event in events]

    def _greeting(self) -> list[bytes]:
        for flag in self.view:
            self._kind(flag.key, NOWHERE)
        deleted = {key: "delete" for key in self.added if self.view.get(key) is None}
        self._forget_deleted_keys()
        return [
            wire.event("provider_ready"),
            # On this the Go provider drops everything, even flags that this node never knew.
            wire.event("configuration_change"),
            *self.view.derive(_every_key),
            *wire.change_events(deleted),
        ]

    def _since(self, cursor: int) -> list[bytes]:
        keys = {record.key for record in self.every_set.overrides_since(cursor)}
        for view in self.view, self.every_set:
            if (changes := view.changes_since(cursor)) is None:
                keys.update(self.added, (flag.key for flag in view))
            else:
                keys.update(key for _, key in changes)
        self._forget_deleted_keys()
        return wire.change_events({key: self._kind(key, cursor) for key in keys})

    def _forget_deleted_keys(self) -> None:
        if len(self.added) > len(self.view) + MAX_DELETED_KEYS:
            for key in [key for key in self.added if self.view.get(key) is None]:
                del self.added[key]

    def _kind(self, key: str, cursor: int) -> str:
        if self.view.get(key) is None:
            self.added[key] = math.inf
            return "delete"
        if self.added.get(key, math.inf) == math.inf:
            self.added[key] = self.head
        return "write" if self.added[key] > cursor else "update"


def _every_key(view: View) -> list[bytes]:
    return wire.change_events({flag.key: "update" for flag in view})


class EventStreams:
    def __init__(self, state: NodeState, streams: Streams, fanout: Fanout) -> None:
        self._state, self._streams, self._fanout = state, streams, fanout
        self._added = WeakKeyDictionary[View, dict[str, float]]()
        """It outlives a view's streams, so that one which returns hears what was deleted."""

    def routes(self) -> list[Route]:
        return [
            GrpcRoute(f"{service}/EventStream", Need.EVALUATE, self._stream, needs_flags=False)
            for service in (wire.V1, wire.V2)
        ]

    async def _stream(self, call: Call, data: bytes, visitor: Visitor) -> None:
        state, store = self._state, self._state.store
        selector = call.headers.get(SELECTOR, "")
        with (
            self._streams.open(visitor, call, "flagd.evaluation") as stream,
            visitor.holding(selector) as view,
            visitor.holding(selector, for_nodes=True) as every_set,
        ):
            await store.changed.until(lambda: store.loaded.value)
            call.response_headers = age_headers(state)
            topic = _Changes(state, view, every_set, self._added.setdefault(view, {}))
            with self._fanout.subscribed(stream, topic) as subscriber:
                while True:
                    await trio.sleep(KEEP_ALIVE_SECS)
                    subscriber.say(wire.event("keep_alive"))
