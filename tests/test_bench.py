"""The benchmark's load generator: a wrong answer must never become a figure."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("the benchmark needs Linux", allow_module_level=True)

sys.path.insert(0, SCRIPTS := str(Path(__file__).parent.parent / "scripts"))

from benchmarks import Failure, fanout, wire
from benchmarks.baselines import control, send_loop
from benchmarks.flags import Flags
from benchmarks.load.client import Endpoint
from benchmarks.load.crowd import Crowd
from benchmarks.load.subscriber import Subscriber
from benchmarks.servers import Servers


@pytest.fixture
def servers(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SCRIPTS)
    return Servers(tmp_path, profiles=None)


@pytest.fixture
def sending(servers):
    """Three delta subscribers of a server that answers each change with `reply(flags, change)`."""
    with ExitStack() as stack:

        def start(reply):
            flags = Flags(30)
            first = flags.snapshot() + wire.field(5, 1)
            server = stack.enter_context(servers.fanout_baseline("send_loop", first))
            crowd = stack.enter_context(Crowd(server))
            stage = fanout.Fanout(
                flags, crowd, lambda c: control.hand_over(server, reply(flags, c))
            )
            stage.join(3, lambda _: Subscriber(Endpoint(server.port), deltas=True))
            return stage

        yield start


def test_a_right_delta_is_timed(sending):
    timing = sending(lambda flags, change: flags.delta(change) + wire.field(5, 2)).once()
    assert timing.secs > 0
    assert timing.cpu > 0


@pytest.mark.parametrize(
    ("spoil", "revision", "complaint"),
    [
        (lambda flags, delta: delta, 3, "revision 3 where 2"),
        (lambda flags, delta: delta.replace(b'"owner"', b'"ownex"'), 2, "arrived as"),
        (lambda flags, delta: flags.snapshot(), 2, "30 flags are not the 1"),
    ],
)
def test_a_wrong_delta_is_a_failure(sending, spoil, revision, complaint):
    stage = sending(lambda flags, c: spoil(flags, flags.delta(c)) + wire.field(5, revision))
    with pytest.raises(Failure, match=complaint):
        stage.once()


@pytest.mark.parametrize("piece", [1, 7, 9, 16393])
@pytest.mark.parametrize("witness", [False, True])
def test_a_message_is_whole_at_its_last_byte_however_it_is_cut(sending, piece, witness):
    client = next(iter(sending(None).crowd.clients.values()))
    client.witness, client.waiting = witness, True
    message = Flags(100).snapshot()
    data = memoryview(wire.frame(wire.PING, wire.ACK, 0, bytes(8)) + send_loop.framed(message))
    for at in range(0, len(data) - 1, piece):
        client.parse(data[:-1][at : at + piece])
    assert client.waiting
    client.parse(data[-1:])
    assert (client.waiting, client.size) == (False, len(message))
    assert client.message == (message if witness else b"")
