"""Source and age along a chain, and the probes that follow them. Never fresher than the truth."""

import math

import pytest
import trio
from grpclib import Status

from relay.upstream.session import until_the_next_beat
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpcio, refused
from tests.support.metrics import scrape
from tests.support.nodes import eventually, flag
from tests.support.schema import HEALTH_CHECK, HEALTH_WATCH, pb

AGE, SOURCE = "fluxgate-config-age", "fluxgate-config-source"


def known_current_at(node):
    """On trio's clock, which nodes in this process share with the test."""
    return node.state.store.freshness.stale_since


async def claims(node):
    """The source and age that each interface gives."""
    full = await node.get("/v1/flags")
    cached = await node.get("/v1/flags", headers={"If-None-Match": full.headers["ETag"]})
    replies = [full.headers, cached.headers]
    async with Grpcio(node) as client, client.sync() as stream:
        replies.append(await stream.headers())
        for ask in (client.fetch, client.get_metadata):
            await ask()
            replies.append(client.headers)
    health, metrics = await node.health(), await scrape(node)
    sources = {reply[SOURCE] for reply in replies} | {health["config_source"]}
    ages = [int(reply[AGE]) for reply in replies]
    return sources, [*ages, health["config_age_secs"], metrics["relay_config_age_seconds"]]


async def test_when_the_origin_stops_the_chain_serves_on_and_ages(nodes, flag_file):
    origin = await nodes.start(flag_file)
    relay = await nodes.start(origin)
    edge = await nodes.start(relay)
    for node in (origin, relay, edge):
        assert await claims(node) == ({"stream"}, [0] * 7)

    stopped_at = trio.current_time()
    await origin.stop()
    await edge.until_health(state="stream_lost", ready=True)
    assert known_current_at(edge) <= known_current_at(relay) + 0.5  # Less the time in transit.
    await trio.sleep(1.5)
    for node in (relay, edge):
        sources, ages = await claims(node)
        assert sources == {"stream"}
        assert 1.5 <= min(ages) <= max(ages) <= math.ceil(trio.current_time() - stopped_at + 0.1)
        await node.until_serving({"checkout": "on"})

    await origin.start()
    await edge.until_health(state="live")
    assert await claims(edge) == ({"stream"}, [0] * 7)


async def test_a_backends_own_source_and_age_pass_through_and_add_up(nodes, backend):
    backend.headers = {SOURCE: "bootstrap", AGE: "1000"}
    relay = await nodes.start(backend)
    edge = await nodes.start(relay)
    sources, ages = await claims(edge)
    assert sources == {"bootstrap"} and 1000 <= min(ages) <= max(ages) < 1060

    inherited = known_current_at(edge)
    await relay.stop()
    await eventually(lambda: edge.state.store.sources[0].connected_to is None)
    assert known_current_at(edge) == inherited
    await edge.until_health(state="bootstrap")


@pytest.mark.parametrize("has_metadata", [True, False])
async def test_get_metadata_is_proof_of_life_and_brings_new_headers(nodes, backend, has_metadata):
    if not has_metadata:
        backend.refuse = lambda call: Status.UNIMPLEMENTED if call.method == "GetMetadata" else None
    node = await nodes.start(backend, heartbeat_secs=0.5)
    await eventually(lambda: len(backend.calls_to("GetMetadata")) >= 2)
    await node.until_health(state="live", config_age_secs=0)
    assert len(backend.calls_to()) == 1
    if has_metadata:
        backend.headers = {SOURCE: "local", AGE: "50"}
        assert (await node.until_health(config_source="local"))["config_age_secs"] >= 50
        backend.headers = {SOURCE: "stream", AGE: "0"}
        await node.until_health(state="live", config_age_secs=0)


