"""Our subclass against an unmodified h2, which says what is right."""

import h2.config
import h2.connection
import h2.events
import h2.settings
import pytest
from h2.exceptions import ProtocolError
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.net.buffers import take
from relay.net.data_frames import FRAME_HEADER, frame_data
from relay.net.h2_insides import Machine
from tests.net.harness import BareGrpc

QUIET = (h2.events.PingReceived, h2.events.WindowUpdated)


def frame(kind, flags, stream_id, payload):
    return FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def opened(server):
    """Give a server streams 1 and 3, which are open, and 5, which was reset."""
    client = BareGrpc(None)
    client.call()
    client.call(data=b"", end=True)
    client.h2.reset_stream(client.call())
    server.receive_data(client.h2.data_to_send())
    for stream_id in (1, 3):
        server.send_headers(stream_id, [(":status", "200")])
    server.data_to_send()
    return server


def stock():
    server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    server.config.validate_inbound_headers = False  # The server does that itself.
    server.initiate_connection()
    return opened(server)


def windows(server):
    streams = {n: s.outbound_flow_control_window for n, s in server.streams.items() if s.open}
    return server.outbound_flow_control_window, streams


def inbound_windows(server):
    streams = {n: s.inbound_flow_control_window for n, s in server.streams.items() if s.open}
    return server.inbound_flow_control_window, streams


def essence(event):
    told = "stream_id", "headers", "data", "flow_controlled_length"
    return type(event), *(getattr(event, name, None) for name in told)


def play(server, receive, pieces):
    events = []
    try:
        for piece in pieces:
            events += [essence(event) for event in receive(piece) if not isinstance(event, QUIET)]
    except ProtocolError as error:
        return type(error), server.data_to_send()
    return events, server.data_to_send(), windows(server), inbound_windows(server)


PING = frame(6, 0, 0, b"12345678")
REQUEST = b"\x83\x86\xc0\xbf\xbe"  # The first call's fields again, by reference.
usual = st.one_of(
    st.builds(frame, st.just(6), st.just(0), st.just(0), st.binary(min_size=8, max_size=8)),
    st.builds(
        lambda stream_id, n: frame(8, 0, stream_id, n.to_bytes(4)),
        st.sampled_from([0, 1, 3]),
        st.integers(1, 100_000),
    ),
    st.builds(frame, st.just(0), st.just(0), st.just(1), st.sampled_from([b"data", bytes(16_384)])),
    st.builds(frame, st.just(1), st.just(4), st.sampled_from([7, 9, 11]), st.just(REQUEST)),
)
unusual = st.one_of(
    st.builds(
        frame,
        st.sampled_from([0, 1]),
        st.sampled_from([0, 1, 4, 5, 8]),
        st.sampled_from([0, 1, 3, 5, 7, 8, 2**31 + 9]),
        st.sampled_from([REQUEST + end for end in (b"", b"\xfe", b"\x20", b"\x5c\x011", b"\x80")]),
    ),
    st.builds(
        lambda flags, stream_id, n: frame(8, flags, stream_id, n.to_bytes(4)),
        st.sampled_from([0, 1]),
        st.sampled_from([0, 1, 2, 5, 7, 2**31, 2**31 + 1]),
        st.sampled_from([0, 1, 2**31 - 65_536, 2**31 - 65_535, 2**31 - 1, 2**31, 2**31 + 1]),
    ),
    st.sampled_from(
        [
            frame(6, 1, 0, bytes(8)),
            frame(6, 2, 0, bytes(8)),
            frame(6, 0, 1, bytes(8)),
            frame(6, 0, 0, bytes(7)),
            frame(8, 0, 0, bytes(5)),
            frame(0, 0, 1, PING),  # DATA that looks like a frame, if it is cut after its header.
            frame(1, 0, 7, b"\x83"),  # HEADERS, which only CONTINUATION may follow.
            frame(3, 0, 1, bytes(4)),
            frame(4, 0, 0, b"\0\4\0\0\0\1"),
        ]
    ),
)


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(st.lists(usual | unusual, max_size=6), st.data())
def test_the_shortcut_does_what_h2_does(frames, data):
    pieces = [b""]
    for whole in frames:
        cut = data.draw(st.sampled_from([None, 0, 0, 4, 9, 13]))
        pieces[-1] += whole[:cut]
        if cut is not None:
            pieces.append(whole[cut:])
    ours, theirs = opened(Machine(client=False)), stock()
    assert play(ours, ours.receive, pieces) == play(theirs, theirs.receive_data, pieces)


