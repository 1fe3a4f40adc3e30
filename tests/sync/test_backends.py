"""flagd.sync.v1 as a client, of a grpclib server that does as it is told."""

import itertools
import json

import pytest
from grpclib import Status

from tests.support.backend import delete, delta, snapshot, upsert
from tests.support.grpc_clients import Grpcio
from tests.support.metrics import until_metrics
from tests.support.nodes import defaults, eventually, flag, in_set
from tests.support.schema import pb

ON, OFF = flag("on"), flag("off")


@pytest.fixture
async def node(nodes, backend):
    node = await nodes.start(backend)
    await node.until_serving({"checkout": "on"})
    return node


async def last_error(node):
    return (await node.health())["sources"][0]["last_error"]


@pytest.mark.parametrize("options", [{}, {"supports_deltas": False}])
async def test_it_opts_in_to_deltas_unless_told_not_to(nodes, backend, options):
    await nodes.start({"uri": backend.uri, "selector": "flagSetId=a", **options}, name="eu-1")
    await backend.until_streams()
    [call] = backend.calls_to()
    assert call.request == pb.SyncFlagsRequest(
        provider_id="eu-1", selector="flagSetId=a", supports_deltas=not options
    )
    assert call.metadata["flagd-selector"] == "flagSetId=a"


async def test_a_batch_is_applied_as_one_update(node, backend):
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.next()
        ops = [upsert(str(n), ON) for n in range(2000)]  # Enough for the reader to pause.
        ops += [delete("0"), delete("checkout"), delete("never there"), upsert("1", OFF)]
        await backend.send(delta(*ops, revision=2))
        await stream.next()
        assert defaults(stream.document) == {str(n): "on" for n in range(2, 2000)} | {"1": "off"}
    assert len(backend.calls_to()) == 1


async def test_an_op_names_its_flag_by_set_and_key(node, backend):
    await backend.send(delta(upsert("checkout", OFF, "a"), upsert("checkout", ON, "b"), revision=2))
    await node.until_serving({"checkout": "off"}, "flagSetId=a")
    await backend.send(delta(delete("checkout", "b"), revision=3))
    await node.until_serving({"checkout": "off"})
    await node.until_serving({"checkout": "on"}, "flagSetId=")


async def test_a_delta_takes_refs_and_metadata_from_the_last_snapshot(node, backend):
    preamble = {"$evaluators": {"rule": {"var": "x"}}, "metadata": {"flagSetId": "a", "v": 1}}
    await backend.publish({"old": ON}, revision=2, **preamble)
    new = flag(targeting={"$ref": "rule"})
    await backend.send(delta(upsert("new", new), delete("old"), revision=3))
    await node.until_serving({"new": "on"})
    served = (await node.document("flagSetId=a"))["flags"]["new"]
    assert (served["targeting"], served["metadata"]) == ({"var": "x"}, preamble["metadata"])


async def test_a_server_that_does_not_count_is_not_held_to_revisions(node, backend):
    await backend.send(snapshot({"a": ON}, revision=0), delta(upsert("b", ON), revision=9))
    await node.until_serving({"a": "on", "b": "on"})
    assert len(backend.calls_to()) == 1


WRONG = upsert("wrong", ON)
BOTH = pb.SyncFlagsResponse(flag_configuration='{"flags":{}}', is_delta=True, flag_ops=[WRONG])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([delta(WRONG, revision=3)], "gap"),
        ([delta(WRONG, revision=1)], "gap"),
        ([snapshot({"wrong": ON}, revision=3)], "gap"),
        ([delta(WRONG, upsert("cut", '{"state":'), revision=2)], "unreadable"),
        ([delta(WRONG, upsert("none", ""), revision=2)], "unreadable"),
        ([snapshot("{}", revision=2), delta(WRONG, revision=3)], "unreadable"),
        ([BOTH], "unreadable"),
        ([b"\x0a\x7fcut short"], "unreadable"),
    ],
    ids=itertools.count(),
)
async def test_after_a_gap_or_an_unreadable_batch_it_reconnects_for_a_snapshot(
    node, backend, messages, cause
):
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.next()
        backend.opening = [snapshot({"fresh": ON}, revision=1)]
        await backend.send(*messages)
        await stream.next()
        assert defaults(stream.document) == {"fresh": "on"}
    await until_metrics(node, {f"relay_resyncs_total{{cause={cause}}}": 1})
    await eventually(lambda: backend.open_streams == 1)


@pytest.mark.parametrize("op", [0, 99])
async def test_an_unknown_op_is_skipped_and_then_it_reconnects(node, backend, op):
    backend.opening = []
    unknown = pb.FlagOp(op=op, flag_key="checkout", flag_json=json.dumps(OFF))
    await backend.send(delta(unknown, upsert("known", ON), revision=2))
    await backend.until_streams(2)
    await node.until_serving({"checkout": "on", "known": "on"})
    assert (await node.health())["config_age_secs"] > 0


async def test_a_delta_is_no_way_to_start_a_stream(nodes, backend):
    backend.opening = [delta(WRONG, revision=1)]
    node = await nodes.start(backend)
    await eventually(lambda: len(backend.calls_to()) > 1)
    assert "no good snapshot" in await last_error(node)
    await node.until_health(ready=False, flags=0)


