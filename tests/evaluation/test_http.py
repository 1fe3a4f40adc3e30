"""OFREP, its event stream and POST /evaluate, as their callers see them."""

import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider

from relay.config.errors import BadSetting
from relay.serve.evaluation import sse
from relay.serve.evaluation.cors import Cors
from tests.evaluation.support import (
    ANN,
    FLAGS,
    SAMPLE,
    client,
    evaluate,
    refetch_events,
    valued,
    values,
)
from tests.support.flagd import Flagd, Provider
from tests.support.nodes import eventually, flag, free_port, write_flags

TEAMS = {"pay": {"flag_sets": ["pay"]}, "web": {"flag_sets": ["web"]}}


async def test_each_kind_of_answer_is_flagds(nodes, sample):
    node = await nodes.start(sample)
    async with Flagd("--uri", f"file:{sample}") as flagd:
        await flagd.until("checkout", True)
        for key in SAMPLE:
            for context in ANN, {}:
                ours = (await evaluate(node, key, context)).json()
                theirs = await flagd.evaluate(key, context)
                if "errorCode" in theirs:
                    theirs["errorDetails"] = ours["errorDetails"]
                else:
                    theirs.setdefault("variant", "")
                assert ours == theirs


async def test_the_python_provider(nodes, sample):
    node = await nodes.start(sample, clients=[client("app")])
    provider = OFREPProvider(node.url, headers_factory=lambda: {"X-API-Key": "app-key"})
    provider.session.trust_env = False
    api.set_provider_and_wait(provider, "ofrep")
    app = Provider(api.get_client("ofrep"))
    for key, default, context, expected in [
        ("staff", False, ANN, (True, "TARGETING_MATCH", None)),
        ("staff", True, None, (False, "DEFAULT", None)),
        ("count", 7, None, (0, "STATIC", None)),
        ("ratio", 7.0, None, (1.5, "STATIC", None)),
        ("disabled", True, None, (True, "DISABLED", None)),
        ("no-default", True, None, (True, "DEFAULT", None)),
        ("broken", False, None, (False, "ERROR", "PARSE_ERROR")),
        ("absent", False, None, (False, "ERROR", "FLAG_NOT_FOUND")),
    ]:
        details = await app.details(key, default, context)
        assert (details.value, details.reason, details.error_code) == expected, details
    provider.session.close()


async def test_the_etag_follows_the_callers_own_answers(nodes, sample):
    node, replica = await nodes.start(sample), await nodes.start(sample)
    held = {"If-None-Match": (await evaluate(node, "", ANN)).headers["ETag"]}
    same = await evaluate(replica, "", ANN | {"targetingKey": "bob"}, headers=held)
    assert (same.status_code, same.content) == (304, b"")
    assert (same.headers["FluxGate-Config-Source"], same.headers["FluxGate-Config-Age"]) == (
        "stream",
        "0",
    )
    assert same.headers["Cache-Control"] == "private, no-cache"
    assert (await evaluate(node, "", {"email": "x@y.example"}, headers=held)).status_code == 200

    write_flags(sample, SAMPLE | {"staff": SAMPLE["staff"] | {"defaultVariant": "on"}})

    async def strangers_are_in():
        return (await values(node))["staff"]

    await eventually(strangers_are_in)
    assert (await evaluate(node, "", ANN, headers=held)).status_code == 304


async def test_selectors_and_teams(nodes, write_sets):
    clients = [client("all"), client("site", team="web")]
    node = await nodes.start(write_sets(), teams=TEAMS, clients=clients)
    pay = {"Flagd-Selector": "flagSetId=pay"}
    assert await values(node, key="all-key") == {"banner": True, "refund": True}
    assert await values(node, key="all-key", headers=pay) == {"banner": False, "refund": True}
    assert (await evaluate(node, key="all-key", headers=pay)).json()["metadata"] == {
        "flagSetId": "pay"
    }
    assert await values(node, key="site-key") == {"banner": True}
    assert await values(node, key="site-key", headers=pay) == {}
    assert (await evaluate(node, "refund", key="site-key")).status_code == 404
    assert (await evaluate(node, "banner")).status_code == 401