def test_the_usual_reply_takes_the_shortcut():
    machine = opened(Machine(client=False))
    assert machine.receive(frame(8, 0, 0, b"\0\0\0\1") + frame(8, 0, 1, b"\0\0\0\2") + PING) == []
    assert windows(machine) == (65_536, {1: 65_537, 3: 65_535})


def test_spending_debits_what_sending_would():
    ours, theirs = opened(Machine(client=False)), stock()
    assert ours.spend(1, 1, 1000) == 1000
    theirs.send_data(1, bytes(1000))
    assert windows(ours) == windows(theirs)
    assert ours.spend(3, 65_000, 65_000) == 0
    assert ours.spend(3, 1, 65_000) == theirs.local_flow_control_window(3)


@pytest.mark.parametrize("table_size", [0, 4096])
def test_an_answer_reads_as_h2s_own_and_closes_the_stream_alike(table_size):
    head, trailers = ((b":status", b"200"), (b"a", b"1")), ((b"grpc-status", b"0"),)
    client, server = BareGrpc(None), Machine(client=False)
    client.h2.update_settings({h2.settings.SettingCodes.HEADER_TABLE_SIZE: table_size})
    for _ in range(50):
        stream_id = client.call(data=b"", end=True)
        server.receive(client.h2.data_to_send())
        server.answer(stream_id, head)
        server.answer(stream_id, trailers, end=True)
        events = client.h2.receive_data(server.data_to_send())
        assert [event.headers for event in events if hasattr(event, "headers")] == [
            [(":status", "200"), ("a", "1")],
            [("grpc-status", "0")],
        ]
        assert isinstance(events[-1], h2.events.StreamEnded)
        assert server.streams[stream_id].closed
    assert len(server.streams) < 10


def test_h2_still_needs_its_goaway_mended():
    graceful = frame(7, 0, 0, bytes(8)) + PING
    with pytest.raises(ProtocolError):
        stock().receive_data(graceful)
    machine = opened(Machine(client=False))
    assert isinstance(machine.receive(graceful)[0], h2.events.ConnectionTerminated)
    assert machine.data_to_send() == frame(6, 1, 0, b"12345678")


def test_one_peers_settings_do_not_reach_another():
    first, second = opened(Machine(client=False)), opened(Machine(client=False))
    local = dict(second.local_settings)
    first.receive(frame(4, 0, 0, b"\0\4\0\0\0\1") + frame(4, 1, 0, b""))
    assert first.remote_settings.initial_window_size == 1
    assert second.remote_settings.initial_window_size == 65_535
    assert dict(second.local_settings) == local


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(max_size=5)), st.integers(0, 30))
def test_taking_from_a_queue_cuts_it_in_two(queue, size):
    whole = b"".join(queue)
    assert (b"".join(take(queue, size)), b"".join(queue)) == (whole[:size], whole[size:])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1), st.integers(1, 9))
def test_pieces_are_framed_as_if_they_were_joined(pieces, limit):
    whole = b"".join(pieces)
    for stream_id in (1, 3):  # The second time, the slices are remembered.
        out = []
        size = frame_data(out, stream_id, pieces, len(whole), limit)
        starts = range(0, len(whole), limit)
        expected = b"".join(frame(0, 0, stream_id, whole[at : at + limit]) for at in starts)
        assert (b"".join(out), size) == (expected, len(expected))


def test_h2_still_needs_unknown_settings_dropped():
    unknown = frame(4, 0, 0, b"\xfe\x03\0\0\0\1")
    ours, theirs = opened(Machine(client=False)), stock()
    assert play(ours, ours.receive, [unknown]) == play(theirs, theirs.receive_data, [unknown])
    assert 0xFE03 in theirs.remote_settings
    assert 0xFE03 not in ours.remote_settings
