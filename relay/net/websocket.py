"""WebSocket, made to look like a gRPC call, so that one protocol can run over either.

A call's status travels as close code 4000 + status, with its message as the reason.
trio-websocket does the handshakes, the reading and the pings. A server's messages need no mask,
so they are framed here, around the caller's shared buffers.
"""

import math
import ssl
import struct
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote, urlsplit

import h11
import trio
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from trio_websocket import (
    ConnectionClosed,
    ConnectionRejected,
    WebSocketConnection,
    wrap_client_stream,
    wrap_server_stream,
)
from wsproto.utilities import ProtocolError

from relay.net.budget import SPENT, Share
from relay.net.dial import CONNECT_SECS, dial, reject_tls_reply
from relay.net.errors import LinkError, explain, printable
from relay.net.headers import decode_headers, encode_headers
from relay.net.http import MAX_BODY_BYTES, Request, Upgrade
from relay.net.link import LINGER_SECS, Link
from relay.net.link_outlet import LinkOutlet
from relay.net.peer import join_address
from relay.net.status import stalled, status_for_http, status_numbered, verdict
from relay.net.tasks import background

MAX_HANDSHAKE_BYTES = 256 * 1024  # Of a server's answer. A refusal may come with a whole page.

_NORMAL, _ABNORMAL, _TOO_BIG, _STATUS_BASE = 1000, 1006, 1009, 4000
_SHORT, _MEDIUM, _LONG = struct.Struct(">BB"), struct.Struct(">BBH"), struct.Struct(">BBQ")
_WHOLE_TEXT, _WHOLE_BINARY, _CLOSE = 0x81, 0x82, 0x88
_HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: relay\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\n%b: %b\r\n\r\n"
)


class _LinkStream(trio.abc.Stream):
    """A link, as trio-websocket wants it."""

    def __init__(self, link: Link, on_close: Callable[[], None]) -> None:
        self.received = 0
        self.error: LinkError | None = None
        self.check: Callable[[bytes], None] | None = None
        """Sees what is read, and may raise."""
        self._link = link
        self._on_close = on_close

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._link.write(bytes(data))
        await self.wait_send_all_might_not_block()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()
        await self._link.flush(math.inf)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            data = await self._link.receive()
        except OSError as error:
            self.error, data = explain(error), b""
        self.received += len(data)
        if self.check is not None:
            self.check(data)
        return data

    async def aclose(self) -> None:
        self._link.end()
        self._on_close()
        await trio.lowlevel.checkpoint()


async def _receive(connection: WebSocketConnection) -> bytes:
    try:
        message = await connection.get_message()
    except ConnectionClosed as closed:
        if closed.reason is not None and closed.reason.code == _TOO_BIG:
            problem = printable(closed.reason.reason or "a message is too big for the peer")
            raise GRPCError(Status.RESOURCE_EXHAUSTED, problem) from None
        raise
    return message.encode() if isinstance(message, str) else message


class WebSocket(LinkOutlet):
    """The server's side, as `Upgrade.run` sees it. It is an `Outlet`."""

    def __init__(
        self,
        link: Link,
        share: Share,
        stream: _LinkStream,
        connection: WebSocketConnection,
        *,
        text: bool,
        stall_secs: float,
    ) -> None:
        super().__init__(link)
        self._share = share
        self._stream = stream
        self._connection = connection
        self._opcode = _WHOLE_TEXT if text else _WHOLE_BINARY
        self._stall_secs = stall_secs
        stream.received, stream.check = 0, self._hold

    @property
    def received(self) -> int:
        return self._stream.received

    async def receive(self) -> bytes | None:
        """Return the next message, or None once the client has closed."""
        try:
            message = await _receive(self._connection)
        except ConnectionClosed:
            return None
        self._share.resize(0)
        return message

    def send_nowait(self, *parts: bytes) -> None:
        size = sum(map(len, parts))
        if size < 126:
            head = _SHORT.pack(self._opcode, size)
        elif size < 65_536:
            head = _MEDIUM.pack(self._opcode, 126, size)
        else:
            head = _LONG.pack(self._opcode, 127, size)
        if self._connection.closed is None:
            self._write(head, parts, size, b"")

    async def send(self, *parts: bytes) -> None:
        """Send one message and wait until it has gone. Raise GRPCError if the client stalls."""
        self.send_nowait(*parts)
        await trio.lowlevel.checkpoint()
        try:
            await self._link.flush(self._stall_secs)
        except TimeoutError:
            self.abandon()
            raise stalled() from None

    def _hold(self, data: bytes) -> None:
        """All that has come since the last whole message counts against the node's budget."""
        size = self._share.size + len(data)
        if size > 2 * MAX_BODY_BYTES or not self._share.resize(size):  # Pings are no message.
            status = (_STATUS_BASE + Status.UNAVAILABLE.value).to_bytes(2) + SPENT.encode()
            self._link.write(_SHORT.pack(_CLOSE, len(status)) + status)
            self._link.end()