@pytest.mark.parametrize("as_delta", [False, True])
async def test_a_bad_flag_keeps_its_last_good_version_while_the_rest_apply(node, backend, as_delta):
    def update(revision, **flags):
        ops = (upsert(key, each) for key, each in flags.items())
        return delta(*ops, revision=revision) if as_delta else snapshot(flags, revision=revision)

    await backend.send(update(2, checkout=flag("onn"), search=ON))
    await node.until_serving({"checkout": "on", "search": "on"})
    assert "flag 'checkout': its defaultVariant 'onn'" in await last_error(node)
    assert (await node.health())["config_age_secs"] > 0

    await backend.send(update(3, checkout=OFF, search=ON))
    await node.until_serving({"checkout": "off", "search": "on"})
    await node.until_health(config_age_secs=0)
    assert await last_error(node) is None and len(backend.calls_to()) == 1


@pytest.mark.parametrize("text", ["", "{}", "[", '{"flags":null}'])
async def test_an_unreadable_snapshot_is_refused_and_the_stream_stays(node, backend, text):
    await backend.send(snapshot(text, revision=2))
    assert (await node.until_health(state="stream_lost", flags=1))["config_age_secs"] > 0
    assert "refused" in await last_error(node)
    await backend.send(snapshot({"checkout": OFF}, revision=3))
    await node.until_serving({"checkout": "off"})
    await node.until_health(state="live", config_age_secs=0)


@pytest.mark.parametrize("batches", [1, 20])
async def test_deltas_cannot_grow_the_flags_past_the_limit(nodes, backend, batches):
    backend.opening = [snapshot({"f": ON}, **{"$evaluators": {"big": "x" * 1000}})]
    node = await nodes.start(backend, max_document_bytes=10_000, retry={"initial_secs": 60})
    await node.until_ready()
    ops = [upsert(str(n), flag(targeting={"$ref": "big"})) for n in range(20)]
    await backend.send(*(delta(*ops[n::batches]) for n in range(batches)))
    health = await node.until_health(state="stream_lost")
    assert "limit of 10000 bytes" in await last_error(node)
    assert health["flags"] == (1 if batches == 1 else 9)


async def test_incremental_updates_replace_only_the_sets_that_they_name(nodes, backend):
    await backend.publish({"a1": in_set("a"), "a2": in_set("a"), "b": in_set("b")})
    node = await nodes.start({"uri": backend.uri, "incremental_updates": True})
    await node.until_ready()
    await backend.publish({"a1": in_set("a", "off")})
    await node.until_serving({"a1": "off", "b": "on"})
    await backend.publish({}, metadata={"flagSetId": "b"})
    await node.until_serving({"a1": "off"})


def by_set(**documents):
    return lambda selector: json.dumps({"flags": documents.get(selector.partition("=")[2], {})})


async def test_flags_that_the_stream_hides_are_fetched_in_the_same_update(nodes, backend):
    await backend.publish({"k": in_set("c"), "j": in_set("b")})
    backend.fetch = by_set(
        a={"k": in_set("a", "off")},
        b={"k": in_set("b", "off"), "j": in_set("b")},
        c={"k": in_set("c")},
    )
    node = await nodes.start({"uri": backend.uri, "flag_sets": ["a"]})
    async with Grpcio(node) as client, client.sync("flagSetId=b") as stream:
        await stream.next()
        assert defaults(stream.document) == {"k": "off", "j": "on"}
    await node.until_serving({"k": "off"}, "flagSetId=a")


@pytest.mark.parametrize("answer", [Status.UNIMPLEMENTED, "the same whatever the selector"])
async def test_a_backend_that_cannot_fetch_by_set_is_not_asked_again(nodes, backend, answer):
    flags = {str(n): in_set(str(n)) for n in range(100)}
    await backend.publish(flags)
    backend.fetch = lambda _: answer if isinstance(answer, Status) else json.dumps({"flags": flags})
    node = await nodes.start(backend)
    await node.until_health(flags=100)
    asked = len(backend.calls_to("FetchAllFlags"))
    await backend.publish({"k": in_set("a")})
    await node.until_serving({"k": "on"})
    assert 0 < asked == len(backend.calls_to("FetchAllFlags")) <= 16


@pytest.mark.parametrize("answer", [Status.INTERNAL, "{"])
async def test_a_failed_fetch_drops_no_hidden_flag(nodes, backend, answer):
    await backend.publish({"k": in_set("b")})
    backend.fetch = by_set(a={"k": in_set("a")})
    node = await nodes.start({"uri": backend.uri, "flag_sets": ["a"]})
    await node.until_health(flags=2)
    backend.fetch = lambda _: answer
    await backend.publish({"k": in_set("b", "off")})
    await node.until_health(state="stream_lost", flags=2)


@pytest.mark.parametrize("selector", ["flagSetId=a", "app=weather"])
async def test_a_selector_given_as_a_header_is_not_widened(nodes, backend, selector):
    await backend.publish({"k": in_set("a")})
    node = await nodes.start({"uri": backend.uri, "headers": {"Flagd-Selector": selector}})
    await node.until_serving({"k": "on"})
    assert not backend.calls_to("FetchAllFlags")


@pytest.mark.parametrize("status", [Status.OK, Status.UNAVAILABLE])
@pytest.mark.parametrize("snapshots", [0, 1])
async def test_streams_that_end_at_once_are_retried_ever_more_slowly(
    nodes, backend, status, snapshots
):
    node = await nodes.start(backend, retry={"initial_secs": 0.02, "max_secs": 60})
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.next()
        backend.opening = [*backend.opening[:snapshots], status]
        await backend.send(status)
        await eventually(lambda: len(backend.calls_to()) >= 6)
        times = [call.at for call in backend.calls_to()]
        for failures, (earlier, later) in enumerate(itertools.pairwise(times)):
            assert later - earlier >= 0.8 * 0.02 * 2**failures

        await backend.publish({"checkout": OFF})
        await stream.next()  # None of the identical snapshots was sent on.
        assert defaults(stream.document) == {"checkout": "off"}
