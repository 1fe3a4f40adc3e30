"""Just enough protobuf, gRPC and HTTP/2 framing to speak to a server without sharing its code."""

import struct
from collections import defaultdict

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
FRAME_BYTES = 16384  # The protocol's default, which grpc-go keeps.

SYNC_FLAGS = "/flagd.sync.v1.FlagSyncService/SyncFlags"


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


class Fields:
    """A protobuf message, split into its fields. An absent one reads as proto3's default."""

    def __init__(self, message: bytes) -> None:
        self.numbers: defaultdict[int, int] = defaultdict(int)
        self.repeated: defaultdict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(message):
            tag, at = _read_varint(message, at)
            if tag & 7 == 0:
                self.numbers[tag >> 3], at = _read_varint(message, at)
                continue
            if tag & 7 == 2:
                size, at = _read_varint(message, at)
            else:
                size = {1: 8, 5: 4}[tag & 7]
            self.repeated[tag >> 3].append(message[at : at + size])
            at += size

    def __getitem__(self, number: int) -> bytes:
        return self.repeated[number][-1] if self.repeated[number] else b""


def prefixed(message: bytes) -> bytes:
    return struct.pack(">BI", 0, len(message)) + message


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def window_update(stream: int, credit: int) -> bytes:
    return struct.pack(">IBII", 4 << 8 | WINDOW_UPDATE, 0, stream, credit)


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
