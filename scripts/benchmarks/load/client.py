"""What every generated client has: a raw socket, and the messages that it has been sent."""

import socket
import ssl
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass

from benchmarks import Failure
from benchmarks.process import PATIENCE_SECS

# Every client keeps a message up to this size. Copying larger ones would make the generator the
# bottleneck, so only witnesses keep those, and the rest check their framing and length.
SMALL_BYTES = 4096

TLS_RECORD_BYTES = 16384

_BUFFER = memoryview(bytearray(1 << 18))  # Shared: a read is dealt with before the next.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # TIME_WAIT would use up the ports in a few rows.


@dataclass(frozen=True)
class Endpoint:
    port: int
    tls: ssl.SSLContext | None = None


class Client(ABC):
    selector = ""
    deltas = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.witness = False
        self.waiting = True  # For its first flags, and later for `marker`.
        self.marker = b""
        self.size = 0  # Of the message that ended the wait,
        self.message = b""  # which is here if it was kept.
        self.received = 0
        self._tls = endpoint.tls is not None
        sock = socket.socket()
        sock.settimeout(PATIENCE_SECS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        sock.connect(("127.0.0.1", endpoint.port))
        if endpoint.tls:
            sock = endpoint.tls.wrap_socket(sock, server_hostname="127.0.0.1")
        sock.setblocking(False)
        self.socket = sock

    def read(self) -> None:
        if not self._tls:
            size = self.socket.recv_into(_BUFFER)
        else:
            size = 0
            try:  # A call gives one record, and a full one is seldom the last.
                while size + TLS_RECORD_BYTES <= len(_BUFFER):
                    size += (record := self.socket.recv_into(_BUFFER[size:]))
                    if record < TLS_RECORD_BYTES:
                        break
            except ssl.SSLWantReadError:
                if not size:
                    return
        if not size:
            raise Failure("the server closed a client's connection")
        self.received += size
        self.parse(_BUFFER[:size])

    @abstractmethod
    def parse(self, data: memoryview) -> None:
        """Take the next bytes, which are overwritten afterwards."""

    def keeps(self, size: int) -> bool:
        return self.witness or size <= SMALL_BYTES

    def deliver(self, size: int, message: bytes) -> None:
        """A whole message has come. `message` is empty if it was not kept."""
        if self.waiting and (size > SMALL_BYTES or self.marker in message):
            self.waiting, self.size, self.message = False, size, message


class Listener(Client):
    """A client that is sent flags."""

    @abstractmethod
    def essence(self) -> object:
        """What `message` must have in common with that of any other client of its kind."""

    @abstractmethod
    def flags(self) -> dict[str, bytes]:
        """The JSON of each flag in `message`, by key."""
