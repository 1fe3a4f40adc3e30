"""The flagd.sync.v1 backend above every server under test, so that no file polling is timed.

It runs in the load generator's process. A change is encoded first and sent later, by the call that
`prepare` returns, so the clock starts when its first byte leaves.
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import h2.config
import h2.connection
import h2.events
import h2.exceptions

from benchmarks import Failure
from benchmarks.flags import Change, Flags
from benchmarks.wire import SYNC_FLAGS, Fields, field, prefixed

# How a change is sent. A client that does not opt in to deltas gets snapshots instead.
type Style = Literal["deltas", "sets", "snapshots"]

RESPONSE = [(":status", "200"), ("content-type", "application/grpc")]
UNIMPLEMENTED = [*RESPONSE, ("grpc-status", "12")]


@dataclass
class _Stream:
    connection: _Connection
    id: int
    deltas: bool
    revision: int = 0
    unsent: bytes | memoryview = b""

    def stamped(self, message: bytes) -> bytes:
        self.revision += 1
        return prefixed(message + field(5, self.revision) if self.deltas else message)


class Backend:
    """Serves `SyncFlags` to one subscriber at a time, and UNIMPLEMENTED to every other call."""

    def __init__(self, flags: Flags, style: Style = "deltas") -> None:
        self.flags = flags
        self.style = style
        self.sent = 0  # Bytes of messages.
        self.subscriptions = 0
        self.lock = threading.Lock()
        self._stream: _Stream | None = None
        self._connections: list[_Connection] = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()

    def hang_up(self) -> None:
        while self._connections:
            with contextlib.suppress(OSError):
                self._connections.pop().socket.shutdown(socket.SHUT_RDWR)

    def prepare(self, change: Change) -> Callable[[], None]:
        stream = self._stream
        if stream is None:
            raise Failure("the server has not subscribed to its backend")
        if stream.deltas:
            message = self.flags.delta(change)
        elif self.style == "sets":
            message = self.flags.snapshot(self.flags.set_of(change.keys[0]))
        else:
            message = self.flags.snapshot()
        return partial(self._publish, stream, stream.stamped(message))

    def subscribe(self, connection: _Connection, stream_id: int, request: Fields) -> _Stream:
        stream = _Stream(connection, stream_id, self.style == "deltas" and request.numbers[3] == 1)
        self._queue(stream, stream.stamped(self.flags.snapshot()))
        self._stream = stream
        self.subscriptions += 1
        return stream

    def _publish(self, stream: _Stream, message: bytes) -> None:
        with self.lock:
            self._queue(stream, message)
            stream.connection.flush()

    def _queue(self, stream: _Stream, message: bytes) -> None:
        self.sent += len(message)
        stream.unsent = memoryview(bytes(stream.unsent) + message)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # The listener was closed.
            while True:
                connection = _Connection(self, self._listener.accept()[0])
                self._connections.append(connection)
                threading.Thread(target=connection.serve, daemon=True).start()


class _Connection:
    def __init__(self, backend: Backend, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self._backend = backend
        self._h2 = h2.connection.H2Connection(
            h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
        )
        self._requests: dict[int, bytearray] = {}
        self._streams: dict[int, _Stream] = {}

    def serve(self) -> None:
        self._h2.initiate_connection()
        with self.socket, contextlib.suppress(OSError):
            while data := self.socket.recv(65536):
                with self._backend.lock:
                    for event in self._h2.receive_data(data):
                        with contextlib.suppress(h2.exceptions.StreamClosedError):
                            self._handle(event)
                    self.flush()

    def flush(self) -> None:
        for stream in self._streams.values():
            while stream.unsent and (window := self._h2.local_flow_control_window(stream.id)) > 0:
                size = min(window, self._h2.max_outbound_frame_size)
                self._h2.send_data(stream.id, bytes(stream.unsent[:size]))
                stream.unsent = stream.unsent[size:]
        self.socket.sendall(self._h2.data_to_send())

    def _handle(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.RequestReceived(stream_id=stream_id, headers=headers):
                if (":path", SYNC_FLAGS) in list[object](headers):
                    self._requests[stream_id] = bytearray()
                else:
                    self._h2.send_headers(stream_id, UNIMPLEMENTED, end_stream=True)
            case h2.events.DataReceived(stream_id=stream_id):
                self._h2.acknowledge_received_data(event.flow_controlled_length, stream_id)
                if stream_id in self._requests:
                    self._requests[stream_id] += event.data
            case h2.events.StreamEnded(stream_id=stream_id) if stream_id in self._requests:
                request = Fields(bytes(self._requests.pop(stream_id)[5:]))
                self._h2.send_headers(stream_id, RESPONSE)
                self._streams[stream_id] = self._backend.subscribe(self, stream_id, request)
            case h2.events.StreamReset(stream_id=stream_id):
                self._streams.pop(stream_id, None)
