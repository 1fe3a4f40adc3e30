"""flagd.sync.v1 as a server, to clients that share no code with it."""

import json
from types import SimpleNamespace

import h2.events
import pytest
import trio
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from relay.serve.sync import MAX_OPS, PROVIDER_LIMIT
from tests.net.harness import bare_grpc, prefixed
from tests.support import schema
from tests.support.backend import FakeBackend
from tests.support.grpc_clients import Grpcio, refused
from tests.support.metrics import until_metrics
from tests.support.nodes import defaults, flag, in_set, write_flags
from tests.support.schema import GET_METADATA, pb


def field_numbers(data):
    return [field.field_number for field in UnknownFieldSet(Empty.FromString(data))]


def ops(message):
    return [(pb.FlagOp.Op.Name(op.op), op.flag_set_id, op.flag_key) for op in message.flag_ops]


async def test_a_client_that_did_not_opt_in_gets_fields_1_and_2_only(nodes, flag_file, connect):
    node = await nodes.start(flag_file, heartbeat_secs=0.01)
    async with connect(node) as client, client.sync() as stream:
        await stream.until({"checkout": "on"})
        write_flags(flag_file, {"checkout": flag("off")})
        await stream.until({"checkout": "off"})
        assert [field_numbers(data) for data in stream.raw] == [[1, 2], [1, 2]]
        stock = pb.SyncFlagsResponse(flag_configuration=await client.fetch(), sync_context={})
        assert stream.raw[1] == stock.SerializeToString()


async def test_a_snapshot_comes_first_and_then_each_update_as_one_batch(nodes, flag_file, connect):
    write_flags(flag_file, {key: flag() for key in ("same", "edited", "gone", "moved")})
    async with connect(await nodes.start(flag_file)) as client, client.sync(deltas=True) as stream:
        first = await stream.next()
        assert (first.revision, first.is_delta, len(stream.flags)) == (1, False, 4)

        edited = {"same": flag(), "edited": flag("off"), "moved": in_set("a"), "new": flag()}
        write_flags(flag_file, edited)
        second = await stream.next()
        assert (second.revision, second.is_delta, second.flag_configuration) == (2, True, "")
        assert sorted(ops(second)[:2]) == [("OP_DELETE", "", "gone"), ("OP_DELETE", "", "moved")]
        assert sorted(ops(second)[2:]) == [
            ("OP_UPSERT", "", "edited"),
            ("OP_UPSERT", "", "new"),
            ("OP_UPSERT", "a", "moved"),
        ]
        assert stream.document == json.loads(await client.fetch())


async def test_revisions_belong_to_a_stream_and_a_new_one_starts_afresh(nodes, flag_file, connect):
    async with connect(await nodes.start(flag_file)) as client, client.sync(deltas=True) as old:
        await old.next()
        write_flags(flag_file, {"checkout": flag("off")})
        await old.next()
        async with client.sync(deltas=True) as new:
            assert not (await new.next()).is_delta and new.document == old.document
            write_flags(flag_file, {})
            assert [(await each.next()).revision for each in (old, new)] == [3, 2]


async def test_a_change_too_large_for_a_delta_is_a_snapshot_with_the_next_revision(
    nodes, flag_file
):
    async with Grpcio(await nodes.start(flag_file)) as client, client.sync(deltas=True) as stream:
        await stream.next()
        write_flags(flag_file, {str(n): flag() for n in range(MAX_OPS)})
        message = await stream.next()
        assert (message.revision, message.is_delta, len(stream.flags)) == (2, False, MAX_OPS)


@pytest.mark.parametrize("deltas", [False, True])
async def test_an_update_that_changes_neither_view_nor_context_sends_nothing(
    nodes, backend, deltas
):
    await backend.publish({"ours": in_set("a"), "theirs": in_set("b")})
    node = await nodes.start(backend)
    async with Grpcio(node) as client, client.sync("flagSetId=a", deltas=deltas) as stream:
        await stream.next()
        await backend.publish({"ours": in_set("a"), "theirs": in_set("b", "off")})
        await node.until_serving({"ours": "on", "theirs": "off"})
        await backend.publish({"ours": in_set("a", "off")})
        await stream.next()
        assert defaults(stream.document) == {"ours": "off"}


