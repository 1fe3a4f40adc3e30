import errno
import gc
import os
import resource
import socket
import subprocess
import sys
import weakref
from contextlib import AsyncExitStack

import h2.events
import pytest
import trio
from grpclib.const import Status

from relay.net.http2 import PREFACE
from relay.net.listeners import RESERVED_FILES, open_listeners
from tests.net.harness import (
    GET,
    BareGrpc,
    bare_grpc,
    connect,
    exchange,
    prefixed,
    read_to_end,
    receive,
    responses,
    serving,
    until,
)


async def send_in_two(stream, data, cut):
    await stream.send_all(data[:cut])
    await trio.testing.wait_all_tasks_blocked(0.002)
    await stream.send_all(data[cut:])


async def test_grpc_is_recognised_wherever_the_preface_is_cut():
    async with serving() as served:
        for cut in range(1, len(PREFACE) + 10):
            async with bare_grpc(served) as client:
                call = client.call(data=prefixed(b"hi"), end=True)
                await send_in_two(client.stream, client.h2.data_to_send(), cut)
                assert await client.status(call) is Status.OK
                assert client.data(call) == prefixed(b"hi")


@pytest.mark.parametrize("text", [b"PUT / HTTP/1.0\n\n", b"PRI * HTTP/1.0\r\n\r\n"])
async def test_a_request_shorter_than_the_preface_is_answered_wherever_it_is_cut(text):
    async with serving() as served:
        for cut in range(1, len(text)):
            async with connect(served) as stream:
                await send_in_two(stream, text, cut)
                assert responses(await read_to_end(stream))[0][2] == b"hello"


@pytest.mark.parametrize("start", [b"", PREFACE[:-1], GET[:-1]])
async def test_a_first_request_has_ten_seconds(start, mock_clock):
    async with serving() as served, connect(served) as stream:
        await stream.send_all(start)
        await trio.testing.wait_all_tasks_blocked(0.05)
        mock_clock.jump(9)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert served.port.connections == 1
        assert not stream.socket.is_readable()
        mock_clock.jump(1.5)
        assert (await read_to_end(stream))[9:12] == (b"408" if start == GET[:-1] else b"")


async def test_connections_past_the_limit_are_refused_until_one_leaves():
    async with serving(max_connections=20) as served, AsyncExitStack() as stack:
        idle = [await stack.enter_async_context(connect(served)) for _ in range(20)]
        for _ in range(3):
            async with connect(served) as refused:
                assert responses(await read_to_end(refused))[0][0] == 503
        assert served.problems == ["refusing connections: the limit of 20 is reached"]
        await idle[0].aclose()
        await until(lambda: served.port.connections == 19)
        assert responses(await exchange(served, GET))[0][0] == 200


async def test_the_port_survives_running_out_of_descriptors():
    async with serving() as served:
        client = trio.socket.socket()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        lowest_free = os.dup(client.fileno())
        os.close(lowest_free)
        gc.disable()  # A collection could free a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
        try:
            await client.connect(("127.0.0.1", served.number))
            await until(lambda: served.problems)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            gc.enable()
        assert served.problems == ["cannot accept connections: Too many open files"]
        async with trio.SocketStream(client) as stream:
            await stream.send_all(GET)
            assert (await receive(stream)).endswith(b"hello")


def test_the_open_file_limit_is_raised_and_some_files_are_kept_back():
    program = (
        "import resource; from relay.net.listeners import connection_capacity;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (100, 1000));"
        "print(connection_capacity(), *resource.getrlimit(resource.RLIMIT_NOFILE))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == [str(1000 - RESERVED_FILES), "1000", "1000"]


async def test_a_taken_port_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        number = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"^cannot listen on 127.0.0.1:{number}: Addr") as caught:
            await open_listeners("127.0.0.1", number)
    assert caught.value.errno == errno.EADDRINUSE


async def test_garbage_on_one_connection_does_not_touch_another():
    async with serving() as served, bare_grpc(served) as healthy:
        call = healthy.call()
        await healthy.ping()
        for garbage in (b"\0" * 100, PREFACE + b"\xff" * 100, PREFACE + GET, b"\x16\x03\x01"):
            await exchange(served, garbage)
        healthy.h2.send_data(call, prefixed(b"still here"), end_stream=True)
        assert await healthy.status(call) is Status.OK
        await until(lambda: served.port.connections == 1)


async def test_draining_sends_clients_away_but_goes_on_answering():
    async with serving() as served, connect(served) as poller, bare_grpc(served) as busy:
        await poller.send_all(GET)
        assert b"close" not in await receive(poller)
        call = busy.call()
        await busy.ping()
        async with bare_grpc(served) as idle:
            await idle.status(idle.call(data=b"", end=True))
            served.port.drain()
            assert (await idle.goaway()).error_code == 0

        await poller.send_all(GET)
        assert responses(await read_to_end(poller))[0][1][b"connection"] == b"close"

        await busy.ping()
        assert not busy.seen(h2.events.ConnectionTerminated)
        busy.h2.end_stream(call)
        assert await busy.status(call) is Status.OK
        assert (await busy.goaway()).last_stream_id == call

        async with bare_grpc(served) as late:
            await late.ping()
            assert await late.status(late.call(data=b"", end=True)) is Status.OK
            assert (await late.goaway()).error_code == 0


@pytest.mark.parametrize("reset", [False, True])
async def test_a_closed_connection_is_freed_with_no_garbage_collection(reset):
    """A node freezes its long-lived objects out of the collector's sight, so a cycle is a leak."""
    seen = []

    async def subscribe(call):
        connection = call._connection
        seen.extend(map(weakref.ref, (call, connection, connection.link, connection.machine)))
        call.on_ready = lambda: call.send_nowait(b"more")
        await call.send(b"hi")
        await call.receive()

    gc.disable()
    try:
        async with serving(grpc=subscribe) as served:
            async with connect(served) as stream:
                client = BareGrpc(stream)
                call = client.call()
                await client.until(lambda: client.data(call))
                if reset:
                    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            await until(lambda: not served.port.connections)
            await exchange(served, GET)  # The accept loop still refers to its last link.
            assert [reference() for reference in seen] == [None] * 4
    finally:
        gc.enable()
