"""The fan-out: the one place where subscribers' cursors move, for every protocol and transport.

A subscriber has no queue, only a cursor: the store version that it has been brought to. Whenever
its outlet can take more, it is sent the way from there to the newest version. So a slow one skips
versions, and all who stand at one cursor of one topic share the same bytes.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import trio
from grpclib import GRPCError, Status

from relay.net.status import stalled
from relay.serve.streams import Stream
from relay.signals import next_tick
from relay.state.node import NodeState
from relay.state.view import View

log = logging.getLogger(__name__)

type Message = tuple[bytes, ...]
"""Pieces, which the transport sends as one."""

type _Blocked = dict[Subscriber, tuple[float, int] | None]
"""Those with a message partly sent: when they last made headway, and how much was left then."""

NOWHERE = -1
"""The cursor of a subscriber that has been sent nothing."""

TURN_SECS = 0.004  # How long to send before probes, pings and replies get a turn.
SHARE_SECS = 0.25  # How long a message may be reused: some of them say what time it is.


@dataclass(frozen=True)
class Topic(ABC):
    """A view, as one protocol tells it. Equal topics share their messages."""

    state: NodeState
    view: View

    @property
    def head(self) -> int:
        """The last version that changed anything which this topic tells."""
        return max(self.view.version, self.state.store.context.version)

    @property
    def flags_version(self) -> int:
        """The last version that changed its flags or overrides."""
        return self.view.version

    @abstractmethod
    def messages(self, cursor: int, has_flags: bool) -> Sequence[Message]:
        """What takes a subscriber from `cursor` to the head, which may be nothing.

        `has_flags` says that a new subscriber already holds the view's flags.
        """

    def stamp(self, revision: int, at_head: bool) -> bytes:
        """The bytes that end a stream's `revision`th message, and are its own."""
        return b""


class _Audience:
    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        self.subscribers: set[Subscriber] = set()
        self.told = topic.head
        """The head at which everyone was last offered the news."""
        self._shared: dict[tuple[int, bool], Sequence[Message]] = {}
        self._shared_head, self._shared_until = NOWHERE, 0.0

    def messages(self, cursor: int, has_flags: bool, head: int) -> Sequence[Message]:
        now = time.monotonic()
        if head != self._shared_head or now > self._shared_until:
            self._shared, self._shared_head, self._shared_until = {}, head, now + SHARE_SECS
        messages = self._shared.get((cursor, has_flags))
        if messages is None:
            messages = self._shared[cursor, has_flags] = self.topic.messages(cursor, has_flags)
        return messages


class Subscriber:
    def __init__(
        self, stream: Stream, audience: _Audience, digest: bytes, blocked: _Blocked
    ) -> None:
        self.stream = stream
        self.cursor = NOWHERE
        self.revision = 0
        self._audience = audience
        self._blocked = blocked
        self._digest = digest
        """Of the flags that it came with, until it has been told of ours."""
        self._rest: list[Message] = []
        """The messages still to go of a step that takes several, last first."""
        self._aside: bytes | None = None
        self._updated_at = 0
        """The revision that ends its last update of flags or overrides."""

    def say(self, aside: bytes) -> None:
        """Send something that is for this stream alone, in place of any aside still unsent."""
        self._aside = aside or self._aside or b""
        self.pump()

    def is_newest(self, revision: int) -> bool:
        """Whether that revision of this stream holds the newest flags and overrides."""
        return (
            self.cursor >= self._audience.topic.flags_version and 0 < self._updated_at <= revision
        )

    def pump(self) -> None:
        """Send until nothing is new or the outlet is full. The outlet calls again as it drains."""
        stream, topic = self.stream, self._audience.topic
        outlet = stream.outlet
        if outlet.unsent:
            return
        if self._blocked:
            self._blocked.pop(self, None)
        head = topic.head
        while stream.ending is None:
            if self._rest:
                message = self._rest.pop()
            elif self.cursor != head:
                self._advance(head)
                continue
            elif self._aside is not None:
                message, self._aside = (self._aside,), None
            else:
                return
            self.revision += 1
            outlet.send_nowait(*message, topic.stamp(self.revision, self.cursor == head))
            if outlet.unsent:
                self._blocked[self] = None
                return

    def _advance(self, head: int) -> None:
        audience, has_flags = self._audience, False
        topic = audience.topic
        if self._digest and topic.state.store.loaded.value:
            has_flags, self._digest = self._digest == topic.view.digest, b""
        self._rest += audience.messages(self.cursor, has_flags, head)[::-1]
        if self.cursor < topic.flags_version:
            self._updated_at = self.revision + len(self._rest)
        self.cursor = head


