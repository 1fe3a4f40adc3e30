"""relay.v1, from each side, against a peer written from its schema alone."""

import hashlib
import itertools
import json
import math
import re
from contextlib import asynccontextmanager

import pytest
import trio_websocket
from msgspec import Raw
from msgspec.json import decode

from tests.support.damage import damaged
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Ended, Grpcio, refused
from tests.support.metrics import until_metrics
from tests.support.nodes import defaults, eventually, flag, free_port, in_set, write_flags
from tests.support.schema import SUBSCRIBE, pb

CURRENT = {"source": "stream", "live": True}


def digest_of(flags):
    hashes = (hashlib.sha256(key.encode() + b"\0" + data) for (_, key), data in flags.items())
    return (sum(int.from_bytes(each.digest()[:16]) for each in hashes) % 2**128).to_bytes(16)


class Child:
    def __init__(self, call):
        self.call, self.flags, self.revision = call, {}, 0

    async def next(self):
        data = await self.call.receive()
        message = pb.FromParent.FromString(data)
        self.revision += 1
        assert message.revision == self.revision and len(data) < 1 << 20
        if message.flags.snapshot:
            self.flags = {}
        for name, key, raw in decode(
            message.flags.entries or b"[]", type=list[tuple[str, str, Raw]]
        ):
            if bytes(raw) == b"null":
                del self.flags[name, key]
            else:
                self.flags[name, key] = bytes(raw)
        assert message.flags.digest in (b"", digest_of(self.flags))
        return message

    async def update(self):
        """The parts of the next update."""
        parts = []
        while not parts or not parts[-1].digest:
            if (message := await self.next()).HasField("flags"):
                parts.append(message.flags)
        return parts


@asynccontextmanager
async def child_of(node, connect=Grpcio, **hello):
    hello = pb.FromChild(hello={"node_id": "child", "name": "child", **hello})
    async with connect(node) as client, client.call(SUBSCRIBE, hello, end=False) as call:
        yield Child(call)


def encoded(**flags):
    return {("", key): json.dumps(each).encode() for key, each in flags.items()}


def part(revision, changes, total=None, *, snapshot=False, age=CURRENT, **more):
    """A message with flags. `total` is all the flags after it, and makes it the last part."""
    entries = (
        b'["%b","%b",%b]' % (s.encode(), k.encode(), d or b"null") for (s, k), d in changes.items()
    )
    flags = {"snapshot": snapshot, "entries": b"[%b]" % b",".join(entries)}
    if total is not None:
        flags["digest"] = digest_of(total)
    return pb.FromParent(revision=revision, flags=flags, age=age, **more)


def whole(flags, revision=1, **more):
    return part(revision, flags, flags, snapshot=True, **more)


FIRST, WRONG, FRESH = encoded(first=flag()), encoded(wrong=flag()), encoded(fresh=flag())


@pytest.fixture
def parent(backend):
    backend.relay_v1, backend.opening = True, [whole(FIRST)]
    return backend


async def test_a_stream_opens_with_everything_and_goes_on_with_what_changed(
    nodes, flag_file, connect
):
    write_flags(flag_file, [in_set("a", key="k"), in_set("b", key="k")])
    node = await nodes.start(flag_file, name="origin", context={"zone": "eu"})
    async with child_of(node, connect) as child:
        first = await child.next()
        assert first.flags.snapshot and set(child.flags) == {("a", "k"), ("b", "k")}
        assert first.flags.digest.hex() == (await node.health())["digest"]
        assert first.age == pb.Age(**CURRENT)
        assert (json.loads(first.context), json.loads(first.clients)) == ({"zone": "eu"}, [])
        assert first.lineage == pb.Lineage(
            name="origin",
            path=[node.state.id],
            sources=[hashlib.sha256(bytes(flag_file)).digest()[:16]],
            sources_complete=True,
        )

        write_flags(flag_file, [in_set("b", key="k")])
        second = await child.next()
        assert [field.name for field, _ in second.ListFields()] == ["revision", "flags", "age"]
        assert (second.flags.snapshot, second.flags.entries) == (False, b'[["a","k",null]]')

        flag_file.unlink()
        third = await child.next()
        assert third.age.HasField("age_secs") and not third.HasField("flags")


