"""A SyncFlags subscriber on bare h2: light enough for thousands, and in charge of its window."""

import socket
import struct
from urllib.parse import unquote

import h2.connection
import h2.events
import trio
from grpclib import Status
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from tests.support.grpc_clients import Call, Ended, Subscription
from tests.support.nodes import PATIENCE_SECS
from tests.support.schema import SYNC_FLAGS, pb


class BareCall(Call):
    """It gives its window back only while it is asked to receive."""

    def __init__(self, stream, window):
        self.stream, self.events = stream, []
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        self.h2.increment_flow_control_window(1 << 30)
        self._data, self._owed, self._ended, self._headers = bytearray(), 0, None, None

    async def start(self, request):
        head = {":method": "POST", ":scheme": "http", ":authority": "test", ":path": SYNC_FLAGS}
        self.h2.send_headers(1, [*head.items(), ("content-type", "application/grpc")])
        self.h2.send_data(1, b"\0" + len(request).to_bytes(4) + request, end_stream=True)
        await self.flush()

    async def flush(self):
        with trio.CancelScope(shield=True):
            await self.stream.send_all(self.h2.data_to_send())

    async def read(self):
        """Take what the socket has."""
        try:
            await self.flush()
            with trio.fail_after(PATIENCE_SECS):
                data = await self.stream.receive_some()
        except trio.BrokenResourceError:
            data = b""
        if not data:
            self._ended = self._ended or Ended("UNAVAILABLE", "the connection closed")
        for event in self.h2.receive_data(data):
            self.events.append(type(event))
            match event:
                case h2.events.DataReceived():
                    self._data += event.data
                    self._owed += event.flow_controlled_length
                case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                    fields = {name.decode(): value.decode() for name, value in event.headers}
                    self._headers = self._headers or fields
                    if status := fields.get("grpc-status"):
                        self._ended = Ended(
                            Status(int(status)).name, unquote(fields.get("grpc-message", ""))
                        )
                case h2.events.StreamReset():
                    self._ended = self._ended or Ended(ErrorCodes(event.error_code).name)

    async def headers(self):
        while self._headers is None and not self._ended:
            await self.read()
        return self._headers

    async def receive(self):
        while len(self._data) < (end := 5 + int.from_bytes(self._data[1:5])):
            if self._ended:
                raise self._ended
            if self._owed:
                self.h2.increment_flow_control_window(self._owed, 1)
                self._owed = 0
            await self.read()
        message = bytes(self._data[5:end])
        del self._data[:end]
        return message


class Crowd:
    """`with Crowd() as crowd`, then `await crowd.join(node)` for each subscriber."""

    def __init__(self):
        self._sockets = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets.values():
            each.close()

    async def connect(self, node, window=65_535):
        stream = await trio.open_tcp_stream("127.0.0.1", node.port)
        raw = stream.socket
        if getattr(node, "verify", None):
            stream = trio.SSLStream(stream, node.verify, server_hostname="localhost")
        call = BareCall(stream, window)
        self._sockets[call] = raw
        await call.flush()
        return call

    async def join(self, node, selector="", *, deltas=False, window=65_535):
        call = await self.connect(node, window)
        request = pb.SyncFlagsRequest(selector=selector, supports_deltas=deltas)
        await call.start(request.SerializeToString())
        return Subscription(call, deltas)

    def reset(self, subscription):
        raw = self._sockets.pop(subscription.call)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raw.close()
