"""A real port on loopback, and bare clients that can say what proper ones will not."""

import socket
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import h2.config
import h2.connection
import h2.events
import h2.settings
import h11
import trio
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from relay.net.http import Response
from relay.net.listeners import open_listeners
from relay.net.port import Port
from relay.net.tasks import background

PATIENCE_SECS = 30
BIG = b"".join(number.to_bytes(4) for number in range(750_000))  # 3 MB with no repeats.
HUGE = BIG * 5  # More than the kernel will hold for a peer that does not read.
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


async def until(condition):
    with trio.fail_after(PATIENCE_SECS):
        while not condition():
            await trio.sleep(0.005)


async def in_thread(function, *arguments):
    return await trio.to_thread.run_sync(function, *arguments)


async def hello(request):
    return Response(200, body=b"hello")


async def echo(call):
    if call.path != "/test/Echo":
        raise GRPCError(Status.UNIMPLEMENTED, "no such method")
    while (message := await call.receive()) is not None:
        await call.send(message)


@dataclass
class Served:
    port: Port
    number: int
    problems: list[str]

    @property
    def address(self):
        return f"127.0.0.1:{self.number}"


@asynccontextmanager
async def serving(*, http=hello, grpc=echo, quick=lambda call: False, tls=None, **limits):
    problems = []
    limits = {"idle_secs": 620, "stall_secs": 30, "max_connections": None, **limits}
    port = Port(
        http=http, grpc=grpc, quick_grpc=quick, tls=tls, on_problem=problems.append, **limits
    )
    listeners = await open_listeners("127.0.0.1", 0)
    async with background() as nursery:
        await nursery.start(port.serve, listeners)
        yield Served(port, listeners[0].socket.getsockname()[1], problems)


@asynccontextmanager
async def peer_that(behave):
    """Serve each connection with `behave(stream)`, and yield the port's number."""

    async def handle(stream):
        with suppress(trio.BrokenResourceError):
            await behave(stream)

    listeners = await open_listeners("127.0.0.1", 0)
    async with background() as nursery:
        await nursery.start(trio.serve_listeners, handle, listeners)
        yield listeners[0].socket.getsockname()[1]


def closed_port():
    """A socket that holds a port on which nothing listens."""
    sock = socket.socket()
    sock.bind(("127.0.0.1", 0))
    return sock


@asynccontextmanager
async def connect(served):
    async with await trio.open_tcp_stream("127.0.0.1", served.number) as stream:
        yield stream


async def receive(stream):
    with trio.fail_after(PATIENCE_SECS):
        try:
            return await stream.receive_some()
        except trio.BrokenResourceError:
            return b""


async def read_to_end(stream):
    data = bytearray()
    while more := await receive(stream):
        data += more
    return bytes(data)


async def exchange(served, data):
    """Send bytes, end our side, and return all of the answer."""
    async with connect(served) as stream:
        await stream.send_all(data)
        await stream.send_eof()
        return await read_to_end(stream)


def responses(data, method="GET"):
    """Parse answers with h11, into (status, headers, body)."""
    found = []
    while data:
        client = h11.Connection(h11.CLIENT)
        client.send(h11.Request(method=method, target="/", headers=[("Host", "a")]))
        client.receive_data(data)
        client.receive_data(b"")
        head, body = client.next_event(), b""
        while isinstance(event := client.next_event(), h11.Data):
            body += event.data
        found.append((head.status_code, dict(head.headers), body))
        data = client.trailing_data[0]
    return found


def prefixed(message, compressed=0):
    return bytes([compressed]) + len(message).to_bytes(4) + message


class BareGrpc:
    """An unmodified h2 client. It polices flow control, and opens no window unless told to."""

    def __init__(self, stream, window=None):
        self.stream = stream
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.h2.initiate_connection()
        if window is not None:
            self.set_window(window)
            self.h2.increment_flow_control_window(2**30)
        self.events = []

    def set_window(self, size):
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: size})

    def call(self, path="/test/Echo", data=None, *, end=False, headers=()):
        stream_id = self.h2.get_next_available_stream_id()
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a"}
        fields |= {"content-type": "application/grpc", **dict(headers)}
        self.h2.send_headers(stream_id, list(fields.items()))
        if data is not None:
            self.h2.send_data(stream_id, data, end_stream=end)
        return stream_id

    async def flush(self):
        await self.stream.send_all(self.h2.data_to_send())

    async def until(self, condition, *, acknowledge=False):
        while not (result := condition()):
            await self.flush()
            data = await receive(self.stream)
            assert data, "the server closed the connection"
            for event in self.h2.receive_data(data):
                self.events.append(event)
                if acknowledge and isinstance(event, h2.events.DataReceived):
                    self.h2.acknowledge_received_data(len(event.data), event.stream_id)
        return result

    def seen(self, kind, stream_id=None):
        events = [event for event in self.events if isinstance(event, kind)]
        return [event for event in events if stream_id is None or event.stream_id == stream_id]

    def data(self, stream_id):
        return b"".join(event.data for event in self.seen(h2.events.DataReceived, stream_id))

    async def ending(self, stream_id, **options):
        """Wait for a call's end, and return its headers and trailers."""
        await self.until(lambda: self.seen(h2.events.StreamEnded, stream_id), **options)
        blocks = self.seen(h2.events.ResponseReceived | h2.events.TrailersReceived, stream_id)
        return {name: value for block in blocks for name, value in block.headers}

    async def status(self, stream_id, **options):
        return Status(int((await self.ending(stream_id, **options))["grpc-status"]))

    async def ping(self):
        """Make a round trip, after which the server has seen all that went before."""
        answered = len(self.seen(h2.events.PingAckReceived))
        self.h2.ping(b"12345678")
        await self.until(lambda: len(self.seen(h2.events.PingAckReceived)) > answered)

    async def goaway(self):
        return (await self.until(lambda: self.seen(h2.events.ConnectionTerminated)))[0]


@asynccontextmanager
async def bare_grpc(served, window=None):
    async with connect(served) as stream:
        yield BareGrpc(stream, window)
