"""A WebSocket client on a raw socket, for binary messages."""

import base64
import os
import struct

from benchmarks import Failure
from benchmarks.load.client import Client, Endpoint

FINAL, BINARY, CLOSE, PING, PONG = 0x80, 0x2, 0x8, 0x9, 0xA


class WebSocketClient(Client):
    def __init__(self, endpoint: Endpoint, path: str, first: bytes) -> None:
        super().__init__(endpoint)
        self._first: bytes | None = first  # To send once the server has upgraded.
        self._unread = bytearray()
        self._fragments: list[bytes] = []
        self.socket.sendall(
            f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\n"
            "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n\r\n".encode()
        )

    def send_frame(self, opcode: int, payload: bytes) -> None:
        size = len(payload)
        length = bytes([0x80 | size]) if size < 126 else struct.pack(">BH", 0x80 | 126, size)
        mask = bytes(4)  # Zero leaves the payload as it is.
        self.socket.sendall(bytes([FINAL | opcode]) + length + mask + payload)

    def parse(self, data: memoryview) -> None:
        unread = self._unread
        unread += data
        if self._first is not None:
            if (end := unread.find(b"\r\n\r\n")) < 0:
                return
            if not unread.startswith(b"HTTP/1.1 101"):
                raise Failure(f"the server did not upgrade: {bytes(unread[:300])!r}")
            del unread[: end + 4]
            self.send_frame(BINARY, self._first)
            self._first = None
        while len(unread) >= 2:
            head, size = unread[0], unread[1]
            start = 2 if size < 126 else 4 if size == 126 else 10
            if start > 2:
                size = int.from_bytes(unread[2:start])
            if len(unread) < start + size:
                return
            payload = bytes(unread[start : start + size])
            del unread[: start + size]
            self._frame(head, payload)

    def _frame(self, head: int, payload: bytes) -> None:
        opcode = head & 0xF
        if opcode == CLOSE:
            raise Failure(f"the server closed a WebSocket with {payload!r}")
        if opcode == PING:
            self.send_frame(PONG, payload)
        elif opcode != PONG:
            self._fragments.append(payload)
            if head & FINAL:
                message, self._fragments = b"".join(self._fragments), []
                self.deliver(len(message), message)
