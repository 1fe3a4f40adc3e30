import asyncio
import gzip
import random

import grpc
import grpclib.client
import h2.events
import pytest
import trio
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame, PingFrame, SettingsFrame

from relay.net import budget, grpc_call
from relay.net.grpc_call import MAX_MESSAGE_BYTES
from relay.net.grpc_server import RESET_BURST
from relay.net.h2_insides import MAX_STREAMS
from relay.net.http2 import PREFACE
from tests.net.harness import (
    BIG,
    HUGE,
    BareGrpc,
    bare_grpc,
    exchange,
    in_thread,
    prefixed,
    read_to_end,
    serving,
    until,
)
from tests.support.grpc_clients import RawCodec


async def with_grpcio(served, use):
    def run():
        with grpc.insecure_channel(served.address) as channel:
            return use(channel)

    return await in_thread(run)


class Waiter:
    """A handler that waits to be cancelled, and records why it was."""

    def __init__(self):
        self.calls, self.outcomes = [], []

    async def __call__(self, call):
        self.calls.append(call)
        try:
            await trio.sleep_forever()
        finally:
            self.outcomes.append(call.outcome)


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
async def test_grpcio_streams_in_both_directions(compression):
    messages = [b"", b"a", BIG[:MAX_MESSAGE_BYTES], b"z" * 5000]

    def use(channel):
        return list(channel.stream_stream("/test/Echo")(iter(messages), compression=compression))

    async with serving() as served:
        assert await with_grpcio(served, use) == messages


async def test_grpclib_runs_many_large_calls_on_one_connection():
    async def send_big(call):
        await call.send(BIG[:300_000], await call.receive())

    async def one(channel, tag):
        async with channel.request("/a/b", Cardinality.UNARY_UNARY, bytes, bytes) as stream:
            await stream.send_message(tag, end=True)
            return await stream.recv_message() == BIG[:300_000] + tag

    async def many(number):
        async with grpclib.client.Channel("127.0.0.1", number, codec=RawCodec()) as channel:
            return await asyncio.gather(*(one(channel, b"%d" % n) for n in range(120)))

    async with serving(grpc=send_big) as served:
        assert await in_thread(asyncio.run, many(served.number)) == [True] * 120


@pytest.mark.parametrize("messages", [0, 1])
async def test_metadata_and_status_reach_grpcio(messages):
    async def refuse(call):
        call.response_headers.append(("X-Seen", call.headers["x-key"] + "\r\n"))
        for _ in range(messages):
            call.send_nowait(BIG)
        async with trio.open_nursery():
            raise GRPCError(Status.NOT_FOUND, "100% naïve\n")

    def use(channel):
        call = channel.unary_stream("/a/b")(b"", metadata=[("x-key", "1"), ("x-key", "2")])
        received = []
        with pytest.raises(grpc.RpcError):
            received.extend(call)
        metadata = dict(call.initial_metadata() + call.trailing_metadata())
        return received, call.code(), call.details(), metadata["x-seen"]

    async with serving(grpc=refuse) as served:
        found = await with_grpcio(served, use)
    assert found == ([BIG] * messages, grpc.StatusCode.NOT_FOUND, "100% naïve\n", "1")


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
async def test_a_message_past_the_limit_is_refused(compression):
    def use(channel):
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/test/Echo")(bytes(MAX_MESSAGE_BYTES + 1), compression=compression)
        return caught.value.code()

    async with serving() as served:
        assert await with_grpcio(served, use) is grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("data", "headers", "status"),
    [
        (prefixed(b"whole")[:-1], {}, Status.INTERNAL),
        (prefixed(b"x", 1), {}, Status.INTERNAL),
        (prefixed(b"not gzip", 1), {"grpc-encoding": "gzip"}, Status.INTERNAL),
        (
            prefixed(gzip.compress(b"x", mtime=0)[:-4], 1),
            {"grpc-encoding": "gzip"},
            Status.INTERNAL,
        ),
        (prefixed(b"x", 1), {"grpc-encoding": "snappy"}, Status.UNIMPLEMENTED),
        (b"", {"grpc-timeout": "soon"}, Status.INTERNAL),
        (b"", {"grpc-timeout": "9" * 400 + "m"}, Status.INTERNAL),
        (b"", {"x-long": "a" * 16_384}, Status.RESOURCE_EXHAUSTED),
    ],
)
async def test_a_bad_call_fails_alone(data, headers, status):
    async with serving() as served, bare_grpc(served) as client:
        await client.ping()
        await client.ping()  # By now our settings are acknowledged, and h2 would enforce them.
        assert await client.status(client.call(data=data, end=True, headers=headers)) is status
        assert await client.status(client.call(data=b"", end=True)) is Status.OK