async def test_a_key_may_hold_any_character(nodes, flag_file):
    node = await nodes.start(write_flags(flag_file, {"a/b ü?": valued(1)}))
    assert (await evaluate(node, "a%2Fb%20%C3%BC%3F")).json()["value"] == 1
    assert (await evaluate(node, "%FF")).status_code == 404
    assert len((await node.request("POST", f"{FLAGS}/")).json()["flags"]) == 1


async def test_children_take_the_context_and_hash_version_from_above(nodes, flag_file):
    rollout = {"fractional": ["fractional-flagjack", ["a"], ["b"], ["c"], ["d"]]}
    variants = {name: name for name in "abcd"}
    flags = {
        "rollout": flag("a", variants=variants, targeting=rollout),
        "region": flag("a", variants=variants, targeting={"var": "region"}),
    }
    origin = await nodes.start(write_flags(flag_file, flags), context={"region": "b"})
    edge = await (await nodes.start(origin)).until_ready()
    assert await values(edge, {"region": "d"}) == {"rollout": "c", "region": "b"}

    async with refetch_events(edge, await evaluate(edge)) as next_event:
        before = await next_event()
        await origin.stop()
        await origin.start(fractional="v3", context={"region": "c"})
        while await next_event() == before:
            pass
    assert await values(edge, {"region": "d"}) == {"rollout": "b", "region": "c"}


def nested(levels):
    return '{"flagKey":"checkout","context":{"a":' + "[" * (levels - 2) + "]" * (levels - 2) + "}}"


@pytest.mark.parametrize("path", [FLAGS, f"{FLAGS}/checkout", "/evaluate"])
async def test_a_bad_request_is_told_its_fault(nodes, flag_file, path):
    node = await nodes.start(flag_file)
    assert (await node.request("POST", path, content=nested(100))).status_code == 200
    for body, status, cause in [
        ('{"context":', 400, "truncated"),
        ("[]", 400, "Expected `object`"),
        ('{"flagKey":"checkout","context":"ann"}', 400, "$.context"),
        ('{"flagKey":"checkout","context":{"n":1e999}}', 400, "out of range"),
        (b'{"flagKey":"checkout","context":{"a":"\xff"}}', 400, "not valid"),
        (nested(101), 400, "nested more than 100"),
        (nested(400_000), 400, "nested more than 100"),
        (" " * (2**20 + 1), 413, "over 1048576 bytes"),
    ]:
        response = await node.request("POST", path, content=body)
        assert (response.status_code, response.json()["errorCode"]) == (status, "INVALID_CONTEXT")
        assert cause in response.json()["errorDetails"]


async def test_a_node_with_no_flags_gives_no_answers(nodes):
    node = await nodes.start(f"grpc://127.0.0.1:{free_port()}", startup_wait_secs=0)
    for response in await evaluate(node), await evaluate(node, "checkout"):
        assert response.status_code == 503
        assert "no flags yet" in response.json()["errorDetails"]
        assert "FluxGate-Config-Age" not in response.headers


