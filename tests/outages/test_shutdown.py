"""Stopping, so that nobody notices."""

import os
import signal
import socket
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import trio
from grpclib import GRPCError, Status

from relay.config.load import load_settings
from relay.node import new_state
from relay.serve.streams import Streams
from relay.serve.visitor import Visitor
from relay.state.access import Need
from relay.state.clients import Credential
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpclib
from tests.support.nodes import defaults, eventually, flag, free_port, write_flags


async def test_sigterm_with_100_streams_one_stalled_just_after_an_update(nodes, nursery, flag_file):
    origin = await nodes.start(flag_file)
    edge = await nodes.spawn(origin, drain_secs=3)
    link = await Forwarder(edge.port).start(nursery)
    endings = []

    async def until_ended(subscription):
        ended = await subscription.call.ended()
        endings.append(
            (ended.code, (await edge.get("/readyz")).status_code if not endings else 503)
        )

    async with Grpclib(edge) as client, Grpclib(link.port) as stalled, AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(client.sync(deltas=True)) for _ in range(99)]
        streams.append(await stack.enter_async_context(stalled.sync()))
        for stream in streams:
            await stream.until({"checkout": "on"})
        link.freeze()
        write_flags(flag_file, {"checkout": flag("off", metadata={"pad": "x" * 100_000})})
        await edge.until_serving({"checkout": "off"})

        edge.process.send_signal(signal.SIGTERM)
        async with trio.open_nursery() as readers:
            for stream in streams[:-1]:
                readers.start_soon(until_ended, stream)
            await eventually(lambda: endings)
            assert defaults(await edge.document()) == {"checkout": "off"}
            assert len(endings) < 99
        assert set(endings) == {("UNAVAILABLE", 503)}
        await eventually(lambda: edge.process.poll() is not None)
        assert edge.process.returncode == os.EX_OK

    await origin.stop()
    await edge.start()
    assert defaults(await edge.document()) == {"checkout": "off"}


async def test_a_second_signal_exits_at_once(nodes, flag_file):
    node = await nodes.spawn(flag_file, drain_secs=1000)
    node.process.send_signal(signal.SIGTERM)
    await node.until_health(draining=True, ready=False)
    assert await node.stop(signal.SIGTERM) == 128 + signal.SIGTERM


async def test_systemd_hears_of_readiness_only_with_flags_and_of_stopping(nodes, flag_file):
    with trio.socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        name, port = f"relay-test-{os.getpid()}", free_port()
        await systemd.bind(f"\0{name}")
        uri, environment = f"grpc://127.0.0.1:{port}", {"NOTIFY_SOCKET": f"@{name}"}
        edge = await nodes.spawn(uri, environment=environment)
        await edge.until_health(state="starting")
        assert not systemd.is_readable()

        await nodes.start(flag_file, sync_port=port)
        await eventually(systemd.is_readable)
        assert await systemd.recv(100) == b"READY=1"
        assert await edge.stop(signal.SIGTERM) == os.EX_OK
        assert await systemd.recv(100) == b"STOPPING=1"


async def ending_times(nursery, max_age_secs=None):
    """Open 100 streams. Each adds the time at which it is ended."""
    state = new_state(load_settings(command_line={"sources": [{"uri": "a.json"}]}), "id")
    streams, times = Streams(state, max_age_secs), []

    async def stream(task_status):
        visitor = Visitor(state, Credential(), Need.READ)
        with pytest.raises(GRPCError) as ended, streams.open(visitor, SimpleNamespace(), "test"):
            task_status.started()
            await trio.sleep_forever()
        assert ended.value.status is Status.UNAVAILABLE
        times.append(trio.current_time())

    for _ in range(100):
        await nursery.start(stream)
    return streams, times


async def test_a_drain_spreads_the_endings_evenly(nursery, autojump_clock):
    streams, times = await ending_times(nursery)
    await streams.drain(5)
    assert trio.current_time() == 5
    assert times == pytest.approx([5 * place / 101 for place in range(1, 101)])


async def test_a_maximum_age_is_jittered_and_never_passed(nursery, autojump_clock):
    _, times = await ending_times(nursery, max_age_secs=600)
    await trio.sleep(601)
    assert len(set(times)) == 100
    assert 480 <= min(times) < 520 and 560 < max(times) <= 600