@pytest.mark.parametrize(
    ("headers", "status"), [({"content-type": "text/plain"}, "415"), ({":method": "GET"}, "405")]
)
async def test_http2_that_is_not_grpc_is_refused(headers, status):
    async with serving() as served, bare_grpc(served) as client:
        assert (await client.ending(client.call(headers=headers)))[":status"] == status


async def test_a_failing_handler_gives_internal_and_a_traceback(tracebacks):
    async def fail(call):
        raise KeyError("private detail")

    async with serving(grpc=fail) as served, bare_grpc(served) as client:
        call = client.call()
        ending = await client.ending(call)
        await client.until(lambda: client.seen(h2.events.StreamReset, call))
    assert ending["grpc-status"] == "13"
    assert "private" not in ending["grpc-message"]
    assert "KeyError: 'private detail'" in tracebacks.pop()


async def test_a_handler_learns_why_it_was_cancelled():
    waiter = Waiter()
    async with serving(grpc=waiter) as served:
        async with bare_grpc(served) as client:
            call = client.call(headers={"grpc-timeout": "200m"})
            assert await client.status(call) is Status.DEADLINE_EXCEEDED
            reset, _ = client.call(headers={"grpc-timeout": "600S"}), client.call()
            await client.flush()
            await until(lambda: len(waiter.calls) == 3)
            client.h2.reset_stream(reset)
            await client.flush()
            await until(lambda: len(waiter.outcomes) == 2)
        await until(lambda: len(waiter.outcomes) == 3)
    assert waiter.outcomes == ["deadline_exceeded", "client_disconnect", "client_disconnect"]


async def test_a_reset_at_the_clients_own_deadline_counts_as_the_deadline(mock_clock):
    waiter = Waiter()
    async with serving(grpc=waiter) as served, bare_grpc(served) as client:
        call = client.call(headers={"grpc-timeout": "601S"})
        await client.ping()
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(600)
        client.h2.reset_stream(call)
        await client.ping()
        await trio.testing.wait_all_tasks_blocked()
        assert waiter.outcomes == ["deadline_exceeded"]


async def test_sending_follows_the_windows_even_below_zero():
    waiter = Waiter()
    async with serving(grpc=waiter) as served, bare_grpc(served, window=100) as client:
        call, other = client.call(), client.call()
        await client.ping()
        await until(lambda: len(waiter.calls) == 2)
        blocked, free = sorted(waiter.calls, key=lambda call: call.id)
        blocked.send_nowait(BIG)
        free.send_nowait(b"not held up")
        await client.until(lambda: client.data(other))
        assert len(client.data(call)) == 100
        assert blocked.unsent == len(BIG) + 5 - 100

        # The client's h2 would refuse to shrink its own window below zero.
        await client.stream.send_all(SettingsFrame(0, {4: 20}).serialize())
        client.h2.increment_flow_control_window(90, call)
        await client.ping()
        await client.ping()
        assert len(client.data(call)) == 110

        client.set_window(2**24)
        await client.until(lambda: len(client.data(call)) == len(BIG) + 5)
        assert client.data(call) == prefixed(BIG)


async def test_streams_share_a_small_connection_window():
    async def send(call):
        await call.send(BIG[:200_000])

    async with serving(grpc=send) as served, bare_grpc(served) as client:
        for call in [client.call() for _ in range(5)]:
            assert await client.status(call, acknowledge=True) is Status.OK
            assert client.data(call) == prefixed(BIG[:200_000])


