"""The server's side of gRPC: each call runs its handler in a task of its own.

A handler that returns ends its call with OK, and one that raises GRPCError with that status.
A reset, the call's deadline and the loss of the connection cancel it.

A task costs more than most unary answers do, so each call is first offered to a plain function.
"""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Literal

import trio
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from grpclib.metadata import decode_timeout, encode_grpc_message
from h2.errors import ErrorCodes
from h2.events import DataReceived, Event, RemoteSettingsChanged, RequestReceived, StreamReset
from h2.exceptions import ProtocolError

from relay.net.budget import SPENT, Share
from relay.net.h2_insides import MAX_STREAMS, Fields, check_request
from relay.net.headers import decode_headers, encode_headers
from relay.net.http import MAX_HEAD_BYTES
from relay.net.http2 import Connection, Stream
from relay.net.link import Link
from relay.net.peer import Peer
from relay.net.status import stalled, verdict
from relay.net.tasks import wait_sent

type GrpcHandler = Callable[[Call], Awaitable[None]]
type QuickHandler = Callable[[Call], bool]
"""It answers a call that needs no waiting. Or it returns False, having done nothing."""

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_UNREAD_BYTES = 16 * MAX_MESSAGE_BYTES  # In all of a connection's calls together.
MAX_STATUS_CHARS = 500  # Even percent-encoded, this fits the 8 KiB that clients allow trailers.
DEADLINE_SLACK_SECS = 1.5  # A client's own timer runs ahead by the latency and its rounding up.

# A reset costs the client nothing and us a call's set-up, and a change of settings visits every
# stream. The two share a rate, whose burst lets a proxy drop all its calls at once.
RESET_BURST = MAX_STREAMS + 200
RESETS_PER_SEC = 200

_RESPONSE = (
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"gzip"),
)
_OK = ((b"grpc-status", b"0"),)
_TIMEOUT = b"grpc-timeout"


@lru_cache(maxsize=256)  # A client's calls differ only in their method and their timeout.
def _read_request(fields: Fields) -> Mapping[str, str]:
    """Raises ProtocolError."""
    check_request(fields)
    return MappingProxyType(decode_headers(fields, join=False))


@lru_cache(maxsize=16)
def _response(headers: tuple[tuple[str, str], ...]) -> Fields:
    return *_RESPONSE, *((name.lower(), value) for name, value in encode_headers(headers))


def _status(error: GRPCError | None) -> Fields:
    if error is None:
        return _OK
    code = (b"grpc-status", b"%d" % error.status.value)
    if not error.message:
        return (code,)
    text = error.message[:MAX_STATUS_CHARS].encode(errors="replace").decode()
    return code, (b"grpc-message", encode_grpc_message(text).strip().encode())


