"""No subscriber can slow another, or make the node's memory grow without limit."""

import math
import re
import resource
import ssl
from pathlib import Path
from unittest.mock import Mock

import h2.events
import pytest
import trio
import trustme

from relay.config.load import load_settings
from relay.flags.pages import PagedDocument
from relay.node import new_state
from relay.serve import sync
from relay.serve.fanout import Fanout
from relay.serve.streams import Stream
from relay.serve.visitor import Visitor
from relay.state.access import Need
from relay.state.clients import Credential
from tests.support.backend import delta, upsert
from tests.support.grpc_clients import Grpcio
from tests.support.metrics import scrape, until_metrics
from tests.support.nodes import defaults, flag, write_flags

MB = 1_000_000


def padded(megabytes):
    return {f"pad{n}": flag(targeting="x" * (MB // 10)) for n in range(int(megabytes * 10))}


def resident(node):
    if not (status := Path(f"/proc/{node.process.pid}/status")).exists():
        pytest.skip("there is no /proc to read a process's memory from")
    return int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1]) * 1024


@pytest.mark.parametrize("deltas", [False, True])
async def test_a_slow_subscriber_skips_to_the_newest_state(nodes, backend, crowd, deltas):
    node = await nodes.start(backend)
    slow, quick = await crowd.join(node, deltas=deltas, window=8), await crowd.join(node)
    await slow.headers()
    await quick.next()
    for number in range(20):
        await backend.publish({"checkout": flag(), str(number): flag()})
        await quick.next()
    await slow.until({"checkout": "on", "19": "on"})
    assert [len(message.flag_ops) for message in slow.messages] == [0, deltas]


async def test_stalled_subscribers_are_dropped_and_hold_up_nobody(nodes, backend, crowd):
    await backend.publish(padded(5))
    node = await nodes.spawn(backend, stall_secs=3, local_snapshots=False)
    async with Grpcio(node) as client, client.sync(deltas=True) as healthy:
        await healthy.next()
        before, most = resident(node), 0
        stalled = [await crowd.join(node) for _ in range(50)]
        for number in range(100):
            await backend.send(delta(upsert("changing", flag(targeting=number))))
            await healthy.next()
            assert healthy.flags["", "changing"]["targeting"] == number
            most = max(most, resident(node))
        assert most - before < 30 * MB  # A copy for each subscriber would be 250 MB.

        await until_metrics(node, {"relay_dropped_subscribers_total": 50})
        await node.until_health(subscribers=1)
        ended = await stalled[0].ended()
        assert ended.code != "OK" and "behind" in ended.details


@pytest.mark.parametrize(
    ("bytes_per_sec", "dropped_after"), [(0, 30), (30 << 10, 30), (33 << 10, None)]
)
async def test_a_reader_has_30_seconds_to_average_32_kib_a_second(
    nursery, autojump_clock, bytes_per_sec, dropped_after
):
    settings = load_settings(command_line={"sources": [{"uri": "grpc://127.0.0.1:1"}]})
    state = new_state(settings, "id")  # Nothing follows the source.
    fanout = Fanout(state, settings.stall_secs, settings.min_read_bytes_per_sec)
    nursery.start_soon(fanout.run)
    outlet, visitor = Mock(unsent=0), Visitor(state, Credential(None, ()), Need.READ)
    outlet.send_nowait.side_effect = lambda *_: setattr(outlet, "unsent", 10 * MB)
    stream = Stream(visitor, outlet, math.inf)
    with fanout.subscribed(stream, sync.Snapshots(state, visitor.view())):
        while stream.ending is None and trio.current_time() < 200:
            await trio.sleep(0.25)
            outlet.unsent -= bytes_per_sec // 4
    if dropped_after:
        assert dropped_after <= trio.current_time() <= dropped_after + 2 and outlet.abandon.called
    else:
        assert stream.ending is None


async def test_a_snapshot_is_encoded_once_for_all_who_ask(nodes, flag_file, crowd, monkeypatch):
    calls, write = [], PagedDocument.write
    monkeypatch.setattr(PagedDocument, "write", lambda pages: calls.append(pages) or write(pages))
    node = await nodes.start(flag_file)
    for deltas in [False, True] * 10:
        await (await crowd.join(node, deltas=deltas)).next()
    async with Grpcio(node) as client:
        assert await client.fetch() == (await node.get("/v1/flags")).text
    assert len(calls) == 1


async def test_a_delta_is_encoded_once_for_all_who_are_up_to_date(
    nodes, backend, crowd, monkeypatch
):
    calls, encode = [], sync.sync.delta_message
    monkeypatch.setattr(sync.sync, "delta_message", lambda ops: calls.append(ops) or encode(ops))
    monkeypatch.setattr("relay.serve.fanout.SHARE_SECS", 60)
    node = await nodes.start(backend)
    streams = [await crowd.join(node, deltas=True) for _ in range(20)]
    for default in ("on", "off"):
        await backend.publish({"checkout": flag(default)})
        for stream in streams:
            await stream.until({"checkout": default})
    assert len(calls) == 1


@pytest.mark.parametrize("secure", [False, True])
async def test_a_thousand_connect_at_once_to_a_large_document(
    nodes, flag_file, crowd, tmp_path, secure
):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    authority, pem = trustme.CA(), tmp_path / "tls.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    settings = {"tls": {"cert_file": pem, "key_file": pem}} if secure else {}
    node = await nodes.spawn(write_flags(flag_file, padded(2)), stall_secs=300, **settings)
    if secure:
        node.verify = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    before, streams, turns = resident(node), [], trio.Semaphore(100)

    async def join():
        async with turns:  # Beyond the listen queue, the kernel makes clients wait for seconds.
            streams.append(stream := await crowd.join(node))
        await stream.headers()

    async with trio.open_nursery() as nursery:
        for _ in range(1000):
            nursery.start_soon(join)
        assert (await node.get("/readyz")).status_code == 200

    # Each is now partway through the document, which is when copies would show.
    await node.until_health(subscribers=1000)
    assert resident(node) - before < 150 * MB  # A copy each would be 2,000 MB.
    for stream in streams[::100]:
        await stream.until(defaults({"flags": padded(2)}))


async def test_sockets_that_are_reset_during_a_broadcast_harm_nobody_else(nodes, backend, crowd):
    node = await nodes.spawn(backend)
    streams = [await crowd.join(node) for _ in range(100)]
    for stream in streams:
        await stream.next()
    await backend.publish(padded(0.1))
    await streams[1].call.read()  # The broadcast has begun, and is more than any window takes.
    for stream in streams[::5]:
        crowd.reset(stream)
    del streams[::5]
    for stream in streams:
        await stream.until({"pad0": "on"})
    await backend.publish({"next": flag()})
    for stream in streams:
        await stream.until({"next": "on"})
    await node.until_health(subscribers=80)
    assert (await scrape(node))["relay_subscribers{protocol=flagd.sync.v1}"] == 80


@pytest.mark.parametrize("with_a_stream", [False, True])
async def test_every_ping_is_answered(nodes, flag_file, crowd, with_a_stream):
    node = await nodes.start(flag_file)
    call = (await crowd.join(node)).call if with_a_stream else await crowd.connect(node)
    for number in range(1, 101):
        call.h2.ping(number.to_bytes(8))
        while call.events.count(h2.events.PingAckReceived) < number:
            await call.read()
            assert h2.events.ConnectionTerminated not in call.events
