"""The client's side of gRPC.

A status from the server is raised as GRPCError, and a failure of the transport as LinkError.
Any number of calls may share a channel, from any tasks.
"""

import math
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import trio
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from grpclib.metadata import decode_grpc_message
from h2.errors import ErrorCodes
from h2.events import (
    ConnectionTerminated,
    Event,
    ResponseReceived,
    StreamEnded,
    StreamReset,
    TrailersReceived,
)
from h2.exceptions import ProtocolError

from relay.net.dial import CONNECT_SECS, dial, reject_tls_reply
from relay.net.errors import LinkError, explain, printable
from relay.net.headers import decode_headers, encode_headers
from relay.net.http2 import Connection, Stream
from relay.net.link import Link
from relay.net.peer import join_address
from relay.net.status import status_for_http, status_numbered
from relay.net.tasks import background, wait_sent
from relay.signals import Signal

_SETTINGS = 0x4  # The type of the frame that a server must begin with.
_OUR_HEADERS = {"content-type", "host", "te"}  # A second value would break the request.
_ERROR_NAMES = {code.value: code.name for code in ErrorCodes}


class ClientCall(Stream):
    """One call. `headers` is empty until the response's headers have come."""

    _connection: Channel

    def __init__(self, channel: Channel, stream_id: int, max_message_bytes: int) -> None:
        super().__init__(channel, stream_id, max_message_bytes)
        self._trailers: Mapping[str, str] | None = None
        self._error: GRPCError | LinkError | None = None

    async def send(self, message: bytes, *, end: bool = False) -> None:
        """Send one message, and with `end` say that it is the last.

        If the server has ended the call, the message is dropped and `receive` tells why.
        """
        channel = self._connection
        await trio.lowlevel.checkpoint()
        if self._sending:
            channel.send_message(self, (message,))
            await wait_sent(lambda: self.unsent, self._sent, math.inf)
        if isinstance(self._error, LinkError):
            raise self._error
        if end and self._sending and channel.is_open(self.id):
            self._stop_sending()
            channel.machine.end_stream(self.id)
            channel.flush()

    async def receive(self) -> bytes | None:
        """Return the next message, or None if the call has ended with OK."""
        await self._wait_for_message()
        message = self._take_message()
        if message is None:
            if self._error is not None:
                raise self._error
            if self._inbox:
                raise GRPCError(Status.INTERNAL, "the response ends in the middle of a message")
        return message

    def _on_response(self, headers: Mapping[str, str]) -> None:
        self.headers = headers
        if "grpc-status" in headers:
            return
        status = headers[":status"]
        if status != "200":
            code = status_for_http(int(status) if status.isdecimal() and len(status) == 3 else 0)
            self._end(GRPCError(code, f"the peer answered HTTP {printable(status)}, not gRPC"))
        elif not headers.get("content-type", "").startswith("application/grpc"):
            self._end(GRPCError(Status.UNKNOWN, "the peer's answer is HTTP/2, but not gRPC"))

    def _on_end(self) -> None:
        trailers = self.headers if self._trailers is None else self._trailers
        if "grpc-status" not in trailers:
            self._end(GRPCError(Status.UNKNOWN, "the call ended with no status"))
        elif (status := status_numbered(trailers["grpc-status"])) is Status.OK:
            self._end(None)
        else:
            message = printable(decode_grpc_message(trailers.get("grpc-message", "")), 1000)
            self._end(GRPCError(status, message or None))

    def _end(self, error: GRPCError | LinkError | None) -> None:
        """Record the first ending. Messages that came before it can still be received."""
        if self._receiving:
            self._error = error
            self._stop_receiving()
        self._stop_sending()


