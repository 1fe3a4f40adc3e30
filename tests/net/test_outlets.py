"""What a fan-out relies on, held against every kind of outlet, with and without TLS."""

import tracemalloc
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import pytest
import trio
import trio_websocket

from relay.net.grpc_client import open_channel
from relay.net.http import EventStream, Upgrade
from tests.net.harness import BIG, HUGE, serving, until

LONG = HUGE * 2  # More than our own gRPC client's window.


@asynccontextmanager
async def by_grpc(served, tls):
    async with (
        open_channel("127.0.0.1", served.number, tls=tls and tls.client()) as channel,
        channel.call("/a/b", max_message_bytes=2**26) as call,
    ):
        yield lambda size: call.receive()


@asynccontextmanager
async def by_websocket(served, tls):
    async with trio_websocket.open_websocket(
        "127.0.0.1",
        served.number,
        "/ws",
        use_ssl=tls.client("http/1.1") if tls else False,
        max_message_size=2**26,
        receive_buffer_size=2**20,
    ) as socket:
        yield lambda size: socket.get_message()


@asynccontextmanager
async def by_events(served, tls):
    url = f"{'https' if tls else 'http'}://{served.address}"
    async with (
        httpx.AsyncClient(verify=tls.client("http/1.1") if tls else False) as client,
        client.stream("GET", url, timeout=30) as response,
    ):
        chunks, data = response.aiter_raw(), bytearray()

        async def read(size):
            while len(data) < size:
                data.extend(await anext(chunks))
            message = bytes(data[:size])
            del data[:size]
            return message

        yield read
        await chunks.aclose()


class Audience:
    def __init__(self, client, tls):
        self.outlets = []
        self._client, self._tls = client, tls

    async def hold(self, outlet):
        self.outlets.append(outlet)
        outlet.send_nowait(b"hi")
        try:
            await trio.sleep_forever()
        finally:
            self.outlets.remove(outlet)

    async def http(self, request):
        return (Upgrade if request.path == "/ws" else EventStream)([], self.hold)

    def serving(self):
        return serving(http=self.http, grpc=self.hold, tls=self._tls and self._tls.server())

    @asynccontextmanager
    async def join(self, served):
        async with self._client(served, self._tls) as read:
            assert await read(2) == b"hi"
            yield self.outlets[-1], read


@pytest.fixture(params=[by_grpc, by_websocket, by_events])
def client(request):
    return request.param


@pytest.fixture(params=["plain", "tls"])
def audience(request, client, authority):
    return Audience(client, authority if request.param == "tls" else None)


async def test_parts_arrive_as_one_message_at_every_awkward_size(audience):
    edges = (1, 126, 8192, 16_384, 32_768, 65_536, 2**20)
    sizes = sorted(
        {edge + step for edge in edges for step in (-6, -5, -4, -1, 0, 1)} - {-5, -4, -3}
    )
    async with audience.serving() as served, audience.join(served) as (outlet, read):
        for size in sizes:
            message = BIG[:size]
            outlet.send_nowait(message[:3], b"", message[3:-2], message[3:][-2:])
        for size in sizes:
            assert await read(size) == BIG[:size]


async def test_on_ready_is_called_once_for_each_send_that_had_to_wait(audience):
    async with audience.serving() as served, audience.join(served) as (outlet, read):
        calls = []

        def on_ready():
            calls.append(outlet.unsent)
            if len(calls) == 1:
                outlet.send_nowait(HUGE, b"2")

        outlet.on_ready = on_ready
        outlet.send_nowait(b"small")
        assert outlet.unsent == 0
        outlet.send_nowait(LONG, b"1")
        assert outlet.unsent > 0
        assert calls == []
        assert await read(5) == b"small"
        assert await read(len(LONG) + 1) == LONG + b"1"
        assert await read(len(HUGE) + 1) == HUGE + b"2"
        assert calls == [0, 0]


async def test_a_shared_part_is_not_copied_for_each_subscriber(audience):
    async with audience.serving() as served:
        with trio.CancelScope() as scope:
            async with AsyncExitStack() as stack:
                for _ in range(5):
                    await stack.enter_async_context(audience.join(served))
                tracemalloc.start()
                for outlet in audience.outlets:
                    outlet.send_nowait(HUGE, b"tail")
                _, peak = tracemalloc.get_traced_memory()
                tracemalloc.stop()
                scope.cancel()
    assert peak < 1_000_000


async def test_a_subscriber_that_leaves_is_cancelled_and_sending_to_it_is_harmless(audience):
    async with audience.serving() as served, audience.join(served) as (staying, read):
        async with audience.join(served) as (leaving, _):
            pass
        leaving.send_nowait(b"too late")
        await until(lambda: audience.outlets == [staying])
        leaving.send_nowait(BIG)
        assert leaving.unsent == 0
        staying.send_nowait(b"next")
        assert await read(4) == b"next"