@pytest.mark.parametrize(
    ("way", "status"),
    [
        ("abandon", Status.ABORTED),
        ("raise", Status.ABORTED),
        ("abandon and return", Status.RESOURCE_EXHAUSTED),
        ("return", Status.RESOURCE_EXHAUSTED),
        ("send", Status.RESOURCE_EXHAUSTED),
    ],
)
async def test_a_client_that_opens_no_window_is_told_the_status_and_never_ok(way, status):
    async def handler(call):
        if way == "send":
            await call.send(BIG)
        call.send_nowait(BIG)
        if "abandon" in way:
            call.abandon()
        if "return" not in way:
            raise GRPCError(Status.ABORTED)

    stall_secs = 1000 if "abandon" in way else 0.1
    async with serving(grpc=handler, stall_secs=stall_secs) as served, bare_grpc(served) as client:
        call = client.call()
        assert await client.status(call) is status
        assert len(client.data(call)) == 65_535


async def test_a_client_that_does_not_read_its_socket_loses_the_connection():
    async def send(call):
        await call.send(HUGE)

    async with serving(grpc=send, stall_secs=0.1) as served, bare_grpc(served, 2**30) as client:
        client.call()
        await client.flush()
        await until(lambda: served.port.connections)
        await until(lambda: not served.port.connections)


async def test_a_handler_that_does_not_receive_holds_one_window_at_most():
    waiter = Waiter()
    async with serving(grpc=waiter) as served, bare_grpc(served) as client:
        call = client.call()
        for _ in range(5):
            client.h2.send_data(call, bytes(13_107))
        await client.ping()
        await client.ping()
        assert client.h2.local_flow_control_window(call) == 0
        assert client.h2.outbound_flow_control_window > 0


async def test_unfinished_requests_are_bounded_for_the_whole_connection():
    async with serving() as served, bare_grpc(served) as client:
        for _ in range(17):
            call = client.call(data=b"\0" + MAX_MESSAGE_BYTES.to_bytes(4))
            for _ in range(63):
                await client.until(
                    lambda call=call: (
                        client.seen(h2.events.ConnectionTerminated)
                        or client.h2.local_flow_control_window(call) >= 16_384
                    )
                )
                if goaway := client.seen(h2.events.ConnectionTerminated):
                    break
                client.h2.send_data(call, bytes(16_384))
        assert goaway[0].additional_data.startswith(b"unread requests")


async def test_large_requests_share_one_budget_and_small_ones_always_pass(monkeypatch):
    monkeypatch.setattr(budget, "BUDGET_BYTES", 100_000)
    large = prefixed(gzip.compress(bytes(150_000)), compressed=1)
    options = {"end": True, "headers": {"grpc-encoding": "gzip"}}

    async def keep(call):
        await call.receive()
        if call.path == "/test/Keep":
            await call.send(b"")
            await trio.sleep_forever()

    async with serving(grpc=keep) as served, bare_grpc(served) as one, bare_grpc(served) as other:
        kept = one.call("/test/Keep", large, **options)
        await one.until(lambda: one.data(kept))
        assert await other.status(other.call(data=large, **options)) is Status.UNAVAILABLE
        assert await other.status(other.call(data=prefixed(b"small"), end=True)) is Status.OK

        unfinished = other.call(data=b"\0" + MAX_MESSAGE_BYTES.to_bytes(4))
        for _ in range(5):
            await other.until(lambda: other.h2.local_flow_control_window(unfinished) >= 16_384)
            other.h2.send_data(unfinished, bytes(16_384))
        assert "large requests" in (await other.ending(unfinished))["grpc-message"]

        one.h2.reset_stream(kept)
        await one.ping()
        await one.ping()
        assert await other.status(other.call(data=large, **options)) is Status.OK


@pytest.mark.parametrize("bad", [{"Upper": "case"}, {"te": "gzip"}, {":path": ""}, {"a": "b\nc"}])
async def test_a_malformed_request_fails_alone(bad):
    async with serving() as served, bare_grpc(served) as client:
        client.h2.config.validate_outbound_headers = False
        client.h2.config.normalize_outbound_headers = False
        refused = client.call(data=prefixed(b"x"), end=True, headers=bad)
        assert await client.status(client.call(data=prefixed(b"x"), end=True)) is Status.OK
        (reset,) = client.seen(h2.events.StreamReset, refused)
        assert reset.error_code == ErrorCodes.PROTOCOL_ERROR


