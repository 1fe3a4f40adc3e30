"""Long-lived streams, and the reasons for which the node ends them.

None ever ends with OK, which the JavaScript provider would take as leave never to reconnect.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import trio
from grpclib import GRPCError, Status

from relay.net.outlet import Outlet
from relay.serve.visitor import Visitor
from relay.state.node import NodeState

MAX_AGE_JITTER = 0.2  # Streams that began together must not all end together.


class Stream:
    __slots__ = ("ending", "outlet", "scope", "visitor")

    def __init__(self, visitor: Visitor, outlet: Outlet, deadline: float) -> None:
        self.visitor = visitor
        self.outlet = outlet
        self.scope = trio.CancelScope(deadline=deadline)
        self.ending: tuple[str, GRPCError] | None = None
        """A word for the metrics, and what the peer is told. Nothing is sent once it is set."""

    def end(self, reason: str, error: GRPCError) -> None:
        self.ending = self.ending or (reason, error)
        self.scope.cancel()


class Streams:
    def __init__(self, state: NodeState, max_age_secs: float | None) -> None:
        self._state = state
        self._max_age_secs = max_age_secs or math.inf
        self._open: set[Stream] = set()
        state.access.on_change = self._check_everyone

    @contextmanager
    def open(self, visitor: Visitor, outlet: Outlet, protocol: str) -> Iterator[Stream]:
        """Run a stream's body until the node ends it, and then raise GRPCError with the reason."""
        state, started = self._state, trio.current_time()
        if state.draining:
            raise _shutting_down()
        lifetime = self._max_age_secs * (1 - MAX_AGE_JITTER * random.random())
        stream = Stream(visitor, outlet, started + lifetime)
        self._check(stream)  # A handshake may have come between the gate and here.
        self._open.add(stream)
        state.streams[protocol] += 1
        reason = "client_disconnect"
        try:
            with stream.scope:
                yield stream
                return
            stream.end("max_age", GRPCError(Status.UNAVAILABLE, "the stream is old; reconnect"))
            assert stream.ending is not None
            reason, error = stream.ending
            raise error
        except Exception:
            reason = reason if stream.ending else "error"
            raise
        finally:
            self._open.remove(stream)
            state.streams[protocol] -= 1
            reason = getattr(outlet, "outcome", None) or reason
            duration = trio.current_time() - started
            state.meters.record("stream_duration", duration, protocol=protocol, reason=reason)

    async def drain(self, secs: float) -> None:
        """End every stream, evenly over `secs`, so that the other replicas are not stampeded."""
        started, streams = trio.current_time(), list(self._open)
        for place, stream in enumerate(streams, 1):
            await trio.sleep_until(started + secs * place / (len(streams) + 1))
            stream.end("shutdown", _shutting_down())
        await trio.sleep_until(started + secs)

    def _check_everyone(self) -> None:
        for stream in self._open:
            self._check(stream)

    def _check(self, stream: Stream) -> None:
        visitor = stream.visitor
        try:
            if self._state.access.authorize(visitor.credential, visitor.need) != visitor.grant:
                raise GRPCError(
                    Status.UNAVAILABLE, "what this client may see has changed; reconnect"
                )
        except GRPCError as error:
            stream.end("revoked", error.with_traceback(None))


def _shutting_down() -> GRPCError:
    return GRPCError(Status.UNAVAILABLE, "this node is shutting down")
