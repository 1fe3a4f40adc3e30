import gc
import subprocess
import sys
import weakref

import pytest
import trio
import trio_websocket
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from relay.net import budget
from relay.net.errors import LinkError
from relay.net.http import MAX_BODY_BYTES, Response, Upgrade
from relay.net.websocket import open_websocket
from tests.net.harness import (
    BIG,
    GET,
    HUGE,
    connect,
    exchange,
    peer_that,
    read_to_end,
    responses,
    serving,
    until,
)

UPGRADE = GET[:-2] + (
    b"Connection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def upgrading(run, **options):
    async def handler(request):
        return Upgrade(
            [("X-Seen", request.headers.get("x-key", "") + request.query)], run, **options
        )

    return handler


async def echo(socket):
    while (message := await socket.receive()) not in {b"done", None}:
        await socket.send(message)


def opening(number, tls=None, limit=MAX_BODY_BYTES):
    url = f"{'wss' if tls else 'ws'}://127.0.0.1:{number}/sync?q=%20"
    return open_websocket(url, [("X-Key", "k")], tls=tls, max_message_bytes=limit)


@pytest.mark.parametrize("tls", [False, True])
async def test_messages_go_both_ways_until_a_normal_close(tls, authority):
    async with (
        serving(http=upgrading(echo), tls=authority.server() if tls else None) as served,
        opening(served.number, authority.client("http/1.1") if tls else None) as socket,
    ):
        assert socket.headers["x-seen"] == "kq=%20"
        for message in (b"", b"a", BIG[:MAX_BODY_BYTES]):
            await socket.send(message)
            assert await socket.receive() == message
        assert socket.received > MAX_BODY_BYTES
        await socket.send(b"done")
        assert await socket.receive() is None


async def test_a_stock_client_gets_text_pongs_and_the_status_as_a_close_code():
    async def run(socket):
        await socket.send("naïve ".encode(), await socket.receive())
        raise GRPCError(Status.UNAUTHENTICATED, "é" * 200)

    async with (
        serving(http=upgrading(run, text=True)) as served,
        trio_websocket.open_websocket_url(f"ws://{served.address}") as socket,
    ):
        await socket.ping()
        await socket.send_message("text")
        assert await socket.get_message() == "naïve text"
        with pytest.raises(trio_websocket.ConnectionClosed) as caught:
            await socket.get_message()
    assert (caught.value.reason.code, caught.value.reason.reason) == (4016, "é" * 61)


async def test_a_status_is_raised_bare_after_the_messages_before_it():
    async def run(socket):
        socket.send_nowait(HUGE)
        raise GRPCError(Status.UNAVAILABLE, "shutting down")

    async with serving(http=upgrading(run)) as served:
        with pytest.raises(GRPCError) as caught:
            async with opening(served.number, limit=len(HUGE)) as socket:
                assert await socket.receive() == HUGE
                await socket.receive()
    assert (caught.value.status, caught.value.message) == (Status.UNAVAILABLE, "shutting down")


async def test_a_failing_handler_gives_internal_and_a_traceback(tracebacks):
    async def run(socket):
        raise KeyError("private detail")

    async with serving(http=upgrading(run)) as served, opening(served.number) as socket:
        with pytest.raises(GRPCError, match="INTERNAL"):
            await socket.receive()
    assert "private detail" in tracebacks.pop()


@pytest.mark.parametrize(("limit", "size"), [(10, 11), (2**30, MAX_BODY_BYTES + 1)])
async def test_either_side_refuses_a_message_past_its_limit(limit, size):
    async with (
        serving(http=upgrading(echo)) as served,
        opening(served.number, limit=limit) as socket,
    ):
        await socket.send(bytes(size))
        with pytest.raises(GRPCError, match=rf"RESOURCE_EXHAUSTED.* {size - 1} bytes"):
            await socket.receive()


async def test_pongs_with_no_message_between_them_cannot_use_up_the_budget():
    pongs = (b"\x8a\xfd" + bytes(4 + 125)) * (3 * MAX_BODY_BYTES // 125)
    async with serving(http=upgrading(echo)) as served, connect(served) as stream:
        await stream.send_all(UPGRADE)
        await stream.receive_some()
        await stream.send_all(pongs)
        assert (await read_to_end(stream)).startswith(b"\x88")


async def test_unfinished_messages_share_the_budget_for_large_requests(monkeypatch):
    monkeypatch.setattr(budget, "BUDGET_BYTES", 100_000)
    unfinished = b"\x82\xff" + MAX_BODY_BYTES.to_bytes(8) + bytes(4 + 150_000)
    async with serving(http=upgrading(echo)) as served:
        async with connect(served) as hoarder:
            await hoarder.send_all(UPGRADE)
            await hoarder.receive_some()
            await hoarder.send_all(unfinished)
            await until(lambda: served.port._budget.left < 20_000)
            async with opening(served.number) as socket:
                await socket.send(b"small")
                assert await socket.receive() == b"small"
                with pytest.raises(GRPCError, match=r"UNAVAILABLE.*large requests"):
                    await socket.send(bytes(150_000))
                    await socket.receive()
        await until(lambda: not served.port.connections)
        async with opening(served.number) as socket:
            for _ in range(3):
                await socket.send(bytes(150_000))
                assert await socket.receive() == bytes(150_000)


@pytest.mark.parametrize(
    ("http_status", "status"),
    [
        (401, Status.UNAUTHENTICATED),
        (403, Status.PERMISSION_DENIED),
        (404, Status.UNIMPLEMENTED),
        (503, Status.UNAVAILABLE),
    ],
)
async def test_a_refusal_is_the_matching_status(http_status, status):
    async def refuse(request):
        return Response(http_status, body=b"the reason\n")

    async with serving(http=refuse) as served:
        with pytest.raises(GRPCError) as caught:
            async with opening(served.number):
                pass
    assert caught.value.status is status
    assert caught.value.message.endswith("the reason")


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (b"", "closed"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "protocol"),
        (b"HTTP/1.1 101 OK\r\n\r\n", "protocol"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + BIG, "protocol"),
        (b"HTTP/1.0 400 Bad Request\r\n\r\nHTTP sent to an HTTPS server", "tls_required"),
    ],
    ids=lambda value: str(value[:20]),
)
async def test_a_failed_handshake_is_a_bare_link_error(reply, kind):
    async def behave(stream):
        await stream.receive_some()
        await stream.send_all(reply)

    async with peer_that(behave) as number:
        with pytest.raises(LinkError) as caught:
            async with opening(number):
                pass
    assert caught.value.kind == kind


