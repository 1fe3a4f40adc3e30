"""The real flagd above and below a node, and real providers at the end of a chain."""

import json
import re

import pytest

from relay.serve.flags import FlagsEndpoint
from tests.support.flagd import Flagd, python_provider
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpcio
from tests.support.node import js_provider
from tests.support.nodes import eventually, flag, in_set, write_flags

# Each of these, as it stands, makes some provider refuse the whole document.
UNTIDY = {
    "flags": [
        flag("off", key="checkout", state="enabled", description="x", metadata={"tags": ["a"]}),
        flag("off", key="staff", targeting={"if": [{"$ref": "is-staff"}, "on"]}),
        flag("off", key="rollout", targeting={"fractional": [["on", 100.0], ["off", 0.0]]}),
    ],
    "$evaluators": {"is-staff": {"==": [{"var": "office"}, "Zürich"]}},
    "metadata": None,
}


async def three_hops(nodes, flag_file):
    flag_file.write_text(json.dumps(UNTIDY))
    origin = await nodes.start(flag_file, context={"office": "Zürich"})
    return await nodes.start(await nodes.start(origin))


@pytest.mark.parametrize("provider", [python_provider, js_provider])
async def test_a_provider_three_hops_from_a_file_sees_an_edit(nodes, flag_file, provider):
    edge = await three_hops(nodes, flag_file)
    async with provider(edge.port, "in-process") as client:
        await client.until("checkout", True, False)
        assert await client.value("staff", False) is True
        assert await client.value("rollout", False, {"targetingKey": "someone"}) is True
        write_flags(flag_file, {"checkout": flag("on")})
        await client.until("checkout", False, True)


async def test_flagd_follows_a_node_over_grpc(nodes, flag_file):
    edge = await three_hops(nodes, flag_file)
    async with Flagd("--uri", edge.uri) as flagd:
        await flagd.until("staff", True, {"office": "Zürich"})
        write_flags(flag_file, {"checkout": flag("on")})
        await flagd.until("checkout", True)
        assert (await flagd.evaluate("staff"))["errorCode"] == "FLAG_NOT_FOUND"


async def test_flagd_polls_a_node_and_gets_304s_in_the_steady_state(nodes, flag_file, monkeypatch):
    statuses, get = [], FlagsEndpoint._get

    async def recorded(*arguments):
        response = await get(*arguments)
        statuses.append(response.status)
        return response

    monkeypatch.setattr(FlagsEndpoint, "_get", recorded)
    node = await nodes.start(flag_file)
    source = {"uri": f"{node.url}/v1/flags", "provider": "http", "interval": 1}
    async with Flagd(sources=[source]) as flagd:
        await flagd.until("checkout", True)
        await eventually(lambda: len(statuses) >= 3)
        write_flags(flag_file, {"checkout": flag("off")})
        await flagd.until("checkout", False)
        await eventually(lambda: statuses[-1] == 304)
    assert statuses[:3] == [200, 304, 304] and statuses.count(200) == 2


async def test_a_node_below_flagd_answers_each_selector_as_flagd_does(
    nodes, nursery, flag_file, crowd
):
    def publish(shared_in_a):
        items = [in_set("a", shared_in_a, key="shared"), in_set("b", key="shared")]
        items += [in_set("a", key="only-a", targeting={"$ref": "rule"}), flag(None, key="no-set")]
        evaluators = {"rule": {"if": [{"<": [1, 2]}, "off"]}}
        flag_file.write_text(json.dumps({"flags": items, "$evaluators": evaluators}))

    publish("off")
    other = write_flags(flag_file.with_name("other.json"), {"other": in_set("b")})
    selectors = [
        "",
        "flagSetId=a",
        "flagSetId=b",
        "flagSetId=",
        "flagSetId=none",
        f"source={other}",
    ]
    arguments = ["--uri", f"file:{flag_file}", "--uri", f"file:{other}", "-X", "zone=eu"]
    async with Flagd(*arguments) as flagd, Grpcio(flagd) as direct:
        link = await Forwarder(flagd.port).start(nursery)
        relay = await nodes.start(link, heartbeat_secs=2)
        edge = await nodes.start(relay)
        streams = {
            selector: [await crowd.join(node, selector) for node in (relay, edge) * 5]
            for selector in selectors
        }
        for default in ("off", "on"):
            publish(default)  # The edit is to a flag that flagd's own stream hides.
            for stream in streams["flagSetId=a"]:
                await stream.until({"shared": default, "only-a": "on"})
            for selector in selectors:
                assert await edge.document(selector) == json.loads(await direct.fetch(selector))
        assert stream.context == {"zone": "eu"}

        await relay.until_health(subscribers=31, config_age_secs=0)
        active = re.findall(
            r"^\w*sync_active_streams\S* (\d+)", await flagd.metrics(), re.MULTILINE
        )
        assert (link.connections, sum(map(int, active))) == (1, 1)


async def test_a_node_outlasts_flagd_and_follows_it_again(nodes, flag_file):
    async with Flagd("--uri", f"file:{flag_file}") as flagd:
        node = await nodes.start(flagd)
        await node.until_serving({"checkout": "on"})
        flagd.stop()
        await node.until_health(state="stream_lost", ready=True, flags=1)
        write_flags(flag_file, {"search": flag()})
        await flagd.start()
        await node.until_serving({"search": "on"})
        await node.until_health(state="live")
