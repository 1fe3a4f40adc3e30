"""A subscriber to flagd.sync.v1: a stock provider, or one that opts in to deltas."""

import msgspec

from benchmarks import Failure
from benchmarks.load.client import Endpoint, Listener
from benchmarks.load.grpc import GROWN, GrpcClient, Manner
from benchmarks.wire import SYNC_FLAGS, Fields, field


class _Document(msgspec.Struct):
    flags: dict[str, msgspec.Raw]


class Subscriber(Listener, GrpcClient):
    def __init__(
        self, endpoint: Endpoint, *, deltas: bool, manner: Manner = GROWN, selector: str = ""
    ) -> None:
        self.selector = selector
        self.deltas = deltas
        self._messages = 0
        request = field(2, selector) + (field(3, True) if deltas else b"")
        super().__init__(endpoint, manner, SYNC_FLAGS, request)

    def deliver(self, size: int, message: bytes) -> None:
        self._messages += 1
        super().deliver(size, message)

    def essence(self) -> object:
        response = Fields(self.message)
        revision = self._messages if self.deltas else 0
        if response.numbers[5] != revision:
            raise Failure(f"got revision {response.numbers[5]} where {revision} was due")
        return response[1], response.repeated[4]

    def flags(self) -> dict[str, bytes]:
        response = Fields(self.message)
        if response.numbers[3]:
            return {op[2].decode(): op[4] for op in map(Fields, response.repeated[4])}
        document = msgspec.json.decode(response[1], type=_Document)
        return {key: bytes(flag) for key, flag in document.flags.items()}
