"""Each limit at and past its value, and floods, against a real node whose memory is capped.

Every test ends with the same check: the node still runs, and still delivers an edit.
"""

import gzip
import json
import os
import resource
import socket
from contextlib import AsyncExitStack, suppress

import h2.events
import pytest
import trio
from grpclib import Status
from h2.errors import ErrorCodes

from tests.net.harness import BareGrpc, prefixed, read_to_end, receive
from tests.support.bare import Crowd
from tests.support.grpc_clients import Ended
from tests.support.nodes import PATIENCE_SECS, eventually, flag, write_flags
from tests.support.schema import HEALTH_CHECK, SYNC_FLAGS, pb

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="prlimit is Linux's")

KIB, MIB = 1 << 10, 1 << 20
HEADROOM = 200 * MIB  # Over what the node takes at rest.
EVALUATE = "/ofrep/v1/evaluate/flags/checkout"
WATCH = "/grpc.health.v1.Health/Watch"
PLAIN = {"Accept-Encoding": "identity"}
PROBE = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"


class Capped:
    """A node, and connections to it that last until the test ends or hangs up."""

    def __init__(self, nodes, file):
        self.file = file
        self._nodes, self._streams = nodes, AsyncExitStack()

    async def start(self, headroom=HEADROOM, **settings):
        # glibc would set 64 MiB of addresses aside for each thread, which the cap counts.
        environment = {"MALLOC_ARENA_MAX": "1"}
        self.node = await self._nodes.spawn(self.file, environment=environment, **settings)
        await self.node.until_ready()
        self.pid = self.node.process.pid
        pages = await trio.Path(f"/proc/{self.pid}/statm").read_text()
        cap = int(pages.split()[0]) * resource.getpagesize() + headroom
        resource.prlimit(self.pid, resource.RLIMIT_AS, (cap, cap))
        return self.node

    async def connect(self, data=b""):
        stream = await trio.open_tcp_stream("127.0.0.1", self.node.port)
        await self._streams.enter_async_context(stream)
        with suppress(trio.BrokenResourceError):  # It may be refused before it has finished.
            await stream.send_all(data)
        return stream

    async def grpc(self):
        return BareGrpc(await self.connect())

    async def ask(self, data):
        return await receive(await self.connect(data))

    async def hang_up(self):
        await self._streams.aclose()

    async def until_refusing(self, cause):
        async def refusing():
            assert cause in ((await self.node.health())["sources"][0]["last_error"] or "")

        await eventually(refusing)

    async def still_serves(self):
        await self.hang_up()
        write_flags(self.file, {"after": flag("off")})
        await self.node.until_serving({"after": "off"})
        with Crowd() as crowd:
            await (await crowd.join(self.node)).until({"after": "off"})


@pytest.fixture
async def capped(nodes, flag_file):
    capped = Capped(nodes, flag_file)
    yield capped
    await capped.still_serves()


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


async def test_a_document_of_64_mib(capped):
    node = await capped.start(headroom=8 * 64 * MIB, local_snapshots=False)
    document = json.dumps({"flags": {"big": flag(variants={"on": "x" * (63 * MIB)})}})
    replace(capped.file, document.ljust(64 * MIB))

    async def is_served():
        assert (
            int((await node.request("HEAD", "/v1/flags", headers=PLAIN)).headers["Content-Length"])
            > 63 * MIB
        )

    await eventually(is_served)
    replace(capped.file, document.ljust(64 * MIB + 1))
    await capped.until_refusing("limit of 67108864 bytes")


async def test_a_document_that_would_grow_past_the_limit_or_the_memory(capped):
    node = await capped.start()
    doubling = {f"e{n + 1}": {"or": [{"$ref": f"e{n}"}] * 2} for n in range(40)}
    evaluators = {"$evaluators": {"e0": {"var": "x"}, **doubling}}
    write_flags(capped.file, {"bomb": flag(targeting={"$ref": "e40"})}, **evaluators)
    await capped.until_refusing("limit of 67108864 bytes")

    document = json.dumps({"flags": {"lists": flag(variants={"on": ["LISTS"]})}})
    replace(capped.file, document.replace('"LISTS"', "[]," * 5_000_000 + "[]"))
    await capped.until_refusing("not enough memory")
    await node.until_serving({"checkout": "on"})


async def test_nesting_of_100_levels(capped):
    node = await capped.start()
    for levels, status in (100, 200), (101, 400):
        response = await node.request("POST", EVALUATE, json={"context": nested(levels - 1)})
        assert response.status_code == status
    assert (await node.request("POST", EVALUATE, content=b"[" * MIB)).status_code == 400

    write_flags(capped.file, {"deep": flag(variants={"on": nested(96)})})
    await node.until_serving({"deep": "on"})
    write_flags(capped.file, {"deeper": flag(variants={"on": nested(97)})})
    await capped.until_refusing("nested more than 100")
    await node.until_serving({"deep": "on"})


async def test_a_head_of_16_kib_and_a_body_of_1_mib(capped):
    node = await capped.start()
    for size, status in (16 * KIB, b"200"), (16 * KIB + 1, b"431"):
        head = b"GET /v1/flags HTTP/1.1\r\nHost: a\r\nX: ".ljust(size - 4, b"x") + b"\r\n\r\n"
        assert (await capped.ask(head)).split()[1] == status
    for size, status in (MIB, 200), (MIB + 1, 413):
        response = await node.request("POST", EVALUATE, content=b'{"context":{}}'.ljust(size))
        assert response.status_code == status

    client = await capped.grpc()
    call = client.call(HEALTH_CHECK, b"\0" + (MIB + 1).to_bytes(4))
    assert await client.status(call) is Status.RESOURCE_EXHAUSTED
    bomb = prefixed(gzip.compress(bytes(10 * MIB)), compressed=1)
    call = client.call(HEALTH_CHECK, bomb, headers={"grpc-encoding": "gzip"})
    assert await client.status(call) is Status.RESOURCE_EXHAUSTED


