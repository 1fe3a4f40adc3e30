import socket
from contextlib import asynccontextmanager
from functools import partial

import grpc
import h2.config
import h2.connection
import h2.events
import pytest
import trio
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from hyperframe.frame import GoAwayFrame

from relay.net import grpc_client
from relay.net.errors import LinkError
from relay.net.grpc_client import open_channel
from relay.net.h2_insides import CLIENT_WINDOW
from tests.net.harness import BIG, closed_port, peer_that, prefixed, read_to_end, serving, until
from tests.net.peers import grpcio_server, grpclib_server

GRPC = [(":status", "200"), ("content-type", "application/grpc")]
SERVERS = {
    "grpcio": grpcio_server,
    "grpcio, gzip": partial(grpcio_server, compression=grpc.Compression.Gzip),
    "grpclib": grpclib_server,
}


@pytest.fixture(params=SERVERS)
def number(request):
    with SERVERS[request.param]() as number:
        yield number


def start(channel, path="/test/Echo", limit=2**22):
    return channel.call(path, [("X-Key", "k")], max_message_bytes=limit)


@asynccontextmanager
async def calling(number, **options):
    async with (
        open_channel("127.0.0.1", number, tls=None) as channel,
        start(channel, **options) as call,
    ):
        yield call


def scripted(answer):
    """A server whose `answer(h2, stream_id)` replies to a request, and may return bytes to add."""

    async def behave(stream):
        server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        server.initiate_connection()
        async for data in stream:
            for event in server.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    extra = answer(server, event.stream_id) or b""
                    await stream.send_all(server.data_to_send() + extra)
                    await stream.send_eof()
                    await read_to_end(stream)
                    return
            await stream.send_all(server.data_to_send())

    return peer_that(behave)


async def test_several_tasks_stream_on_one_channel(number):
    async def converse(channel, tag):
        async with start(channel) as call:
            for message in (b"", tag, BIG):
                await call.send(message, end=message is BIG)
                assert await call.receive() == message
            assert await call.receive() is None
            assert call.headers["x-seen"] == "k"
            assert call.received > 15

    async with (
        open_channel("127.0.0.1", number, tls=None) as channel,
        trio.open_nursery() as nursery,
    ):
        for tag in range(7):  # More than one connection window in all.
            nursery.start_soon(converse, channel, b"%d" % tag)


async def test_a_status_is_raised_bare_after_the_messages_before_it(number):
    with pytest.raises(GRPCError) as caught:
        async with calling(number) as call:
            await call.send(b"first")
            await call.send(b"fail")
            assert await call.receive() == b"first"
            await call.receive()
    assert (caught.value.status, caught.value.message) == (Status.NOT_FOUND, "100% naïve")


async def test_an_unknown_method_is_unimplemented_and_the_channel_goes_on(number):
    async with open_channel("127.0.0.1", number, tls=None) as channel:
        async with start(channel, "/test/Unknown") as call:
            await call.send(BIG, end=True)
            with pytest.raises(GRPCError, match="UNIMPLEMENTED"):
                await call.receive()
            assert call.headers["grpc-status"] == "12"
        async with start(channel) as call:
            await call.send(b"next")
            assert await call.receive() == b"next"


async def test_a_message_past_the_limit_is_refused(number):
    async with calling(number, limit=5000) as call:
        await call.send(bytes(5000))
        assert await call.receive() == bytes(5000)
        await call.send(bytes(5001))
        with pytest.raises(GRPCError, match=r"RESOURCE_EXHAUSTED.*5000 bytes"):
            await call.receive()


async def test_calls_wait_for_the_servers_limit_on_streams():
    async def converse(channel):
        async with start(channel) as call:
            await call.send(b"x", end=True)
            answers.extend([await call.receive(), await call.receive()])

    answers = []
    # By default grpcio goes on counting a stream for a moment after it has ended it.
    options = [("grpc.max_concurrent_streams", 5), ("grpc.http.overload_protection", 0)]
    with grpcio_server(options=options) as number:
        async with (
            open_channel("127.0.0.1", number, tls=None) as channel,
            trio.open_nursery() as nursery,
        ):
            for _ in range(8):
                nursery.start_soon(converse, channel)
    assert answers == [b"x", None] * 8


async def test_a_reader_that_pauses_holds_the_server_back_and_loses_nothing():
    async def flood(call):
        for _ in range(10):
            await call.send(BIG)

    async with serving(grpc=flood) as served, calling(served.number) as call:
        await until(lambda: call.received == CLIENT_WINDOW)
        await trio.testing.wait_all_tasks_blocked(0.02)
        assert call.received == CLIENT_WINDOW
        for _ in range(10):
            with trio.move_on_after(0):
                await call.receive()
            assert await call.receive() == BIG
        assert await call.receive() is None


