"""flagd.evaluation, against flagd's own answers and through the real providers' caches."""

from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.json_format import MessageToDict

from relay.serve.evaluation import events
from relay.wire.evaluation import change_events
from tests.evaluation.support import ANN, SAMPLE, valued
from tests.support.flagd import Flagd, python_provider
from tests.support.grpc_clients import Ended, Grpcio, refused
from tests.support.node import js_provider
from tests.support.nodes import eventually, flag, write_flags
from tests.support.schema import compile_messages

PB = {
    version: compile_messages(f"flagd/evaluation/{version}/evaluation.proto")
    for version in ("v1", "v2")
}


def path(version, method):
    return f"/flagd.evaluation.{version}.Service/{method}"


async def resolve(client, version, kind, **request):
    """The response as a dict, or the name of the status that refused it."""
    message = getattr(PB[version], f"Resolve{kind}Request")(**request)
    try:
        reply = await client.unary(path(version, f"Resolve{kind}"), message)
    except Ended as ended:
        return ended.code
    return MessageToDict(getattr(PB[version], f"Resolve{kind}Response").FromString(reply))


async def next_event(call):
    event = MessageToDict(PB["v2"].EventStreamResponse.FromString(await call.receive()))
    changes = event.get("data", {}).get("flags", {})
    return event["type"], {key: change["type"] for key, change in changes.items()}


def greeting(keys):
    change = "configuration_change"
    return [("provider_ready", {}), (change, {}), (change, dict.fromkeys(keys, "update"))]


@pytest.mark.parametrize("version", PB)
async def test_every_call_answers_as_flagd_does(nodes, sample, version):
    node = await nodes.start(sample)
    async with (
        Flagd("--uri", f"file:{sample}") as flagd,
        Grpcio(node) as ours,
        Grpcio(flagd.rpc_port) as theirs,
    ):
        await flagd.until("checkout", True)
        for key in [*SAMPLE, "absent"]:
            for kind in "Boolean", "String", "Int", "Float", "Object":
                call = {"version": version, "kind": kind, "flag_key": key, "context": ANN}
                expected = await resolve(theirs, **call)
                if (version, kind, key) == ("v1", "Object", "disabled"):
                    expected.pop("value", None)  # An empty Struct reads the same as none.
                assert await resolve(ours, **call) == expected, call


async def test_resolve_all(nodes, sample):
    node = await nodes.start(write_flags(sample, SAMPLE | {"huge": valued({"n": 10**400})}))
    async with Grpcio(node) as client:
        reply = await client.unary(
            path("v1", "ResolveAll"), PB["v1"].ResolveAllRequest(context=ANN)
        )
        assert client.headers["fluxgate-config-age"] == "0"
    flags = PB["v1"].ResolveAllResponse.FromString(reply).flags
    assert flags.pop("huge").object_value["n"] == float("inf")
    static = {"reason": "STATIC", "variant": "v", "metadata": {}}
    assert {key: MessageToDict(each) for key, each in flags.items()} == {
        "checkout": static | {"variant": "on", "boolValue": True},
        "staff": {
            "reason": "TARGETING_MATCH",
            "variant": "on",
            "boolValue": True,
            "metadata": {"owner": "web", "tier": 2},
        },
        "disabled": {"reason": "DISABLED", "metadata": {}},
        "broken": {"reason": "ERROR", "metadata": {}},
        "astray": {"reason": "ERROR", "metadata": {}},
        "text": static | {"stringValue": ""},
        "count": static | {"doubleValue": 0},
        "ratio": static | {"doubleValue": 1.5},
        "layout": static | {"objectValue": SAMPLE["layout"]["variants"]["v"]},
    }


async def test_a_broken_request_is_refused(nodes, sample):
    async with Grpcio(await nodes.start(sample)) as client:
        with refused("INVALID_ARGUMENT", "cut short"):
            await client.unary(path("v2", "ResolveBoolean"), b"\x0a\x09check")


@pytest.mark.parametrize("version", PB)
async def test_the_event_stream(nodes, flag_file, version):
    node = await nodes.start(write_flags(flag_file, dict.fromkeys("abc", flag())))
    async with Grpcio(node) as client, client.call(path(version, "EventStream"), b"") as call:
        assert [await next_event(call) for _ in range(3)] == greeting("abc")
        write_flags(flag_file, {"a": flag(), "b": flag("off"), "d": flag()})
        changes = {"b": "update", "c": "delete", "d": "write"}
        assert await next_event(call) == ("configuration_change", changes)

        many = {f"flag-{n}": flag() for n in range(2000)}  # More than a view's log holds.
        write_flags(flag_file, many)
        _, changes = await next_event(call)
        assert (
            changes.items()
            >= (dict.fromkeys("abd", "delete") | dict.fromkeys(many, "write")).items()
        )

        await node.node.drain(0)
        assert (await call.ended()).code == "UNAVAILABLE"


