"""Clients that evaluate at the node, and hold a stream only to hear that flags have changed."""

from benchmarks import Failure
from benchmarks.load.client import Client, Endpoint
from benchmarks.load.grpc import GROWN, GrpcClient


class RpcWatcher(GrpcClient):
    """A provider in RPC mode. It has joined once it has been told of every key."""

    def __init__(self, endpoint: Endpoint, key_bytes: int) -> None:
        self._bytes_due = key_bytes
        super().__init__(endpoint, GROWN, "/flagd.evaluation.v1.Service/EventStream", b"")

    def deliver(self, size: int, message: bytes) -> None:
        self._bytes_due -= size
        if self._bytes_due <= 0 and self.marker in message:
            self.waiting = False


class SseWatcher(Client):
    """An OFREP provider in a browser."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.socket.sendall(b"GET /ofrep/v1/sse HTTP/1.1\r\nHost: bench\r\n\r\n")

    def parse(self, data: memoryview) -> None:
        text = bytes(data)
        if text.startswith(b"HTTP/") and not text.startswith(b"HTTP/1.1 200"):
            raise Failure(f"an event stream began with {text[:100]!r}")
        if b"refetchEvaluation" in text:
            self.waiting = False