async def test_post_evaluate(nodes, sample):
    rollout = flag("off", targeting={"fractional": [["on", 1]]})
    write_flags(sample, SAMPLE | {"rollout": rollout})
    node = await nodes.start(sample, clients=[client("app"), client("other")])

    async def post(key, context, **more):
        body = {"flagKey": key, "context": context, "client_id": "app", "client_secret": "app-key"}
        response = await node.request("POST", "/evaluate", json=body | more)
        return response.status_code, response.json()

    assert await post("rollout", {"bucketingKey": "ann"}) == (
        200,
        {"flagKey": "rollout", "value": True, "variant": "on", "reason": "TARGETING_MATCH"},
    )
    assert (await post("staff", ANN))[1]["metadata"] == {"owner": "web", "tier": 2}
    assert await post("disabled", {}) == (
        200,
        {"flagKey": "disabled", "value": None, "variant": None, "reason": "DISABLED"},
    )
    for (status, body), expected in [
        (await post("absent", {}), (404, "FLAG_NOT_FOUND")),
        (await post("broken", {}), (400, "PARSE_ERROR")),
        (await post("rollout", {"bucketingKey": 7}), (400, "INVALID_CONTEXT")),
        (await post("rollout", {}, client_secret="wrong"), (401, "GENERAL")),
        (await post("rollout", {}, client_id="other"), (401, "GENERAL")),
    ]:
        assert (status, body["errorCode"]) == expected


async def test_only_named_origins_may_read(nodes, flag_file):
    page = {"Origin": "https://app.example"}
    asking = page | {"Access-Control-Request-Headers": "authorization,if-none-match"}
    closed = await nodes.start(flag_file)
    assert "Access-Control-Allow-Origin" not in (await evaluate(closed, headers=page)).headers
    assert (await closed.request("OPTIONS", FLAGS, headers=asking)).status_code == 403

    origins = ["https://App.example:443/"]
    node = await nodes.start(flag_file, cors_origins=origins, clients=[client("app", "sdk")])
    preflight = await node.request("OPTIONS", FLAGS, headers=asking)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,if-none-match"
    for key, status in ("app-key", 200), ("", 401):
        response = await evaluate(node, key=key, headers=page)
        assert response.status_code == status
        assert response.headers["Access-Control-Allow-Origin"] == page["Origin"]
    for response in [
        await evaluate(node, key="app-key", headers={"Origin": "https://app.example.org"}),
        await node.get("/v1/flags", key="app-key", headers=page),
    ]:
        assert "Access-Control-Allow-Origin" not in response.headers
    with pytest.raises(BadSetting, match="not an origin"):
        Cors(["app.example"])


async def test_a_stream_tells_only_of_its_own_view(nodes, write_sets, monkeypatch):
    clients = [client("till", team="pay"), client("site", team="web")]
    node = await nodes.start(write_sets(), teams=TEAMS, clients=clients)
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECS", 0.05)
    async with (
        refetch_events(node, await evaluate(node, key="till-key")) as till,
        refetch_events(node, await evaluate(node, key="site-key")) as site,
    ):
        first = await till()
        assert first["type"] == (await site())["type"] == "refetchEvaluation"
        write_sets(refund="off")
        comments = 0
        while (event := await till()) == ": keep-alive":
            comments += 1
        assert event["etag"] != first["etag"]
        assert (await values(node, key="till-key"))["refund"] is False
        assert {await site() for _ in range(comments + 3)} == {": keep-alive"}


async def test_a_ticket_opens_only_the_stream_and_ends_with_its_key(nodes, flag_file):
    origin = await nodes.start(flag_file, clients=[client("app"), client("edge", "edge")])
    secret = flag_file.with_name("secret")
    secret.write_text("edge-key")
    edge = await nodes.start({"uri": origin.uri, "client_secret_file": str(secret)})
    await edge.until_ready()
    bulk = await evaluate(origin, key="app-key")
    uri = bulk.json()["eventStreams"][0]["endpoint"]["requestUri"]
    ticket = uri.partition("ticket=")[2]
    assert "app-key" not in bulk.text and client("app")["key_sha256"] not in bulk.text
    assert (await evaluate(origin, key=ticket)).status_code == 401
    assert (await origin.request("POST", f"{FLAGS}?ticket={ticket}")).status_code == 401
    assert (await edge.get(sse.PATH)).status_code == 401

    async with refetch_events(edge, bulk) as next_event:  # Another node than gave the ticket.
        assert await next_event()
        origin.reconfigure(clients=[client("edge", "edge")])
        assert await next_event() is None
    assert (await edge.get(uri)).status_code == 401