async def test_a_large_snapshot_comes_in_parts_under_1_mib(nodes, flag_file):
    write_flags(flag_file, {str(n): flag(targeting="x" * 10_000) for n in range(300)})
    async with child_of(await nodes.start(flag_file)) as child:
        first, *rest = await child.update()
        assert first.snapshot and len(rest) >= 3 and not any(each.snapshot for each in rest)
        assert len(child.flags) == 300


async def test_a_child_with_the_current_digest_gets_no_flags_again(nodes, flag_file):
    node = await nodes.start(flag_file)
    async with child_of(node, digest=b"some other flags") as first:
        [snapshot] = await first.update()
        assert snapshot.snapshot
    async with child_of(node, digest=snapshot.digest) as second:
        second.flags = first.flags
        message = await second.next()
        assert message.flags == pb.Flags(entries=b"[]", digest=snapshot.digest)
        assert message.HasField("lineage") and message.HasField("age") and message.context


async def test_a_parent_with_no_flags_yet_sends_all_else_and_answers_heartbeats(nodes, backend):
    backend.opening = []
    async with child_of(await nodes.start(backend)) as child:
        first = await child.next()
        assert first.lineage.path and not first.HasField("flags") and not first.HasField("age")
        child.call.send(pb.FromChild(heartbeat=True))
        assert await child.next() == pb.FromParent(revision=2, heartbeats=1)
        await backend.until_streams()
        await backend.publish({"f": flag()})
        assert (await child.update())[0].snapshot
        child.call.send(pb.FromChild(heartbeat=True))
        assert (await child.next()).age.live


async def test_reports_tell_the_origin_who_is_below_and_what_they_have_applied(nodes, flag_file):
    origin = await nodes.start(flag_file)
    relay = await nodes.start(origin, name="relay")
    async with child_of(relay, name="edge") as edge:

        def seen():
            return [
                (
                    child.report.name,
                    child.synced,
                    [(c.name, c.synced) for c in child.report.children],
                )
                for child in origin.state.fleet.children
            ]

        await edge.update()
        edge.call.send(pb.FromChild(applied_revision=edge.revision, report=b'{"newer":1}'))
        await eventually(lambda: seen() == [("relay", True, [("edge", True)])])
        write_flags(flag_file, {})
        await eventually(lambda: seen() == [("relay", True, [("edge", False)])])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([pb.FromChild(heartbeat=True)], "must be its hello"),
        ([pb.FromChild(hello={"selector": "bogus=1"})], "unknown selector filter"),
        ([pb.FromChild(hello={}), b"\x0a\x09"], "cut short"),
        ([pb.FromChild(hello={}), pb.FromChild(report=b"[" * 100_000)], "unreadable"),
        ([pb.FromChild(hello={}), pb.FromChild(usage=b"{")], "unreadable"),
    ],
    ids=itertools.count(),
)
async def test_a_child_that_breaks_the_protocol_is_told_how(nodes, flag_file, messages, cause):
    async with Grpcio(await nodes.start(flag_file)) as client:
        with refused("INVALID_ARGUMENT", cause):
            async with client.call(SUBSCRIBE, *messages) as call:
                raise await call.ended()


async def test_no_damaged_message_from_a_child_is_a_fault_of_ours(nodes, flag_file):
    node = await nodes.start(flag_file)
    sample = pb.FromChild(
        hello={"node_id": "id", "name": "é", "selector": "flagSetId="},
        applied_revision=1,
        report=b'{"subscribers":1,"children":[{"name":"a","synced":true}]}',
        usage=b'{"sender":"s","number":1,"entries":[[["","checkout","on","STATIC"],2,0.5]]}',
    ).SerializeToString()
    codes = set()
    async with Grpcio(node) as client:
        for data in damaged(sample, 200):
            async with client.call(SUBSCRIBE, data, data, b"\xff") as call:
                codes.add((await call.ended()).code)
    assert codes == {"INVALID_ARGUMENT"}
    await node.until_health(subscribers=0)