class Fanout:
    def __init__(self, state: NodeState, stall_secs: float, min_bytes_per_sec: int) -> None:
        self._state = state
        self._stall_secs = stall_secs
        self._min_headway = min_bytes_per_sec * stall_secs
        self._audiences: dict[Topic, _Audience] = {}
        self._blocked: _Blocked = {}

    def __iter__(self) -> Iterator[tuple[Topic, Subscriber]]:
        for topic, audience in self._audiences.items():
            yield from ((topic, subscriber) for subscriber in audience.subscribers)

    @contextmanager
    def subscribed(self, stream: Stream, topic: Topic, digest: bytes = b"") -> Iterator[Subscriber]:
        """Keep a stream current. Its first message and its cursor are taken in one step."""
        audience = self._audiences.get(topic)
        if audience is None:
            audience = self._audiences[topic] = _Audience(topic)
        subscriber = Subscriber(stream, audience, digest, self._blocked)
        audience.subscribers.add(subscriber)
        stream.outlet.on_ready = subscriber.pump
        try:
            subscriber.pump()
            yield subscriber
        finally:
            stream.outlet.on_ready = None
            self._blocked.pop(subscriber, None)
            audience.subscribers.remove(subscriber)
            if not audience.subscribers:
                del self._audiences[topic]

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._drop_the_stalled)
            store, told = self._state.store, NOWHERE
            while True:
                while store.version == told:
                    await store.changed.wait()
                told = store.version
                await self._tell_everyone()

    async def _tell_everyone(self) -> None:
        clock, anyone = time.perf_counter, False
        started = clock()
        turn_ends = started + TURN_SECS
        for audience in list(self._audiences.values()):
            if audience.told == (head := audience.topic.head):
                continue
            audience.told, anyone = head, True
            for subscriber in list(audience.subscribers):
                try:
                    if subscriber in audience.subscribers:  # It may have left during a turn.
                        subscriber.pump()
                except Exception:
                    log.exception("a fault of ours ended a stream")
                    subscriber.stream.end("error", GRPCError(Status.INTERNAL, "internal error"))
                if clock() > turn_ends:
                    await trio.lowlevel.checkpoint()
                    turn_ends = clock() + TURN_SECS
        if anyone:
            self._state.meters.record("fanout_duration", clock() - started)

    async def _drop_the_stalled(self) -> NoReturn:
        while True:
            await next_tick(min(1, self._stall_secs / 8))
            now = trio.current_time()
            for subscriber, mark in list(self._blocked.items()):
                unsent = subscriber.stream.outlet.unsent
                if mark is None or mark[1] - unsent >= self._min_headway:
                    self._blocked[subscriber] = now, unsent
                elif now - mark[0] >= self._stall_secs:
                    self._drop(subscriber)

    def _drop(self, subscriber: Subscriber) -> None:
        del self._blocked[subscriber]
        stream = subscriber.stream
        stream.end("fell_behind", stalled())
        stream.outlet.abandon()
        self._state.meters.count("dropped_subscribers")
        client = stream.visitor.grant.client_id
        log.warning(
            "dropped a subscriber that fell behind%s", f" (client {client})" if client else ""
        )