async def test_a_returning_stream_hears_of_all_that_it_may_have_cached(
    nodes, flag_file, monkeypatch
):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECS", 0.05)
    node = await nodes.start(write_flags(flag_file, dict.fromkeys("ab", flag())))
    async with Grpcio(node) as client:
        async with client.call(path("v2", "EventStream"), b"") as call:
            assert [await next_event(call) for _ in range(4)] == [
                *greeting("ab"),
                ("keep_alive", {}),
            ]
        await node.until_health(subscribers=0)
        write_flags(flag_file, {"b": flag("off")})
        await node.until_serving({"b": "off"})
        async with client.call(path("v2", "EventStream"), b"") as call:
            deleted = "configuration_change", {"a": "delete"}
            assert [await next_event(call) for _ in range(4)] == [*greeting("b"), deleted]


def test_many_keys_go_in_several_events():
    keys = {f"{n:0500}": "update" for n in range(10_000)}
    parts = change_events(keys)
    assert max(map(len, parts)) < 2 << 20 < sum(map(len, parts))
    events = map(PB["v2"].EventStreamResponse.FromString, parts)
    assert sorted(key for event in events for key in event.data["flags"]) == list(keys)


async def test_the_python_provider_sees_a_change_made_while_the_node_was_down(nodes, flag_file):
    node = await nodes.start(flag_file)
    async with python_provider(node, "rpc", retry_grace_period=600) as app:
        await until_cached(app, "checkout")
        await node.stop()
        write_flags(flag_file, {"checkout": flag("off")})
        await node.start()
        await app.until("checkout", True, False)


async def until_cached(app, key):
    async def cached():
        details = await app.details(key, False)
        return (details["reason"] if isinstance(details, dict) else details.reason) == "CACHED"

    await eventually(cached)


async def test_the_python_provider_sees_a_change_through_its_cache(nodes, sample):
    node = await nodes.start(sample)
    async with python_provider(node, "rpc") as app:
        await until_cached(app, "checkout")
        assert await app.value("staff", False, ANN) is True
        assert await app.value("layout", {}) == SAMPLE["layout"]["variants"]["v"]
        assert await app.value("no-default", True) is True
        assert (await app.details("text", 1)).error_code == "TYPE_MISMATCH"
        write_flags(sample, SAMPLE | {"checkout": flag("off"), "uncached": flag()})
        await app.until("checkout", True, False)


async def test_the_javascript_provider_sees_a_change_through_its_cache(nodes, sample):
    node = await nodes.start(sample)
    async with js_provider(node.port, "rpc") as app:
        await until_cached(app, "checkout")
        assert await app.value("staff", False, ANN) is True
        assert await app.value("ratio", 0) == 1.5
        assert await app.value("disabled", True) is True
        assert (await app.details("broken", False))["errorCode"] == "PARSE_ERROR"
        write_flags(sample, SAMPLE | {"checkout": flag("off")})
        await app.until("checkout", True, False)


async def test_the_javascript_provider_sees_a_change_to_a_key_that_another_set_hides(
    nodes, write_sets
):
    node = await nodes.start(write_sets(pay_banner="off"))
    async with js_provider(node.port, "rpc", selector="flagSetId=pay") as app:
        await app.until("banner", True, False)
        await until_cached(app, "banner")
        write_sets(pay_banner="on")
        await app.until("banner", False, True)


async def test_an_override_and_its_expiry_reach_a_cache_too(nodes, write_sets):
    node = await nodes.start(write_sets(pay_banner="on"))
    node.key = (node.state_dir / "operator.key").read_text().strip()
    async with js_provider(node.port, "rpc", selector="flagSetId=pay") as app:
        await app.until("banner", False, True)
        kill = {"id": "banner", "flagSetId": "pay", "rules": [{"value": False}]}
        assert (await node.request("PUT", "/flags/v1/data/banner", json=kill)).status_code == 200
        await app.until("banner", True, False)
        kill["expiresAt"] = (datetime.now(UTC) + timedelta(seconds=2)).isoformat()
        assert (await node.request("PUT", "/flags/v1/data/banner", json=kill)).status_code == 200
        await app.until("banner", False, True)
