"""The server's side of gRPC: one connection, and the calls that arrive on it.

Each call runs its handler in a task of its own. But a task costs more than most unary answers do,
so a call is first offered to a plain function.
"""

import math

import trio
from h2.errors import ErrorCodes
from h2.events import DataReceived, Event, RemoteSettingsChanged, RequestReceived, StreamReset
from h2.exceptions import ProtocolError

from relay.net.budget import Share
from relay.net.grpc_call import MAX_MESSAGE_BYTES, Call, GrpcHandler, QuickHandler
from relay.net.h2_insides import MAX_STREAMS
from relay.net.http2 import MAX_CONTROL_BYTES, Connection
from relay.net.link import Link
from relay.net.peer import Peer

MAX_UNREAD_BYTES = 16 * MAX_MESSAGE_BYTES  # In all of a connection's calls together.

# A reset costs the client nothing and us a call's set-up, and a change of settings visits every
# stream. The two share a rate, whose burst lets a proxy drop all its calls at once.
RESET_BURST = MAX_STREAMS + 200
RESETS_PER_SEC = 200


class GrpcConnection(Connection[Call]):
    """One client's HTTP/2 connection."""

    def __init__(
        self,
        link: Link,
        peer: Peer,
        share: Share,
        handler: GrpcHandler,
        quick: QuickHandler,
        *,
        idle_secs: float,
        stall_secs: float,
    ) -> None:
        super().__init__(link, client=False)
        self.peer = peer
        self.share = share
        self.stall_secs = stall_secs
        self._idle_secs = idle_secs
        self._handler, self._quick = handler, quick
        self._new: list[Call] = []
        self._nursery: trio.Nursery
        self._draining = False
        self._paid_off_at = -math.inf  # When a whole burst is allowed again.

    async def serve(self) -> None:
        """Serve calls until the client leaves, breaks the protocol, or is idle for too long."""
        self._start_idling()
        async with trio.open_nursery() as self._nursery:
            try:
                await self.link.feed(self.on_bytes)
                self.machine.go_away()
            except TimeoutError:
                self.machine.go_away(reason=b"idle")
            except OSError, ProtocolError:
                pass  # For a ProtocolError, a GOAWAY that names it has gone out.
            self.stop()

    def stop(self, error: Exception | None = None) -> None:
        for call in self.streams.values():
            call._disconnect()
        self.close()

    def drain(self) -> None:
        """End the connection gracefully as soon as it has served a call and has none left."""
        self._draining = True
        if not self.streams:
            self._start_idling()

    def on_event(self, event: Event) -> None:
        match event:
            case RequestReceived():
                self._begin(event)
            case StreamReset(stream_id=stream_id) if stream_id in self.streams:
                self.streams[stream_id]._disconnect()
                self._count_reset()
            case RemoteSettingsChanged():
                self._count_reset()
            case DataReceived():
                super().on_event(event)
                if self.share.size > MAX_UNREAD_BYTES:
                    self._calm_down(f"unread requests are over {MAX_UNREAD_BYTES} bytes")
            case _:
                super().on_event(event)

    def _begin(self, request: RequestReceived) -> None:
        stream_id = request.stream_id
        if len(self.streams) >= MAX_STREAMS or not self.is_open(stream_id):
            self.reset(stream_id, ErrorCodes.REFUSED_STREAM)
            self._count_reset()
            return
        try:
            call = Call(self, request)
        except ProtocolError:
            self.reset(stream_id, ErrorCodes.PROTOCOL_ERROR)
            self._count_reset()
            return
        if not call.headers.get("content-type", "").startswith("application/grpc"):
            self._refuse(stream_id, b"415")
        elif call.headers[":method"] != "POST":
            self._refuse(stream_id, b"405")
        else:
            self.streams[stream_id] = call
            self._new.append(call)

    def after_events(self) -> None:
        if not self._new:
            return
        new, self._new = self._new, []
        for call in new:
            # Once answers pile up, each call needs a task to see whether its client has stalled.
            piling = (
                self.blocked or self.link.unsent or self.machine.output_bytes > MAX_CONTROL_BYTES
            )
            if piling or not call._try(self._quick):
                self._nursery.start_soon(self._run, call, self._handler, name="gRPC call")
            elif call._sending:  # The client has yet to take all of the answer.
                self._nursery.start_soon(self._run, call, None, name="gRPC call")
            else:
                del self.streams[call.id]
        self.flush()
        if self.streams:
            self.link.deadline = math.inf
        else:
            self._start_idling()

    def _refuse(self, stream_id: int, http_status: bytes) -> None:
        hint = b"HTTP/2 on this port is for gRPC; use HTTP/1.1 for anything else"
        headers = (b":status", http_status), (b"grpc-status", b"13"), (b"grpc-message", hint)
        self.machine.answer(stream_id, headers, end=True)
        self.reset(stream_id, ErrorCodes.NO_ERROR)

    async def _run(self, call: Call, handler: GrpcHandler | None) -> None:
        try:
            await call._run(handler)
        finally:
            del self.streams[call.id]
        if not self.streams:
            self._start_idling()

    def _on_drained(self) -> None:
        super()._on_drained()
        if not self.streams:
            self._start_idling()

    def _start_idling(self) -> None:
        if self.link.unsent:
            self.link.deadline = trio.current_time() + self.stall_secs
        elif self._draining and self.machine.highest_inbound_stream_id:
            self.link.end()
        else:
            self.link.deadline = trio.current_time() + self._idle_secs

    def _count_reset(self) -> None:
        now = trio.current_time()
        self._paid_off_at = max(now, self._paid_off_at) + 1 / RESETS_PER_SEC
        if self._paid_off_at - now > RESET_BURST / RESETS_PER_SEC:
            self._calm_down("too many resets or changes of settings")

    def _calm_down(self, reason: str) -> None:
        self.machine.go_away(ErrorCodes.ENHANCE_YOUR_CALM, reason.encode())
        raise ProtocolError(reason)
