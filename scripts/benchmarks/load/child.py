"""A child node's side of relay.v1, over gRPC or WebSocket, as schema/relay/v1 describes it."""

import itertools
import json

import msgspec

from benchmarks.load.client import Endpoint, Listener
from benchmarks.load.grpc import NODE, GrpcClient
from benchmarks.load.websocket import WebSocketClient
from benchmarks.wire import Fields, field

_numbers = itertools.count()


class Child(Listener):
    _revision = 0
    _snapshot = b""

    def hello(self, selector: str, digest: bytes) -> bytes:
        number = next(_numbers)
        self.selector = selector
        self.id, self.name = f"{number:032x}", f"edge-{number}"
        hello = field(1, self.id) + field(2, self.name) + field(3, selector) + field(4, digest)
        return field(1, hello)

    def keeps(self, size: int) -> bool:
        return True  # Only a part's fields tell whether it is the last.

    def deliver(self, size: int, message: bytes) -> None:
        self._revision += 1
        if not self.waiting:
            return
        if self.marker:
            whole = self.marker in message
        else:
            whole = bool(Fields(Fields(message)[2])[3])
            if self.witness:  # Messages, joined, read as one that has all their parts.
                message = self._snapshot = self._snapshot + message
        if whole:
            self.waiting, self.size, self.message, self._snapshot = False, size, message, b""
            self.applied(self._revision)

    def applied(self, revision: int) -> None:
        pass

    def essence(self) -> bytes:
        """The digest of its flags."""
        return Fields(Fields(self.message)[2])[3]

    def flags(self) -> dict[str, bytes]:
        decoder = msgspec.json.Decoder(list[tuple[str | None, str, msgspec.Raw]])
        parts = (Fields(part)[2] for part in Fields(self.message).repeated[2])
        return {key: bytes(flag) for part in parts if part for _, key, flag in decoder.decode(part)}


class GrpcChild(Child, GrpcClient):
    def __init__(self, endpoint: Endpoint, *, selector: str = "", digest: bytes = b"") -> None:
        hello = self.hello(selector, digest)
        super().__init__(endpoint, NODE, "/relay.v1.Relay/Subscribe", hello, end=False)


class WebSocketChild(Child, WebSocketClient):
    def __init__(self, endpoint: Endpoint, *, selector: str = "") -> None:
        super().__init__(endpoint, "/v1/sync", self.hello(selector, b""))


class ReportingChild(GrpcChild):
    """Reports as soon as it has a change, which is while its siblings still wait for theirs."""

    def __init__(self, endpoint: Endpoint, *, selector: str = "") -> None:
        super().__init__(endpoint, selector=selector)
        report = {"id": self.id, "name": self.name, "role": "edge", "version": "1.0.0"}
        self._report = field(4, json.dumps(report | {"state": "live", "subscribers": 40}))

    def applied(self, revision: int) -> None:
        self.send(field(3, revision) + self._report)

    def heartbeat(self) -> None:
        self.send(field(2, True))
        self.flush()
