"""flagd.evaluation's EventStream: which flags a provider must drop from its cache.

Naming a flag too many costs one call, and naming one too few leaves a wrong value for good.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import trio

from relay.net.grpc_server import Call
from relay.serve.fanout import NOWHERE, Fanout, Message, Topic
from relay.serve.routes import GrpcRoute, Route
from relay.serve.streams import Streams
from relay.serve.visitor import SELECTOR_HEADER, Visitor, age_headers
from relay.state.access import Need
from relay.state.node import NodeState
from relay.state.view import Lens, View
from relay.wire import evaluation as wire

KEEP_ALIVE_SECS = 20  # flagd's.
MAX_DELETED_KEYS = 100_000

# The Python provider ends its stream every ten minutes, waits five seconds, and keeps its cache.
# So a new stream also hears of what changed since any like it ended, this long ago at most.
RETURN_SECS = 60
MAX_DEPARTED_VIEWS = 1024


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
        if cursor != NOWHERE:
            return [(event,)] if (event := self.since(cursor)) else []
        return [(wire.event("provider_ready"),)]

    def since(self, cursor: int) -> bytes:
        """The change event, or nothing if nothing changed."""
        keys = {record.key for record in self.every_set.overrides_since(cursor)}
        for view in self.view, self.every_set:
            if (changes := view.changes_since(cursor)) is None:
                keys.update(self.added, (flag.key for flag in view))
            else:
                keys.update(key for _, key in changes)
        if len(self.added) > len(self.view) + MAX_DELETED_KEYS:
            for key in [key for key, at in self.added.items() if at == math.inf]:
                del self.added[key]
        return wire.change_event({key: self._kind(key, cursor) for key in keys}) if keys else b""

    def _kind(self, key: str, cursor: int) -> str:
        if self.view.get(key) is None:
            self.added[key] = math.inf
            return "delete"
        if self.added.get(key, math.inf) == math.inf:
            self.added[key] = self.head
        return "write" if self.added[key] > cursor else "update"


class EventStreams:
    def __init__(self, state: NodeState, streams: Streams, fanout: Fanout) -> None:
        self._state, self._streams, self._fanout = state, streams, fanout
        self._departures: dict[Lens, dict[int, float]] = {}
        """For each view, the cursors at which streams ended, and when one last did."""

    def routes(self) -> list[Route]:
        return [
            GrpcRoute(f"{service}/EventStream", Need.EVALUATE, self._stream, needs_flags=False)
            for service in (wire.V1, wire.V2)
        ]

    async def _stream(self, call: Call, data: bytes, visitor: Visitor) -> None:
        state, store = self._state, self._state.store
        selector = call.headers.get(SELECTOR_HEADER, "")
        with (
            self._streams.open(visitor, call, "flagd.evaluation") as stream,
            visitor.holding(selector) as view,
            visitor.holding(selector, for_nodes=True) as every_set,
        ):
            await store.changed.until(lambda: store.loaded.value)
            call.response_headers = age_headers(state)
            topic = _Changes(state, view, every_set, {flag.key: NOWHERE for flag in view})
            with self._fanout.subscribed(stream, topic) as subscriber:
                try:
                    cursors = self._recent_departures(view.lens)
                    if cursors and (missed := topic.since(min(cursors))):
                        subscriber.say(missed)
                    del topic  # Only the first stream's is needed, and each has all the keys.
                    while True:
                        await trio.sleep(KEEP_ALIVE_SECS)
                        if not call.unsent:  # Else it could take the place of the missed changes.
                            subscriber.say(wire.event("keep_alive"))
                finally:
                    self._note_departure(view.lens, subscriber.cursor)

    def _note_departure(self, lens: Lens, cursor: int) -> None:
        cursors = self._recent_departures(lens) | {cursor: trio.current_time()}
        self._departures.pop(lens, None)
        self._departures[lens] = cursors
        if len(self._departures) > MAX_DEPARTED_VIEWS:
            del self._departures[next(iter(self._departures))]

    def _recent_departures(self, lens: Lens) -> dict[int, float]:
        since = trio.current_time() - RETURN_SECS
        return {cursor: at for cursor, at in self._departures.get(lens, {}).items() if at > since}