async def test_over_websocket_it_is_the_same_but_not_for_a_foreign_page(nodes, flag_file):
    node = await nodes.start(flag_file)
    url = f"ws://127.0.0.1:{node.port}/v1/sync"
    async with trio_websocket.open_websocket_url(
        url, extra_headers=[(b"Origin", node.url.encode())]
    ) as socket:
        await socket.send_message(pb.FromChild(hello={}).SerializeToString())
        async with child_of(node) as child:
            assert pb.FromParent.FromString(await socket.get_message()) == await child.next()
    upgrade = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    response = await node.get("/v1/sync", headers=upgrade | {"Origin": "https://example.com"})
    assert response.status_code == 403


async def test_an_update_applies_only_when_it_is_whole(nodes, parent):
    node = await nodes.start(parent)
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.until({"first": "on"})
        await parent.send(part(2, WRONG, snapshot=True))
        await parent.send(part(3, FRESH, snapshot=True), part(4, FIRST, FRESH | FIRST))
        await stream.next()
        assert defaults(stream.document) == {"fresh": "on", "first": "on"}


async def test_a_link_that_dies_halfway_through_a_snapshot_changes_nothing(nodes, parent):
    node = await nodes.start(parent)
    await node.until_ready()
    await parent.send(part(2, WRONG, snapshot=True), pb.FromParent(revision=3, context=b'{"a":1}'))
    async with Grpcio(node) as client:
        await eventually(client.get_metadata)
    await parent.stop()
    await node.until_health(state="stream_lost")
    await node.until_serving({"first": "on"})


async def test_what_a_later_release_adds_is_ignored_and_still_digested(nodes, parent):
    flags = encoded(f=flag(newer=[1]))
    parent.opening = [whole(flags).SerializeToString() + b"\xfa\x01\x03new"]
    node = await nodes.start(parent)
    await node.until_serving({"f": "on"})
    await parent.send(part(2, FRESH, flags | FRESH))
    await node.until_serving({"f": "on", "fresh": "on"})
    assert len(parent.calls_to("Subscribe")) == 1


async def test_a_bad_flag_from_a_parent_keeps_its_last_good_version(nodes, parent):
    node = await nodes.start(parent)
    await node.until_ready()
    flags = encoded(first=flag("onn")) | FRESH
    await parent.send(part(2, flags, flags))
    await node.until_serving({"first": "on", "fresh": "on"})
    assert "flag 'first'" in (await node.health())["sources"][0]["last_error"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([part(2, WRONG, WRONG)], "digest"),
        ([part(2, {}, {})], "digest"),
        ([whole(WRONG, 3)], "gap"),
        ([pb.FromParent(revision=2, flags={"entries": b'[["a"]]'})], "unreadable"),
        ([whole({("", "wrong"): json.dumps(in_set("a")).encode()}, 2)], "unreadable"),
        ([whole(WRONG, 2, age={"age_secs": -1})], "unreadable"),
        ([whole(WRONG, 2, age={"age_secs": 1e300})], "unreadable"),
        ([whole(WRONG, 2, age={"proof_secs": math.nan})], "unreadable"),
        ([whole(WRONG, 2, context=b"[]")], "unreadable"),
        ([whole(WRONG, 2, context=b'{"n":1%b}' % (b"0" * 400))], "unreadable"),
        ([whole(WRONG, 2, clients=b"{")], "unreadable"),
        ([whole(WRONG, 2, overrides=b"{")], "unreadable"),
        ([part(n, WRONG) for n in range(2, 200)], "unreadable"),
        ([part(n, {("", "x"): None}) for n in range(2, 200)], "unreadable"),
        ([part(n, {("", "x"): b"0"}) for n in range(2, 200)], "unreadable"),
    ],
    ids=itertools.count(),
)
async def test_a_child_applies_nothing_doubtful_and_resyncs(nodes, parent, messages, cause):
    node = await nodes.start(parent, max_document_bytes=10_000)
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.next()
        parent.opening = [whole(FRESH)]
        await parent.send(*messages)
        await stream.next()
        assert defaults(stream.document) == {"fresh": "on"}
    await until_metrics(node, {f"relay_resyncs_total{{cause={cause}}}": 1})