@pytest.mark.parametrize("deltas", [False, True])
async def test_the_context_is_upstreams_under_each_nodes_own(nodes, backend, connect, deltas):
    await backend.publish({"f": flag()}, context={"tier": "top", "zone": "top", "n": [1.5, None]})
    relay = await nodes.start(backend, context={"zone": "eu", "cell": "relay"})
    edge = await nodes.start(relay, context={"cell": "edge"})
    async with connect(edge) as client, client.sync(deltas=deltas) as stream:
        await stream.next()
        expected = {"tier": "top", "zone": "eu", "cell": "edge", "n": [1.5, None]}
        assert stream.context == await client.get_metadata() == expected
        await backend.publish({"f": flag()}, context={"tier": "new"})
        await stream.next()
        assert stream.context == {"tier": "new", "zone": "eu", "cell": "edge"}


async def test_empty_metadata_is_still_present(nodes, flag_file, connect):
    async with connect(await nodes.start(flag_file)) as client:
        assert await client.unary(schema.GET_METADATA) == b"\x12\x00"


async def test_the_selector_header_beats_the_body(nodes, flag_file, connect):
    write_flags(flag_file, {"a": in_set("a"), "b": in_set("b"), "none": flag()})
    header = {"Flagd-Selector": "flagSetId=b"}
    async with connect(await nodes.start(flag_file)) as client:
        for selector, metadata, keys in [
            ("flagSetId=a", None, ["a"]),
            ("flagSetId=a", header, ["b"]),
            ("flagSetId=", None, ["none"]),
            (str(flag_file), None, ["a", "b", "none"]),
        ]:
            fetched = json.loads(await client.fetch(selector, metadata=metadata))
            async with client.sync(selector, metadata=metadata) as stream:
                await stream.next()
            assert list(fetched["flags"]) == keys and stream.document == fetched


@pytest.mark.parametrize(
    ("selector", "code", "cause"),
    [
        ("bogus=1", "INVALID_ARGUMENT", "unknown selector filter 'bogus'"),
        ("flagSetId=\n", "INVALID_ARGUMENT", "control characters"),
        ("source=typo.json", "NOT_FOUND", "no source named 'typo.json'"),
    ],
)
async def test_a_wrong_selector_is_refused_at_any_depth(
    nodes, flag_file, connect, selector, code, cause
):
    edge = await nodes.start(await nodes.start(flag_file))
    async with connect(edge) as client, client.sync(selector) as stream:
        with refused(code, cause):
            await stream.next()
        with refused(code, cause):
            await client.fetch(selector)


async def test_a_source_that_is_empty_or_may_yet_turn_up_is_an_empty_set(nodes, flag_file, backend):
    empty = write_flags(flag_file.with_name("empty.json"), {})
    async with Grpcio(await nodes.start(await nodes.start(flag_file, empty))) as client:
        assert await client.fetch(f"source={empty}") == '{"flags":{}}'
    async with Grpcio(await nodes.start(await nodes.start(backend))) as client:
        assert await client.fetch("source=any.json") == '{"flags":{}}'


async def test_a_malformed_request_is_refused(nodes, flag_file, connect):
    async with connect(await nodes.start(flag_file)) as client:
        for path in (schema.SYNC_FLAGS, schema.FETCH_ALL_FLAGS):
            with refused("INVALID_ARGUMENT", "cut short"):
                await client.unary(path, b"\x12\x05ab")


async def test_deleting_the_last_flag_of_a_set_leaves_an_empty_document(nodes, flag_file, connect):
    write_flags(flag_file, {"last": in_set("a"), "other": flag()})
    edge = await nodes.start(await nodes.start(flag_file))
    async with connect(edge) as client, client.sync("flagSetId=a") as stream:
        await stream.next()
        write_flags(flag_file, {"other": flag()})
        assert (await stream.next()).flag_configuration == '{"flags":{}}'
    response = await edge.get("/v1/flags/flagSetId%3Da")
    assert (response.status_code, response.text) == (200, '{"flags":{}}') and response.headers[
        "ETag"
    ]


