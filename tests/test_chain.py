"""The main job: an edit at the origin reaches the edge, with its source and age."""

import pytest

from tests.support.nodes import eventually, flag, write_flags


@pytest.mark.parametrize("link", ["grpc://{}", "ws://{}", "http://{}/v1/flags"])
async def test_an_edit_crosses_a_chain_and_an_outage_ages_it(nodes, flag_file, link):
    origin = await nodes.start(flag_file)
    relay = await nodes.start(
        {"uri": link.format(f"127.0.0.1:{origin.port}"), "interval_secs": 0.05}
    )
    edge = await nodes.start(relay)
    await edge.until_serving({"checkout": "on"})

    write_flags(flag_file, {"checkout": flag("off"), "search": flag("on")})
    await edge.until_serving({"checkout": "off", "search": "on"})
    assert await edge.document() == await origin.document()
    await edge.until_health(state="live", role="edge", digest=(await origin.health())["digest"])

    await origin.stop()
    await edge.until_health(state="stream_lost", ready=True, config_source="stream")

    async def two_seconds_old():
        return int((await edge.get("/v1/flags")).headers["FluxGate-Config-Age"]) >= 2

    await eventually(two_seconds_old)

    write_flags(flag_file, {"search": flag("off")})
    await origin.start()
    await edge.until_serving({"search": "off"})
    await edge.until_health(state="live")