def quick_echo(call):
    if call.path != "/test/Quick" or (message := call.receive_nowait()) is None:
        return False
    if message == b"refuse":
        raise GRPCError(Status.NOT_FOUND, "not here")
    call.send_nowait(BIG if message == b"big" else message, last=True)
    return True


async def test_a_quick_handler_answers_beside_the_tasks_and_a_large_answer_still_waits():
    async with serving(quick=quick_echo) as served, bare_grpc(served) as client:
        small, refused, big = (
            client.call("/test/Quick", prefixed(message), end=True)
            for message in (b"small", b"refuse", b"big")
        )
        slow = client.call(data=prefixed(b"slow"), end=True)
        late = client.call("/test/Quick")
        assert await client.status(refused) is Status.NOT_FOUND
        assert await client.status(late) is Status.UNIMPLEMENTED  # It went to the ordinary handler.
        client.set_window(2**30)
        client.h2.increment_flow_control_window(2**30)
        for call, answer in (small, b"small"), (big, BIG), (slow, b"slow"):
            assert (await client.status(call), client.data(call)) == (Status.OK, prefixed(answer))


async def test_a_quick_call_with_a_malformed_timeout_gets_no_answer():
    async with serving(quick=quick_echo) as served, bare_grpc(served) as client:
        call = client.call(
            "/test/Quick", prefixed(b"x"), end=True, headers={"grpc-timeout": "soon"}
        )
        assert (await client.status(call), client.data(call)) == (Status.INTERNAL, b"")


async def test_behind_an_answer_that_waits_calls_go_to_the_ordinary_handler():
    async with serving(quick=quick_echo) as served, bare_grpc(served, window=0) as client:
        _, second = (client.call("/test/Quick", prefixed(b"x"), end=True) for _ in range(2))
        assert await client.status(second) is Status.UNIMPLEMENTED


@pytest.mark.parametrize("many", [{"x": "a" * 3000}, {f"x{n}": "" for n in range(40)}])
async def test_large_headers_are_not_remembered(many):
    grpc_call._read_request.cache_clear()
    async with serving() as served, bare_grpc(served) as client:
        for headers in many, {}:
            assert (
                await client.status(client.call(data=b"", end=True, headers=headers)) is Status.OK
            )
    assert grpc_call._read_request.cache_info().currsize == 1


async def test_a_connection_that_has_only_had_quick_answers_still_falls_idle(mock_clock):
    async with serving(quick=quick_echo) as served, bare_grpc(served) as client:
        for _ in range(2):
            call = client.call("/test/Quick", prefixed(b"x"), end=True)
            assert await client.status(call) is Status.OK
            mock_clock.jump(600)
        mock_clock.jump(30)
        assert (await client.goaway()).additional_data == b"idle"


async def test_one_stream_too_many_is_refused_and_the_rest_go_on():
    waiter = Waiter()
    async with serving(grpc=waiter) as served, bare_grpc(served) as client:
        calls = [client.call() for _ in range(MAX_STREAMS + 1)]  # Before it has our settings.
        await client.ping()
        (reset,) = client.seen(h2.events.StreamReset)
        assert (reset.stream_id, reset.error_code) == (calls[-1], ErrorCodes.REFUSED_STREAM)
        assert client.h2.remote_settings.max_concurrent_streams == MAX_STREAMS
        for call in calls[:-1]:  # As a proxy does when it drops all its subscribers.
            client.h2.reset_stream(call)
        await client.ping()
        await until(lambda: len(waiter.outcomes) == len(waiter.calls))
        assert not client.seen(h2.events.ConnectionTerminated)


async def test_a_flood_of_resets_ends_the_connection(mock_clock):
    async with serving() as served, bare_grpc(served) as client:
        for _ in range(RESET_BURST + 10):
            client.h2.reset_stream(client.call())
        assert (await client.goaway()).error_code == ErrorCodes.ENHANCE_YOUR_CALM