class Channel(Connection[ClientCall]):
    """One HTTP/2 connection to a server. It does not reconnect."""

    def __init__(self, link: Link, authority: str) -> None:
        super().__init__(link, client=True)
        self._request = [
            (b":method", b"POST"),
            (b":scheme", b"http" if link.tls is None else b"https"),
            (b":authority", authority.encode()),
        ]
        self._failure: LinkError | None = None  # Why no call can start any more.
        self._changed = Signal()

    @asynccontextmanager
    async def call(
        self, path: str, headers: Iterable[tuple[str, str]] = (), *, max_message_bytes: int
    ) -> AsyncIterator[ClientCall]:
        """Start a call. Leaving the block cancels it, unless it has ended."""
        machine = self.machine
        fields = [
            *self._request,
            (b":path", path.encode()),
            (b"te", b"trailers"),
            (b"content-type", b"application/grpc"),
            (b"grpc-accept-encoding", b"gzip"),
            *encode_headers(field for field in headers if field[0].lower() not in _OUR_HEADERS),
        ]
        await trio.lowlevel.checkpoint()
        while not self._failure and (
            machine.open_outbound_streams >= machine.remote_settings.max_concurrent_streams
        ):
            await self._changed.wait()
        if self._failure:
            raise self._failure
        call = ClientCall(self, machine.get_next_available_stream_id(), max_message_bytes)
        machine.send_headers(call.id, fields)
        self.streams[call.id] = call
        self.flush()
        try:
            yield call
        finally:
            call._end(GRPCError(Status.CANCELLED, "the call was closed"))
            del self.streams[call.id]
            self.reset(call.id, ErrorCodes.CANCEL)
            self.flush()
            self._changed.fire()

    def on_event(self, event: Event) -> None:
        call = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case ResponseReceived() if call:
                call._on_response(decode_headers(event.headers, join=False))
            case TrailersReceived() if call:
                call._trailers = decode_headers(event.headers, join=False)
            case StreamEnded() if call:
                call._on_end()
            case StreamReset() if call:
                name = _ERROR_NAMES.get(event.error_code, "an unknown code")
                call._end(LinkError(f"the peer reset the stream with {name}", "reset"))
            case ConnectionTerminated():
                self._on_goaway(event)
            case _:
                super().on_event(event)

    def after_events(self) -> None:
        self._changed.fire()

    def _on_goaway(self, event: ConnectionTerminated) -> None:
        name = _ERROR_NAMES.get(event.error_code or 0, "an unknown code")
        detail = f"{name} {printable(event.additional_data or b'')}".strip()
        self._failure = LinkError(f"the peer is closing the connection ({detail})", "closed")
        for call in self.streams.values():
            if call.id > (event.last_stream_id or 0):  # The earlier ones may finish.
                call._end(self._failure)

    async def _greet(self) -> None:
        """Exchange first words, and name the cause if the peer's are not HTTP/2."""
        self.flush()
        first = b""
        try:
            with trio.fail_after(CONNECT_SECS):
                while len(first) < 9 and (data := await self.link.receive()):
                    first += data
        except trio.TooSlowError:
            message = f"the peer accepted the connection, then said nothing for {CONNECT_SECS} s"
            raise LinkError(message, "timeout") from None
        except ConnectionResetError:
            pass
        except OSError as error:
            raise explain(error) from error
        reject_tls_reply(first)
        if not first:
            wish = "TLS" if self.link.tls is None else "a client certificate"
            raise LinkError(f"the peer hung up without a word; it may expect {wish}", "closed")
        if len(first) < 9 or first[3] != _SETTINGS:
            said = printable(first.partition(b"\r\n")[0], 60)
            raise LinkError(f"the peer does not speak HTTP/2; it said {said!r}", "not_http2")
        try:
            self.on_bytes(first)  # Its settings apply from the first call on.
        except ProtocolError as error:
            raise self._failure or explain(error) from error

    async def _read(self) -> None:
        failure = LinkError("the peer closed the connection", "closed")
        try:
            await self.link.feed(self.on_bytes)
        except OSError as error:
            failure = explain(error)
        except ProtocolError:
            pass  # `stop` has told the calls.
        finally:
            self._fail(failure)

    def stop(self, error: Exception) -> None:
        self._fail(LinkError(f"the peer broke HTTP/2: {printable(str(error))}", "protocol"))

    def _fail(self, failure: LinkError) -> None:
        self._failure = self._failure or failure
        self._changed.fire()
        for call in self.streams.values():
            call._end(self._failure)
        self.close()


@asynccontextmanager
async def open_channel(
    host: str, port: int, *, tls: ssl.SSLContext | None, authority: str | None = None
) -> AsyncIterator[Channel]:
    """Connect to a gRPC server. An `authority` is also the name that its certificate must bear."""
    name = urlsplit(f"//{authority}").hostname if authority else None
    async with dial(host, port, tls=tls, server_name=name) as link, background() as nursery:
        channel = Channel(link, authority or join_address(host, port))
        await channel._greet()
        nursery.start_soon(channel._read)
        try:
            yield channel
        finally:
            channel.machine.go_away()
            channel._fail(LinkError("the channel is closed", "closed"))