async def test_with_no_flags_yet_streams_wait_and_nothing_empty_is_sent(nodes, connect):
    backend = FakeBackend({"checkout": flag()})  # Its port is closed.
    relay = await nodes.start(backend, startup_wait_secs=0)
    edge = await nodes.start(relay, startup_wait_secs=0)
    async with connect(edge) as client, client.sync() as stream:
        await edge.until_health(state="starting", ready=False, subscribers=1, config_source=None)
        await relay.until_health(state="starting", subscribers=1)
        assert (await edge.get("/healthz")).status_code == 200
        for path in ("/readyz", "/health", "/v1/flags"):
            response = await edge.get(path)
            assert response.status_code == 503
            assert not [name for name in response.headers if name.startswith("fluxgate")]
        with refused("UNAVAILABLE", "no flags yet"):
            await client.fetch()

        async with backend:
            await stream.next()
            assert defaults(stream.document) == {"checkout": "on"}
            assert (await stream.headers())["fluxgate-config-age"] == "0"


async def test_a_stream_never_ends_with_ok(nodes, flag_file, connect):
    node = await nodes.start(flag_file, max_stream_secs=1)
    async with connect(node) as client:
        async with client.sync(deadline_secs=0.1) as stream:
            assert (await stream.ended()).code == "DEADLINE_EXCEEDED"
        async with client.sync() as stream:
            assert (await stream.ended()).code == "UNAVAILABLE"
        async with client.sync() as stream, trio.open_nursery() as nursery:
            await stream.next()
            nursery.start_soon(node.node.drain, 0)
            assert (await stream.ended()).code == "UNAVAILABLE"


async def test_a_view_over_4_mib_is_served_with_a_warning_and_a_metric(nodes, flag_file):
    def publish(padding):
        write_flags(flag_file, {"big": flag(metadata={"padding": "x" * padding})})

    publish(PROVIDER_LIMIT - 1000)
    node = await nodes.start(flag_file)
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.next()
        room = PROVIDER_LIMIT - len(stream.raw[0])
        publish(PROVIDER_LIMIT - 1000 + room)
        await stream.next()
        assert len(stream.raw[1]) == 4 << 20
        await until_metrics(node, {"relay_oversized_snapshots_total": 0})

        publish(PROVIDER_LIMIT - 1000 + room + 1)
        await stream.next()
        await until_metrics(node, {"relay_oversized_snapshots_total": 1})
        assert "more than 4 MiB" in str((await node.health())["problems"])


async def test_a_call_past_the_limit_is_refused_until_another_ends(nodes, flag_file, monkeypatch):
    monkeypatch.setattr("relay.serve.gate.MAX_CALLS", 1)
    node = await nodes.start(flag_file)
    async with Grpcio(node) as client:
        async with client.sync() as first:
            await first.until({"checkout": "on"})
            async with client.sync() as second:
                assert "limit of 1 calls" in (await second.ended()).details
            assert defaults(json.loads(await client.fetch())) == {"checkout": "on"}
        await node.until_health(subscribers=0)
        async with client.sync() as third:
            await third.until({"checkout": "on"})


async def test_a_call_counts_until_its_answer_has_gone(nodes, flag_file, monkeypatch):
    monkeypatch.setattr("relay.serve.gate.MAX_CALLS", 1)
    node = await nodes.start(flag_file)
    async with bare_grpc(SimpleNamespace(number=node.port), window=0) as client:
        first = client.call(GET_METADATA, prefixed(b""), end=True)
        await client.until(lambda: client.seen(h2.events.ResponseReceived, first))
        second = client.call(GET_METADATA, prefixed(b""), end=True)
        assert "limit of 1 calls" in (await client.ending(second))["grpc-message"]