class Call(Stream):
    """One call, as its handler sees it. It is an `Outlet`."""

    _connection: GrpcConnection

    def __init__(self, connection: GrpcConnection, request: RequestReceived) -> None:
        """Raises ProtocolError if the request is malformed."""
        super().__init__(connection, request.stream_id, MAX_MESSAGE_BYTES)
        self._timeout = dict(request.headers).get(_TIMEOUT)
        self._oversized = sum([len(n) + len(v) for n, v in request.headers]) > MAX_HEAD_BYTES
        read = _read_request.__wrapped__ if self._oversized else _read_request
        self.headers = read(tuple([field for field in request.headers if field[0] != _TIMEOUT]))
        self.path = self.headers.get(":path", "")
        self.peer = connection.peer
        self.response_headers: list[tuple[str, str]] = []
        """Sent with the first message, or with the status if there is none."""
        self._in_hand = 0  # The size of the message that the handler is working on.
        self._held = 0  # What it has of the connection's share.
        self._over_budget = False
        self._cut_off = False
        self._due_from = math.inf
        self._answered = False
        self._truncated = False
        self._scope = trio.CancelScope()

    @property
    def outcome(self) -> Literal["deadline_exceeded", "client_disconnect"] | None:
        """Why the handler was cancelled, if the call is to blame."""
        if self._cut_off:
            return "client_disconnect"
        return "deadline_exceeded" if self._scope.cancel_called else None

    async def receive(self) -> bytes | None:
        """Return the next message, or None once the client has ended its side."""
        self._hold(0)
        await self._wait_for_message()
        if (message := self.receive_nowait()) is None:
            await trio.lowlevel.checkpoint_if_cancelled()  # A lost client has not ended its side.
            if self._inbox:
                raise GRPCError(Status.INTERNAL, "the request ends in the middle of a message")
        return message

    def receive_nowait(self) -> bytes | None:
        """Return the next message, or None unless all of it is here."""
        message = self._take_message()
        self._hold(len(message or b""))
        if self._over_budget:
            raise GRPCError(Status.UNAVAILABLE, SPENT)
        return message

    def send_nowait(self, *parts: bytes, last: bool = False) -> None:
        """After the `last`, the handler returns at once, and the status goes in the same write."""
        if self._sending:
            if not self._answered:
                self._connection.machine.answer(self.id, self._head())
                self._answered = True
            self._connection.send_message(self, parts, last)

    async def send(self, *parts: bytes) -> None:
        """Send one message and wait until it has gone. Raise GRPCError if the client stalls."""
        self.send_nowait(*parts)
        await trio.lowlevel.checkpoint()
        await self._wait_sent()

    def abandon(self) -> None:
        """Drop whatever is unsent, so that the status does not wait behind it."""
        self._truncated = self._truncated or self._queued > 0
        self._stop_sending()

    def _on_data(self, data: bytes, window_used: int) -> None:
        super()._on_data(data, window_used)
        self._hold(self._in_hand)

    def _hold(self, in_hand: int) -> None:
        """Account for the inbox and the handler's message. Past the budget, take no more."""
        share, before = self._connection.share, self._held
        self._in_hand, self._held = in_hand, in_hand + len(self._inbox)
        if not share.resize(share.size + self._held - before):
            self._over_budget = True
            self._stop_receiving()
            self._inbox.clear()
            self._hold(in_hand)

    async def _wait_sent(self) -> None:
        if not await wait_sent(lambda: self.unsent, self._sent, self._connection.stall_secs):
            self.abandon()
            raise stalled()

    def _head(self) -> Fields:
        return _response(tuple(self.response_headers))

    def _disconnect(self) -> None:
        # A client resets a call at its deadline, a moment before our own timer would fire.
        if not self._scope.cancel_called:
            self._cut_off = trio.current_time() < self._due_from
        self._stop_sending()
        self._scope.cancel()

    def _try(self, quick: QuickHandler) -> bool:
        """Say whether it took the call."""
        if self._oversized or not self._sending:
            return False
        try:
            if not quick(self):
                return False
        except Exception as raised:
            self._finish(verdict(raised, repr(self.path)))
        else:
            if not self.unsent:
                self._finish(None)
        return True

    async def _run(self, handler: GrpcHandler | None) -> None:
        error = None
        try:
            with self._scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                try:
                    self._admit()
                    if handler is not None:
                        await handler(self)
                except Exception as raised:
                    error = verdict(raised, repr(self.path))
                self.on_ready = None
                if self.unsent:
                    await self._wait_sent()
        except Exception as raised:  # A stall, or a failure in the handler's clean-up.
            error = error or verdict(raised, repr(self.path))
        if error is None and self._scope.cancelled_caught:
            error = GRPCError(Status.DEADLINE_EXCEEDED, "the call's deadline has passed")
        if error is None and self._truncated:
            error = stalled()
        self._finish(error)
        self._connection.flush()

    def _admit(self) -> None:
        if self._oversized:
            raise GRPCError(
                Status.RESOURCE_EXHAUSTED, f"the metadata is over {MAX_HEAD_BYTES} bytes"
            )
        if self._timeout:
            try:
                secs = decode_timeout(self._timeout.decode())
                self._scope.deadline = trio.current_time() + secs
                self._due_from = self._scope.deadline - min(DEADLINE_SLACK_SECS, secs / 10)
            except ValueError, OverflowError:
                raise GRPCError(Status.INTERNAL, "the grpc-timeout is malformed") from None

    def _finish(self, error: GRPCError | None) -> None:
        self.on_ready = None
        self._stop_sending()
        self._stop_receiving()
        self._inbox.clear()
        self._hold(0)
        connection = self._connection
        if connection.is_open(self.id):
            trailers = _status(error) if self._answered else self._head() + _status(error)
            connection.machine.answer(self.id, trailers, end=True)
            connection.reset(self.id, ErrorCodes.NO_ERROR)  # If the client is still sending.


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
            if not call._try(self._quick):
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