@pytest.mark.parametrize("with_stream", [False, True])
async def test_every_ping_is_answered_and_none_is_punished(with_stream, mock_clock):
    async with serving() as served, bare_grpc(served) as client:
        if with_stream:
            client.call()
        for _ in range(100):
            await client.ping()
            mock_clock.jump(3)
        assert not client.seen(h2.events.ConnectionTerminated)


async def test_a_flood_of_settings_ends_the_connection(mock_clock):
    async with serving() as served, bare_grpc(served) as client:
        await client.flush()
        await client.stream.send_all(SettingsFrame(0).serialize() * (RESET_BURST + 10))
        assert (await client.goaway()).error_code == ErrorCodes.ENHANCE_YOUR_CALM


async def test_a_flood_of_pings_whose_answers_are_not_read_stops_being_read():
    waiter = Waiter()
    async with serving(grpc=waiter) as served, bare_grpc(served, 2**30) as client:
        client.call()
        await client.flush()
        await until(lambda: waiter.calls)
        (call,) = waiter.calls
        call.send_nowait(HUGE)  # This fills the socket, so that answers back up.
        await trio.testing.wait_all_tasks_blocked(0.05)
        await client.stream.send_all(PingFrame(0, b"12345678").serialize() * 8000)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert 0 < call._connection.machine.output_bytes < 100_000

        await client.until(lambda: len(client.seen(h2.events.PingAckReceived)) == 8000)


async def test_only_a_connection_with_no_calls_is_closed_for_idling():
    async with serving(idle_secs=0.3) as served, bare_grpc(served) as busy:
        call = busy.call()
        await busy.ping()
        async with bare_grpc(served) as idle:
            assert (await idle.goaway()).error_code == ErrorCodes.NO_ERROR
            assert await read_to_end(idle.stream) == b""
        busy.h2.end_stream(call)
        assert await busy.status(call) is Status.OK
        assert (await busy.goaway()).additional_data == b"idle"


async def test_calls_outlive_the_clients_goaway():
    async with serving() as served, bare_grpc(served) as client:
        call = client.call()
        await client.ping()
        await client.stream.send_all(GoAwayFrame(0).serialize())
        client.h2.send_data(call, prefixed(b"after"), end_stream=True)
        assert await client.status(call) is Status.OK
        assert client.data(call) == prefixed(b"after")


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (b"\xff\xff\xff\0\0\0\0\0\1", ErrorCodes.FRAME_SIZE_ERROR),
        (b"\0\0\4\x08\0\0\0\0\0\x7f\xff\xff\xff", ErrorCodes.FLOW_CONTROL_ERROR),
    ],
)
async def test_a_broken_frame_is_named_and_cancels_the_calls(frame, code):
    waiter = Waiter()
    async with serving(grpc=waiter) as served, bare_grpc(served) as client:
        client.call()
        await client.ping()
        await until(lambda: waiter.calls)
        await client.stream.send_all(frame)
        assert (await client.goaway()).error_code == code
        await until(lambda: waiter.outcomes == ["client_disconnect"])


async def test_damage_to_a_conversation_is_never_an_internal_error(tracebacks):
    client = BareGrpc(None, window=10)
    first = client.call(data=prefixed(b"a" * 30), headers={"grpc-timeout": "9S"})
    client.h2.ping(b"12345678")
    client.h2.increment_flow_control_window(100, first)
    client.h2.prioritize(first, weight=3)
    client.h2.reset_stream(client.call(data=prefixed(b"b")))
    client.h2.send_headers(first, [("x-trailer", "1")], end_stream=True)
    whole = client.h2.data_to_send()
    rng = random.Random(0)
    async with serving() as served:
        for _ in range(600):
            damaged = bytearray(whole)
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(PREFACE), len(whole))
                damaged[at] = rng.choice([*range(10), 0x20, 0x80, 0xFF])
            assert (await exchange(served, damaged))[3] == SettingsFrame.type
    assert tracebacks == []