@pytest.mark.parametrize("upstream", ["backend", "grpc", "ws"])
async def test_a_silent_link_is_noticed_and_ages_from_its_last_proof(
    nodes, nursery, backend, flag_file, upstream
):
    top = backend if upstream == "backend" else await nodes.start(flag_file)
    link = await Forwarder(top.port).start(nursery)
    scheme = "ws" if upstream == "ws" else "grpc"
    relay = await nodes.start(f"{scheme}://127.0.0.1:{link.port}", heartbeat_secs=0.5)
    edge = await nodes.start(relay)
    await edge.until_health(state="live")
    await trio.sleep(1.2)  # The first proof is not the one to count from.

    link.freeze()
    frozen_at = trio.current_time()
    await edge.until_health(state="stream_lost")
    assert "no answer to a heartbeat" in (await relay.health())["sources"][0]["last_error"]
    assert frozen_at - 1.1 < known_current_at(relay) < frozen_at + 0.25
    assert known_current_at(edge) < frozen_at + 0.25

    link.heal()
    await edge.until_health(state="live", config_age_secs=0)


async def test_silence_counts_from_the_last_proof_of_the_whole_chain(nodes, nursery, backend):
    relay = await nodes.start(backend, heartbeat_secs=300)
    await relay.until_ready()
    proven_by = trio.current_time()
    link = await Forwarder(relay.port).start(nursery)
    edge = await nodes.start(link, heartbeat_secs=0.5)
    await edge.until_ready()
    await trio.sleep(1.2)  # The relay answers heartbeats, but has had no word from its backend.
    link.freeze()
    await edge.until_health(state="stream_lost")
    assert known_current_at(edge) < proven_by + 0.25


async def test_with_several_sources_it_is_ready_with_all_and_as_old_as_the_oldest(
    nodes, backend, flag_file
):
    backend.opening, backend.headers = [], {SOURCE: "local", AGE: "70"}
    node = await nodes.start(flag_file, backend)
    await backend.until_streams()
    health = await node.until_health(ready=False, state="starting", digest=None)
    assert [source["state"] for source in health["sources"]] == ["live", "starting"]
    await backend.publish({"search": flag()})
    health = await node.until_health(ready=True, config_source="local", flags=2)
    assert health["config_age_secs"] >= 70 and health["sources"][0]["config_age_secs"] == 0


async def test_readiness_follows_ready_max_age_on_every_probe(nodes, backend, connect):
    node = await nodes.start(backend, ready_max_age_secs=0.3)
    await node.until_ready()
    async with connect(node) as client, client.call(HEALTH_WATCH, b"") as watch:

        async def probes():
            watched = pb.HealthCheckResponse.FromString(await watch.receive())
            assert await client.unary(HEALTH_CHECK) == watched.SerializeToString()
            paths = ("/healthz", "/readyz", "/health", "/v1/flags")
            return watched.status, [(await node.get(path)).status_code for path in paths]

        serving = pb.HealthCheckResponse.SERVING, [200] * 4
        assert await probes() == serving
        await backend.stop()
        assert await probes() == (pb.HealthCheckResponse.NOT_SERVING, [200, 503, 503, 200])
        await node.until_health(state="too_old")
        await backend.start()
        assert await probes() == serving


async def test_grpc_health_knows_its_services(nodes, flag_file, connect):
    ours, other = (pb.HealthCheckRequest(service=name) for name in ("relay.v1.Relay", "other"))
    async with connect(await nodes.start(flag_file)) as client:
        assert await client.unary(HEALTH_CHECK, ours) == b"\x08\x01"
        with refused("NOT_FOUND"):
            await client.unary(HEALTH_CHECK, other)
        async with client.call(HEALTH_WATCH, other) as watch:
            assert await watch.receive() == b"\x08\x03"


async def test_the_detail_names_each_nodes_role(nodes, flag_file):
    origin = await nodes.start(flag_file, name="top")
    relay = await nodes.start(origin)
    await relay.until_health(role="edge", ready=True)
    edge = await nodes.start(relay)
    same = {
        "state": "live",
        "flags": 1,
        "overrides": 0,
        "digest": (await origin.health())["digest"],
    }
    await edge.until_health(role="edge", subscribers=0, **same)
    await relay.until_health(role="relay", subscribers=1, **same)
    await origin.until_health(role="origin", subscribers=1, name="top", **same)


@pytest.mark.parametrize("now", [100.0, 100.25, 100.75])
def test_heartbeats_fall_on_the_second_and_are_never_late(now):
    assert now + until_the_next_beat(30, now) == 130
    assert until_the_next_beat(0.4, now) == 0.4