async def test_no_damaged_message_from_a_parent_is_a_fault_of_ours(nodes, parent):
    sample = whole(
        FRESH,
        2,
        age={"source": "local", "age_secs": 1, "proof_secs": 1},
        lineage={"name": "p", "path": ["p"], "sources": [b"s"], "fractional": "v3"},
        context=b'{"a":[1.5]}',
        clients=b"[]",
        overrides=b'{"now":1,"overrides":[]}',
    ).SerializeToString()
    variants = damaged(sample, 100)

    def open_with_the_next(call):
        data = next(variants, None)
        parent.opening = [whole(FIRST), data, b"\xff"] if data is not None else [whole(WRONG)]

    parent.refuse = open_with_the_next
    retry = {"initial_secs": 0.001, "max_secs": 0.001}
    node = await nodes.start(parent, retry=retry, local_snapshots=False)
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.until({"wrong": "on"})
    seen = {message.flag_configuration for message in stream.messages}
    assert {re.sub(r'{"flags":{"(\w+)".*', r"\1", each) for each in seen} <= {
        "first",
        "fresh",
        "wrong",
    }
    assert len(seen) <= 3


async def test_a_child_heartbeats_and_reports_what_it_has_applied(nodes, parent):
    await nodes.start(parent, name="edge-1", heartbeat_secs=0.5)
    await parent.until_streams()
    [call] = parent.calls_to("Subscribe")
    assert (call.request.hello.name, call.request.hello.digest) == ("edge-1", b"")
    await eventually(lambda: any(each.heartbeat for each in call.heard))
    report = next(each for each in call.heard if each.report)
    assert (report.applied_revision, json.loads(report.report)["name"]) == (1, "edge-1")


async def test_after_a_cut_a_child_is_sent_flags_only_if_they_differ(nodes, nursery, flag_file):
    flags = {str(n): flag() for n in range(1000)}
    origin = await nodes.start(write_flags(flag_file, flags))
    link = await Forwarder(origin.port).start(nursery)
    edge = await nodes.start(link)
    async with Grpcio(edge) as client, client.sync(deltas=True) as stream:
        await stream.next()
        link.cut()
        await edge.until_health(state="stream_lost")
        before = link.bytes_down
        link.heal()
        await edge.until_health(state="live", flags=1000)
        assert link.bytes_down - before < 2000 < before / 50

        link.cut()
        del flags["7"]
        write_flags(flag_file, flags)
        digest = (await origin.until_health(flags=999))["digest"]
        link.heal()
        assert [op.flag_key for op in (await stream.next()).flag_ops] == ["7"]
        await edge.until_health(flags=999, digest=digest)

    await edge.stop()
    link.cut()
    await (await edge.start()).until_health(state="local", digest=digest)


async def test_a_child_that_shuts_down_sends_its_last_counts(nodes, parent):
    node = await nodes.start(parent)
    await node.request("POST", "/ofrep/v1/evaluate/flags/first", json={"context": {}})
    await node.node.drain(0)
    [call] = parent.calls_to("Subscribe")
    await eventually(lambda: any(b'"first"' in each.usage for each in call.heard))


@pytest.mark.parametrize("length", [1, 2, 3])
async def test_a_loop_is_refused(nodes, flag_file, length):
    ports = [free_port() for _ in range(length)]
    ring = [
        await nodes.start(flag_file, f"grpc://127.0.0.1:{ports[place - 1]}", sync_port=port)
        for place, port in enumerate(ports)
    ]

    async def refused_somewhere():
        assert "would be a loop" in str([(await node.health())["sources"] for node in ring])

    await eventually(refused_somewhere)


async def test_each_side_refuses_a_loop_by_itself(nodes, parent):
    node = await nodes.start(parent)
    await node.until_ready()
    async with child_of(node, node_id=node.state.id) as child:
        with pytest.raises(Ended, match=r"FAILED_PRECONDITION.*loop"):
            await child.next()
    parent.opening = []
    await parent.send(whole(WRONG, 2, lineage={"path": ["other", node.state.id]}))
    health = await node.until_health(state="stream_lost")
    assert "would be a loop" in health["sources"][0]["last_error"]
    await node.until_serving({"first": "on"})