async def serve_websocket(
    link: Link, share: Share, request: Request, upgrade: Upgrade, stall_secs: float
) -> None:
    """Accept a request that has been checked, and run the handler until either side closes."""
    # trio-websocket wants to read the request itself, so it is given the part that it needs.
    key = encode_headers([("Sec-WebSocket-Key", request.headers["sec-websocket-key"])])[0]
    link.unread(_HANDSHAKE % key)
    async with background() as nursery:
        link.on_lost = nursery.cancel_scope.cancel
        stream = _LinkStream(link, nursery.cancel_scope.cancel)
        proposal = await wrap_server_stream(nursery, stream, max_message_size=MAX_BODY_BYTES)
        connection = await proposal.accept(extra_headers=encode_headers(upgrade.headers))
        socket = WebSocket(
            link, share, stream, connection, text=upgrade.text, stall_secs=stall_secs
        )
        code, reason = _NORMAL, None
        try:
            await upgrade.run(socket)
        except Exception as raised:
            error = verdict(raised, repr(request.path))
            code = _STATUS_BASE + error.status.value
            reason = printable(error.message or "")
        finally:
            patient = not socket.abandoned
            socket.abandon()
            stream.check = None  # A cycle, which only a full collection would free.
        if patient:
            await link.flush(stall_secs)
        with trio.move_on_after(LINGER_SECS):
            await connection.aclose(code, reason)


class ClientWebSocket:
    """The client's side. It fails in the same ways as a gRPC client's call."""

    def __init__(self, stream: _LinkStream, connection: WebSocketConnection) -> None:
        self.headers: Mapping[str, str] = decode_headers(connection.handshake_headers, join=True)
        self._stream = stream
        self._connection = connection

    @property
    def received(self) -> int:
        """Bytes so far, so that a large message on a slow link counts as a sign of life."""
        return self._stream.received

    async def send(self, message: bytes) -> None:
        """Send one message. If the server has closed, it is dropped and `receive` tells why."""
        try:
            await self._connection.send_message(message)
        except ConnectionClosed as closed:
            await trio.lowlevel.checkpoint()
            if isinstance(error := self._ending(closed), LinkError):
                raise error from None

    async def receive(self) -> bytes | None:
        """Return the next message, or None if the server has closed normally."""
        try:
            return await _receive(self._connection)
        except ConnectionClosed as closed:
            if error := self._ending(closed):
                raise error from None
            return None

    def _ending(self, closed: ConnectionClosed) -> GRPCError | LinkError | None:
        code = closed.reason.code if closed.reason else _ABNORMAL
        reason = printable(closed.reason.reason or "") if closed.reason else ""
        if code in {_NORMAL, _STATUS_BASE}:
            return None
        if code > _STATUS_BASE:
            return GRPCError(status_numbered(code - _STATUS_BASE), reason or None)
        if self._stream.error is not None:
            return self._stream.error
        if code == _ABNORMAL:
            return LinkError("the peer closed the connection", "closed")
        return LinkError(f"the WebSocket closed with code {code:d} {reason}".strip(), "closed")


@asynccontextmanager
async def open_websocket(
    url: str,
    headers: Iterable[tuple[str, str]] = (),
    *,
    tls: ssl.SSLContext | None,
    max_message_bytes: int,
) -> AsyncIterator[ClientWebSocket]:
    """Connect to a ws:// or wss:// URL. An HTTP refusal is raised as the matching GRPCError."""
    parts = urlsplit(url)
    if (parts.scheme == "wss") != (tls is not None):
        raise ValueError("a TLS context goes with wss://, and only with that")
    host, port = parts.hostname or "", parts.port or (443 if tls else 80)
    authority = join_address(host, port) if parts.port else parts.netloc.rpartition("@")[2]
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    try:
        async with dial(host, port, tls=tls) as link, background() as nursery:
            stream = _LinkStream(link, lambda: None)
            stream.check = lambda data: _check_handshake(stream, data)
            with trio.move_on_after(CONNECT_SECS) as timer:
                connection = await wrap_client_stream(
                    nursery,
                    stream,  # type: ignore[arg-type]  # Any Stream works, as on the server's side.
                    authority,
                    quote(target, safe="%/?=&:@+,;$!*'()"),
                    extra_headers=encode_headers(headers),
                    max_message_size=max_message_bytes,
                )
            if timer.cancelled_caught:
                raise LinkError(
                    f"no answer to the WebSocket request in {CONNECT_SECS} s", "timeout"
                )
            stream.check = None
            yield ClientWebSocket(stream, connection)
            with trio.move_on_after(LINGER_SECS), suppress(ProtocolError):
                await connection.aclose()
    except ConnectionRejected as refusal:
        said = printable(refusal.body or b"", 500) or "the WebSocket request was refused"
        message = f"HTTP {refusal.status_code}: {said}"
        raise GRPCError(status_for_http(refusal.status_code), message) from None
    except ProtocolError, h11.ProtocolError:  # trio-websocket tries to answer a bad answer.
        raise LinkError("the peer does not speak WebSocket", "protocol") from None


def _check_handshake(stream: _LinkStream, data: bytes) -> None:
    """Raise where trio-websocket would wait for ever, or read for ever."""
    if stream.error is not None:
        raise stream.error
    if not data:
        raise LinkError("the peer hung up before it answered the WebSocket request", "closed")
    if stream.received == len(data):
        reject_tls_reply(data)
    if stream.received > MAX_HANDSHAKE_BYTES + len(data):
        raise LinkError("the peer's answer to the WebSocket request has no end", "protocol")