@pytest.mark.parametrize(
    ("head", "data", "trailers", "status"),
    [
        (GRPC, b"", [("other", "1")], Status.UNKNOWN),
        (GRPC, b"", [("grpc-status", "zero")], Status.UNKNOWN),
        (GRPC, prefixed(b"whole")[:-1], [("grpc-status", "0")], Status.INTERNAL),
        (GRPC, prefixed(b"whole")[:-1], [("grpc-status", "8")], Status.RESOURCE_EXHAUSTED),
        ([(":status", "200")], b"<html>", [("other", "1")], Status.UNKNOWN),
        ([(":status", "404")], b"<html>", [("other", "1")], Status.UNIMPLEMENTED),
        ([(":status", "502")], b"<html>", [("other", "1")], Status.UNAVAILABLE),
    ],
)
async def test_an_odd_ending_is_never_ok(head, data, trailers, status):
    def answer(server, stream_id):
        server.send_headers(stream_id, head)
        server.send_data(stream_id, data)
        server.send_headers(stream_id, trailers, end_stream=True)

    async with scripted(answer) as number, calling(number) as call:
        with pytest.raises(GRPCError) as caught:
            await call.receive()
    assert caught.value.status is status


async def test_a_graceful_goaway_lets_the_call_finish_but_starts_no_other():
    def answer(server, stream_id):
        server.send_headers(stream_id, GRPC)
        server.send_data(stream_id, prefixed(b"last"))
        server.send_headers(stream_id, [("grpc-status", "0")], end_stream=True)
        return GoAwayFrame(0, stream_id, 0, b"bye").serialize()

    def goaway_first(server, stream_id):
        goaway = answer(server, stream_id)
        return goaway + server.data_to_send()

    async with (
        scripted(goaway_first) as number,
        open_channel("127.0.0.1", number, tls=None) as channel,
    ):
        async with start(channel) as call:
            assert [await call.receive(), await call.receive()] == [b"last", None]
        with pytest.raises(LinkError, match="NO_ERROR bye"):
            async with start(channel):
                pass


@pytest.mark.parametrize(
    ("answer", "kind", "text"),
    [
        (lambda server, stream_id: None, "closed", "closed the connection"),
        (lambda server, stream_id: server.reset_stream(stream_id, 2), "reset", "INTERNAL_ERROR"),
        (lambda server, _: GoAwayFrame(0, 0, 11, b"a\nb").serialize(), "closed", "YOUR_CALM a b"),
        (lambda server, _: b"\0\0\1\6\0\0\0\0\0x", "protocol", "broke HTTP/2"),
    ],
)
async def test_a_transport_failure_in_a_call_is_a_bare_link_error(answer, kind, text):
    async with scripted(answer) as number:
        with pytest.raises(LinkError, match=text) as caught:
            async with calling(number) as call:
                await call.receive()
    assert caught.value.kind == kind


async def failure(host, number):
    with pytest.raises(LinkError) as caught:
        async with open_channel(host, number, tls=None):
            pass
    return caught.value


@pytest.mark.parametrize(
    ("reply", "kind", "text"),
    [
        (b"HTTP/1.1 505 No\r\n\r\n", "not_http2", "HTTP/1.1 505"),
        (b"SSH-2.0-OpenSSH\r\n", "not_http2", "SSH-2.0"),
        (b"", "closed", "may expect TLS"),
        (None, "timeout", "said nothing"),
    ],
)
async def test_a_peer_that_is_not_http2_is_named(reply, kind, text, monkeypatch):
    async def behave(stream):
        await stream.receive_some()
        if reply is None:
            await trio.sleep_forever()
        await stream.send_all(reply)

    if reply is None:
        monkeypatch.setattr(grpc_client, "CONNECT_SECS", 0.05)
    async with peer_that(behave) as number:
        error = await failure("127.0.0.1", number)
    assert error.kind == kind
    assert text in str(error)


async def test_a_closed_port_is_refused():
    with closed_port() as sock:
        error = await failure(*sock.getsockname())
    assert (error.kind, str(error)) == ("refused", "connection refused")


async def test_every_connection_asks_dns_again():
    class Resolver:
        asked = 0

        async def getaddrinfo(self, *arguments):
            self.asked += 1
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    trio.socket.set_custom_hostname_resolver(resolver := Resolver())
    assert [(await failure("flags.test", 1)).kind for _ in range(2)] == ["dns", "dns"]
    assert resolver.asked == 2
