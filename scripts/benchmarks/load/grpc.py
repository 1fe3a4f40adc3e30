"""A gRPC client on a raw socket, which costs the server what grpc-go would.

Like grpc-go it takes 16 KiB frames, answers pings and settings, gives window back a quarter at a
time, and follows data with a WINDOW_UPDATE and a PING to measure the link, one ping at a time.
"""

import struct
from dataclasses import dataclass
from functools import cache

import hpack

from benchmarks import Failure, wire
from benchmarks.load.client import Client, Endpoint

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DEFAULT_WINDOW = 65535
BDP_PING = wire.frame(wire.PING, 0, 0, b"\x02\x04\x10\x10\x09\x0e\x07\x07")

_frame_head = struct.Struct(">IB").unpack_from


@dataclass(frozen=True)
class Manner:
    window: int
    pings: bool


GROWN = Manner(4 << 20, pings=True)  # Where grpcio's window starts, and grpc-go's can grow.
FIXED = Manner(DEFAULT_WINDOW, pings=False)
NODE = Manner(16 << 20, pings=False)  # As relay's own client, which has no use for pings.
SILENT = Manner(2**31 - 1, pings=False)  # For a server that does not read.


@cache
def header_blocks(path: str, tls: bool, selector: str = "") -> tuple[bytes, bytes]:
    """The headers of a connection's first call, and of each later one, which HPACK shortens."""
    headers = [
        (":method", "POST"),
        (":scheme", "https" if tls else "http"),
        (":path", path),
        (":authority", "127.0.0.1"),
        ("content-type", "application/grpc"),
        ("user-agent", "relay-bench"),
        ("te", "trailers"),
    ]
    if selector:
        headers.append(("flagd-selector", selector))
    encoder = hpack.Encoder()
    return encoder.encode(headers), encoder.encode(headers)


class GrpcClient(Client):
    """One connection, with one call open at a time."""

    def __init__(
        self, endpoint: Endpoint, manner: Manner, path: str, request: bytes, *, end: bool = True
    ) -> None:
        super().__init__(endpoint)
        self._manner = manner
        self._headers = header_blocks(path, self._tls, self.selector)
        self._stream = -1
        self._header_blocks: list[bytes] = []
        self._carry = b""  # The start of a frame that is only read whole.
        self._frame_left = 0  # Of a DATA frame.
        self._prefix = b""
        self._size = self._left = 0  # Of the message that is coming in.
        self._parts: list[bytes] | None = None
        self._owed = self._stream_owed = 0  # Window that has not been given back.
        self._pinging = False
        self.out = PREFACE + wire.frame(wire.SETTINGS, 0, 0, struct.pack(">HI", 4, manner.window))
        if manner.window > DEFAULT_WINDOW:
            self.out += wire.window_update(0, manner.window - DEFAULT_WINDOW)
        self.call(request, end=end)
        self.flush()

    def call(self, request: bytes, *, end: bool = True, more_headers: bytes = b"") -> None:
        self._stream += 2
        self._stream_owed = 0
        headers = self._headers[self._stream > 1] + more_headers
        self.out += wire.frame(wire.HEADERS, wire.END_HEADERS, self._stream, headers)
        self.send(request, end=end)

    def send(self, message: bytes, *, end: bool = False) -> None:
        self.out += wire.frame(wire.DATA, end, self._stream, wire.prefixed(message))

    def flush(self) -> None:
        self.socket.sendall(self.out)
        self.out = b""

    def ended(self) -> None:
        """The call's trailers have come."""
        decoder = hpack.Decoder()
        headers = [decoder.decode(block) for block in self._header_blocks]
        raise Failure(f"the server ended a call with {headers[-1]}")

    def parse(self, data: memoryview) -> None:
        if self._carry:
            data, self._carry = memoryview(self._carry + data), b""
        at, end, payload, frame_left = 0, len(data), 0, self._frame_left
        while at < end:
            if not frame_left:
                if end - at < 9:
                    break
                word, flags = _frame_head(data, at)
                if word & 0xFF != wire.DATA:
                    if (after := at + 9 + (word >> 8)) > end:
                        break
                    self._control(word & 0xFF, flags, data[at + 9 : after])
                    at = after
                    continue
                frame_left = word >> 8
                at += 9
            size = frame_left if frame_left < end - at else end - at
            if size < self._left and self._parts is None:
                self._left -= size
            else:
                self._take(data[at : at + size])
            at += size
            payload += size
            frame_left -= size
        self._frame_left = frame_left
        if at < end:
            self._carry = bytes(data[at:])
        if payload:
            self._acknowledge(payload)
        if self.out:
            self.flush()

    def _take(self, data: memoryview) -> None:
        while data:
            if not self._left:
                missing = 5 - len(self._prefix)
                self._prefix += data[:missing]
                if len(self._prefix) < 5:
                    return
                self._size = self._left = int.from_bytes(self._prefix[1:])
                self._parts = [] if self.keeps(self._size) else None
                self._prefix, data = b"", data[missing:]
            part, data = data[: self._left], data[self._left :]
            self._left -= len(part)
            if self._parts is not None:
                self._parts.append(bytes(part))
            if not self._left:
                message, self._parts = b"".join(self._parts or ()), None
                self.deliver(self._size, message)

    def _acknowledge(self, size: int) -> None:
        self._owed += size
        self._stream_owed += size
        quarter = self._manner.window // 4
        ping = self._manner.pings and not self._pinging
        if ping or self._owed >= quarter:
            self.out += wire.window_update(0, self._owed)
            self._owed = 0
        if self._stream_owed >= quarter:
            self.out += wire.window_update(self._stream, self._stream_owed)
            self._stream_owed = 0
        if ping:
            self.out += BDP_PING
            self._pinging = True

    def _control(self, kind: int, flags: int, payload: memoryview) -> None:
        if kind == wire.PING:
            if flags & wire.ACK:
                self._pinging = False
            else:
                self.out += wire.frame(wire.PING, wire.ACK, 0, bytes(payload))
        elif kind == wire.HEADERS:
            if self._stream == 1:
                self._header_blocks.append(bytes(payload))
            if flags & wire.END_STREAM:
                self.ended()
        elif kind == wire.SETTINGS and not flags & wire.ACK:
            self.out += wire.frame(wire.SETTINGS, wire.ACK, 0)
        elif kind in (wire.RST_STREAM, wire.GOAWAY):
            name = "RST_STREAM" if kind == wire.RST_STREAM else "GOAWAY"
            raise Failure(f"the server sent {name} {bytes(payload)!r}")