async def test_a_lost_connection_is_a_link_error():
    async def behave(stream):
        async with trio.open_nursery() as nursery:
            socket = await (await trio_websocket.wrap_server_stream(nursery, stream)).accept()
            await socket.send_message(b"last")
            nursery.cancel_scope.cancel()

    async with peer_that(behave) as number, opening(number) as socket:
        assert await socket.receive() == b"last"
        for action in (socket.receive, lambda: socket.send(b"x")):
            with pytest.raises(LinkError, match="closed the connection"):
                await action()


@pytest.mark.parametrize(
    "text", [GET, UPGRADE.replace(b"13", b"12"), UPGRADE.replace(b"GET", b"PUT")]
)
async def test_a_request_that_is_no_upgrade_gets_426(text):
    async with serving(http=upgrading(echo)) as served:
        ((status, headers, _),) = responses(await exchange(served, text))
    assert (status, headers[b"upgrade"]) == (426, b"websocket")


async def test_a_socket_that_has_closed_is_freed_with_no_collection(request):
    async def run(socket):
        sockets.add(socket)
        await echo(socket)

    sockets = weakref.WeakSet()
    gc.disable()
    request.addfinalizer(gc.enable)
    async with serving(http=upgrading(run)) as served:
        async with connect(served) as stream:
            await stream.send_all(UPGRADE)
            await until(lambda: sockets)
        await until(lambda: not served.port.connections)
        assert not sockets


async def test_a_broken_frame_ends_only_its_connection():
    async with serving(http=upgrading(echo)) as served, connect(served) as stream:
        await stream.send_all(UPGRADE)
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 101")
        await stream.send_all(b"\xff" * 20)
        await stream.send_eof()
        await until(lambda: not served.port.connections)


@pytest.mark.parametrize("abandon", [False, True])
async def test_a_client_that_stalls_is_dropped(abandon):
    async def run(socket):
        socket.send_nowait(HUGE)
        if abandon:
            socket.abandon()
        raise GRPCError(Status.RESOURCE_EXHAUSTED)

    stall_secs = 1000 if abandon else 0.1
    async with (
        serving(http=upgrading(run), stall_secs=stall_secs) as served,
        connect(served) as stream,
    ):
        await stream.send_all(UPGRADE)
        await until(lambda: served.port.connections)
        await until(lambda: not served.port.connections)


def test_heavy_libraries_are_not_imported_until_they_are_used():
    program = (
        "import sys, relay.net.port, relay.net.grpc_client, relay.net.tls; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"trio_websocket", "cryptography", "asyncio"} & set(modules)
