"""One gRPC call, on the server's side.

A handler that returns ends its call with OK, and one that raises GRPCError with that status.
A reset, the call's deadline and the loss of the connection cancel it.
"""

import math
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

import trio
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from grpclib.metadata import decode_timeout, encode_grpc_message
from h2.errors import ErrorCodes
from h2.events import RequestReceived

from relay.net.budget import SPENT
from relay.net.h2_insides import Fields, check_request
from relay.net.headers import decode_headers, encode_headers
from relay.net.http import KNOWN_HEAD_BYTES, KNOWN_HEAD_FIELDS, MAX_HEAD_BYTES
from relay.net.http2 import Stream
from relay.net.status import stalled, verdict
from relay.net.tasks import wait_sent

if TYPE_CHECKING:
    from relay.net.grpc_server import GrpcConnection

type GrpcHandler = Callable[[Call], Awaitable[None]]
type QuickHandler = Callable[[Call], bool]
"""It answers a call that needs no waiting. Or it returns False, having done nothing."""

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_STATUS_CHARS = 500  # Even percent-encoded, this fits the 8 KiB that clients allow trailers.
DEADLINE_SLACK_SECS = 1.5  # A client's own timer runs ahead by the latency and its rounding up.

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
        fields = request.headers
        self._timeout = dict(fields).get(_TIMEOUT)
        self._head_bytes = sum([len(name) + len(value) for name, value in fields])
        small = self._head_bytes <= KNOWN_HEAD_BYTES and len(fields) <= KNOWN_HEAD_FIELDS
        read = _read_request if small else _read_request.__wrapped__
        self.headers = read(tuple([field for field in fields if field[0] != _TIMEOUT]))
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
        await self.flush()

    async def flush(self) -> None:
        """Wait until all has gone. Raise GRPCError if the client stalls."""
        if not await wait_sent(lambda: self.unsent, self._sent, self._connection.stall_secs):
            self.abandon()
            raise stalled()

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
        if not self._sending:
            return False
        try:
            self._admit()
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
                    if (secs := self._admit()) is not None:
                        self._scope.deadline = due = trio.current_time() + secs
                        self._due_from = due - min(DEADLINE_SLACK_SECS, secs / 10)
                    if handler is not None:
                        await handler(self)
                except Exception as raised:
                    error = verdict(raised, repr(self.path))
                self.on_ready = None
                await self.flush()
        except Exception as raised:  # A stall, or a failure in the handler's clean-up.
            error = error or verdict(raised, repr(self.path))
        if error is None and self._scope.cancelled_caught:
            error = GRPCError(Status.DEADLINE_EXCEEDED, "the call's deadline has passed")
        if error is None and self._truncated:
            error = stalled()
        self._finish(error)
        self._connection.flush()

    def _admit(self) -> float | None:
        """Return how long the client will wait, if it has said."""
        if self._head_bytes > MAX_HEAD_BYTES:
            raise GRPCError(
                Status.RESOURCE_EXHAUSTED, f"the metadata is over {MAX_HEAD_BYTES} bytes"
            )
        try:
            return decode_timeout(self._timeout.decode()) if self._timeout else None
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