async def test_a_crowd_of_unfinished_bodies(capped):
    node = await capped.start()
    head = f"POST {EVALUATE} HTTP/1.1\r\nHost: a\r\nContent-Length: {MIB}\r\n\r\n".encode()
    crowd = [await capped.connect(head + bytes(MIB - 1)) for _ in range(300)]
    assert (await node.request("POST", EVALUATE, json={"context": {}})).status_code == 200

    answers = b""
    for stream in crowd:
        with suppress(trio.BrokenResourceError):
            await stream.send_eof()
        answers += await read_to_end(stream)
    assert b"bytes of large requests" in answers

    async def has_room_again():
        response = await node.request("POST", EVALUATE, content=b'{"context":{}}'.ljust(MIB))
        assert response.status_code == 200

    await eventually(has_room_again)


@pytest.mark.parametrize("path", [WATCH, SYNC_FLAGS])
async def test_streams_that_would_each_keep_a_large_request(capped, path):
    await capped.start()
    client = await capped.grpc()
    request = pb.SyncFlagsRequest(provider_id="x" * (MIB - 10)).SerializeToString()
    small = prefixed(gzip.compress(request), compressed=1)
    for _ in range(300):
        call = client.call(path, small, end=True, headers={"grpc-encoding": "gzip"})
        await client.until(lambda call=call: client.seen(h2.events.ResponseReceived, call))
    assert "at most 16384 bytes" in (await client.ending(call))["grpc-message"]


async def test_a_flood_of_resets(capped):
    await capped.start()
    client = await capped.grpc()
    for _ in range(3000):
        client.h2.reset_stream(client.call(SYNC_FLAGS, prefixed(b"")))
    assert (await client.goaway()).error_code == ErrorCodes.ENHANCE_YOUR_CALM


async def test_a_flood_of_pings_whose_answers_are_not_read(capped):
    node = await capped.start()
    client = await capped.grpc()
    await client.ping()
    client.stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
    client.h2.ping(b"12345678")
    pings = client.h2.data_to_send() * (64 * KIB // 17)
    with pytest.raises(trio.TooSlowError):  # The node stops reading.
        for _ in range(2 * HEADROOM // len(pings)):
            with trio.fail_after(0.5):
                await client.stream.send_all(pings)
    await node.until_ready()


async def test_invented_selectors(capped):
    await capped.start()
    stream = await capped.connect()
    for number in range(1500):
        selector = f"flagSetId={number}".ljust(2048, "x").encode()
        await stream.send_all(b"GET /v1/flags/%b HTTP/1.1\r\nHost: a\r\n\r\n" % selector)
        assert (await receive(stream)).endswith(b'{"flags":{}}')
    too_long = b"GET /v1/flags/%bx HTTP/1.1\r\nHost: a\r\n\r\n" % selector
    assert b"longer than 2048" in await capped.ask(too_long)


async def test_stalled_subscribers_of_a_view_over_4_mib(capped):
    write_flags(capped.file, {"big": flag(variants={"on": "x" * 5 * MIB})})
    node = await capped.start(stall_secs=1)
    with Crowd() as crowd:
        stalled = [await crowd.join(node) for _ in range(100)]
        await eventually(lambda: node.log.count("fell behind") == 100)
        with pytest.raises(Ended, match="fell behind"):
            await stalled[0].next()
        await (await crowd.join(node, window=16 * MIB)).until({"big": "on"})
    assert "more than 4 MiB" in node.log


async def test_idle_connections_up_to_the_limit_and_past_it(capped):
    await capped.start(max_connections=200, idle_secs=5)
    silent = [await capped.connect() for _ in range(100)]
    idle = [await capped.connect(PROBE) for _ in range(100)]
    for stream in idle:
        assert (await receive(stream)).startswith(b"HTTP/1.1 200")
    assert b"the limit of 200 is reached" in await capped.ask(b"")
    for stream in idle + silent:  # The silent ones have 10 s for a first request.
        assert await read_to_end(stream) == b""


async def test_descriptors_run_out_and_an_edit_waits_for_them(capped):
    node = await capped.start()
    with Crowd() as crowd, trio.fail_after(PATIENCE_SECS):
        subscriber = await crowd.join(node)
        await subscriber.until({"checkout": "on"})
        files = len(os.listdir(f"/proc/{capped.pid}/fd")) + 20  # noqa: PTH208
        resource.prlimit(capped.pid, resource.RLIMIT_NOFILE, (files, files))
        for _ in range(100):
            await capped.connect(PROBE)
        await eventually(lambda: "cannot accept connections" in node.log)
        # Now none at all, or the read might get one that a snapshot's write has just given back.
        resource.prlimit(capped.pid, resource.RLIMIT_NOFILE, (0, files))
        write_flags(capped.file, {"checkout": flag("off")})
        await eventually(lambda: "cannot read it: Too many open files" in node.log)
        await capped.hang_up()
        resource.prlimit(capped.pid, resource.RLIMIT_NOFILE, (files, files))
        await subscriber.until({"checkout": "off"})
