"""Clients and their keys: who is let in, down a chain, and when that ends."""

import signal
import tomllib
from contextlib import AsyncExitStack

import pytest

from relay.config.load import load_settings
from relay.node import new_state
from relay.state.clients import hash_key
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpcio, Grpclib, refused
from tests.support.links import (
    EVERY_FLAG,
    PLAIN,
    STREAMS,
    TEAM_FLAGS,
    TEAMS,
    bearer,
    client,
    key_of,
    source,
    until_error,
    until_status,
    until_well,
)
from tests.support.nodes import eventually, flag, in_set, run_relay, write_flags
from tests.support.schema import SUBSCRIBE, pb

EDGES = [client("relay", "edge"), client("edge", "edge", "payments")]
APP = client("app", team="payments")
PAYMENTS = {"checkout": "on"}


async def status(node, key=None, **options):
    return (await node.get("/v1/flags", key=key, **options)).status_code


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 200),
        ({"teams": TEAMS}, 401),
        ({"clients": [client("app")]}, 401),
        ({"clients": [client("app")], "allow_anonymous": True}, 200),
    ],
)
async def test_reads_are_open_only_where_nothing_says_otherwise(
    nodes, team_file, settings, expected
):
    node = await nodes.start(team_file, **settings)
    assert await status(node) == expected
    for path in "/healthz", "/readyz", "/health/detail", "/metrics":
        assert (await node.get(path)).status_code == 200


@pytest.mark.parametrize(
    ("listen", "closed"), [("::1", False), ("localhost", False), ("0.0.0.0", True), ("::", True)]
)
async def test_only_loopback_is_open_by_default(listen, closed):
    settings = load_settings(command_line={"listen": listen, "sources": [{"uri": "flags.json"}]})
    assert new_state(settings, "id").access.reads_need_a_key == closed


async def test_a_secret_closes_a_node_and_no_reload_opens_one(nodes, team_file):
    origin = await nodes.start(team_file)
    child = await nodes.start(source("grpc", origin, "edge"))
    await child.until_ready()
    child.reconfigure(sources=[source("grpc", origin)])
    assert await status(child) == 401

    origin.reconfigure(clients=[client("app")])
    origin.reconfigure(clients=[])
    response = await origin.get("/v1/flags")
    assert response.status_code == 401 and "--allow-anonymous" in response.text
    assert response.headers["WWW-Authenticate"].startswith("Bearer")


async def test_a_first_client_ends_the_streams_of_those_with_no_key(nodes, team_file):
    node = await nodes.start(team_file)
    async with Grpclib(node) as grpc, grpc.sync() as stream:
        await stream.until(EVERY_FLAG)
        node.reconfigure(clients=[client("app")])
        assert (await stream.ended()).code == "UNAUTHENTICATED"


async def test_each_way_to_present_a_key(nodes, team_file):
    node, key = await nodes.start(team_file, teams=TEAMS, clients=[APP]), key_of("app")
    for headers in bearer("app"), {"authorization": f"bearer  {key}"}, {"x-api-key": key}:
        await node.until_serving(PAYMENTS, headers=headers)
        async with Grpcio(node, metadata=headers) as grpc:
            assert "ranking" not in await grpc.fetch()
    async with Grpcio(node) as grpc:
        async with grpc.sync(provider_id=key) as stream:
            await stream.until(PAYMENTS)
        with refused("UNAUTHENTICATED", "needs a key"):
            await grpc.fetch(provider_id="app")
    assert await status(node, params={"key": key}) == 401


async def test_the_context_is_for_those_with_a_key(nodes, team_file):
    node = await nodes.start(team_file, clients=[client("app")], context={"region": "eu"})
    async with Grpclib(node) as grpc:
        assert await grpc.get_metadata(metadata=bearer("app")) == {"region": "eu"}
        assert await grpc.unary("/flagd.sync.v1.FlagSyncService/GetMetadata") == b"\x12\x00"
        with refused("UNAUTHENTICATED"):
            await grpc.get_metadata(metadata=bearer("nobody"))


async def test_anonymous_callers_get_the_listed_teams_and_no_clients(nodes, team_file):
    clients = [*EDGES, client("finder", team="search")]
    origin = await nodes.start(team_file, teams=TEAMS, clients=clients, allow_anonymous=["search"])
    child = await nodes.start(source("grpc", origin, "relay"), allow_anonymous=["payments"])
    await origin.until_serving({"ranking": "off"})
    await child.until_serving(PAYMENTS)
    assert await status(child, "relay_wrong") == 401
    async with Grpclib(origin) as grpc, grpc.call(SUBSCRIBE, pb.FromChild(hello={})) as call:
        assert pb.FromParent.FromString(await call.receive()).clients in (b"", b"[]")


@pytest.mark.parametrize("scheme", STREAMS)
async def test_a_child_inherits_its_teams_clients_and_no_operator(nodes, team_file, scheme):
    others = [client("finder", team="search"), client("all"), client("boss", "operator")]
    origin = await nodes.start(team_file, teams=TEAMS, clients=[*EDGES, APP, *others])
    relay = await nodes.start(source(scheme, origin, "relay"))
    edge = await nodes.start(source(scheme, relay, "edge"))
    await edge.until_serving(PAYMENTS, key=key_of("app"))
    await relay.until_serving({"ranking": "off"}, key=key_of("finder"))
    await relay.until_serving(EVERY_FLAG, key=key_of("all"))
    assert await status(relay, key_of("boss")) == 401
    for name in "finder", "all", "boss", "relay":
        assert await status(edge, key_of(name)) == 401
    assert (await edge.health())["flags"] == 1


async def test_one_upstreams_clients_and_teams_see_only_its_flags(nodes, team_file, tmp_path):
    origin = await nodes.start(team_file, teams=TEAMS, clients=[*EDGES, APP])
    own = write_flags(tmp_path / "own.json", {"private": in_set("payments")})
    node = await nodes.start(
        source("grpc", origin, "relay"),
        own,
        clients=[client("local", "edge")],
        allow_anonymous=["payments"],
    )
    await node.until_serving(EVERY_FLAG | {"private": "on"}, key=key_of("local"))
    await node.until_serving(EVERY_FLAG, key=key_of("relay"))
    await node.until_serving(PAYMENTS, key=key_of("app"))
    await node.until_serving(PAYMENTS)
    below = await nodes.start(source("grpc", node, "local"))
    await below.until_serving(EVERY_FLAG | {"private": "on"}, key=key_of("local"))
    assert await status(below, key_of("relay")) == 401, "down there it would see both sources"


async def test_a_client_that_every_source_sends_sees_them_all(nodes, team_file):
    origin = await nodes.start(team_file, teams=TEAMS, clients=EDGES)
    node = await nodes.start(
        *(source("grpc", origin, "relay", selector=f"flagSetId={name}") for name in TEAMS)
    )
    await node.until_serving(EVERY_FLAG, key=key_of("relay"))


async def test_a_key_that_may_be_inherited_waits_out_start_up(nodes, nursery, team_file):
    origin = await nodes.start(team_file, teams=TEAMS, clients=[*EDGES, APP])
    wire = await Forwarder(origin.port).start(nursery)
    wire.freeze()
    child = await nodes.start(source("grpc", wire, "relay"), startup_wait_secs=30)
    async with Grpclib(child) as grpc, grpc.sync(metadata=bearer("app")) as stream:
        assert await grpc.get_metadata() == {}  # So the call before it has arrived too.
        wire.heal()
        await stream.until(PAYMENTS)

    wire.cut()
    lost = await nodes.start(source("grpc", wire, "relay"), startup_wait_secs=0)
    assert await status(lost, key_of("app")) == 503


@pytest.mark.parametrize("scheme", STREAMS)
async def test_a_revocation_closes_streams_at_every_depth(nodes, team_file, scheme):
    bystander = client("bystander", team="payments")
    origin = await nodes.start(team_file, teams=TEAMS, clients=[*EDGES, APP, bystander])
    relay = await nodes.start(source(scheme, origin, "relay"))
    edge = await nodes.start(source(scheme, relay, "edge"))
    async with AsyncExitStack() as stack:
        streams = {"app": [], "bystander": []}
        for node in origin, relay, edge:
            grpc = await stack.enter_async_context(Grpclib(node))
            for name, opened in streams.items():
                opened.append(await stack.enter_async_context(grpc.sync(metadata=bearer(name))))
                await opened[-1].until(PAYMENTS)

        origin.reconfigure(clients=[*EDGES, bystander])
        write_flags(team_file, {"checkout": in_set("payments", "off")})
        for stream in streams["bystander"]:
            await stream.until({"checkout": "off"})
        for stream in streams["app"]:
            with refused("UNAUTHENTICATED", "revoked"):
                await stream.next()


async def test_a_team_that_loses_a_set_loses_it_at_every_depth(nodes, team_file):
    both = {"payments": {"flag_sets": ["payments", "search"]}}
    origin = await nodes.start(team_file, teams=both, clients=[*EDGES, APP])
    relay = await nodes.start(source("grpc", origin, "relay"))
    edge = await nodes.start(source("grpc", relay, "edge"))
    async with Grpclib(edge, metadata=bearer("app")) as grpc, grpc.sync() as stream:
        await stream.until(EVERY_FLAG)
        origin.reconfigure(teams=TEAMS)
        assert (await stream.ended()).code == "UNAVAILABLE"
    await edge.until_serving(PAYMENTS, key=key_of("app"))
    await edge.until_health(flags=1)


@pytest.mark.parametrize("scheme", STREAMS)
async def test_a_revocation_during_a_cut_arrives_at_its_end(nodes, nursery, team_file, scheme):
    origin = await nodes.start(team_file, teams=TEAMS, clients=[*EDGES, APP])
    wire = await Forwarder(origin.port).start(nursery)
    relay = await nodes.start(source(scheme, wire, "relay"))
    edge = await nodes.start(source(scheme, relay, "edge"))
    async with Grpclib(edge, metadata=bearer("app")) as grpc, grpc.sync() as stream:
        await stream.until(PAYMENTS)
        wire.cut()
        await edge.until_health(state="stream_lost")
        origin.reconfigure(clients=EDGES)
        assert await status(edge, key_of("app")) == 200
        wire.heal()
        assert (await stream.ended()).code == "UNAUTHENTICATED"

    wire.cut()
    await edge.stop()
    await relay.stop()
    await edge.start()
    assert await status(edge, key_of("edge")) == 200
    assert await status(edge, key_of("app")) == 401, "the snapshot has the revocation too"


@pytest.mark.parametrize("window", [0, 3600])
async def test_inherited_clients_lapse_after_the_window_and_nothing_falls_open(
    nodes, nursery, team_file, mock_clock, window
):
    mock_clock.rate = 1
    origin = await nodes.start(team_file, teams=TEAMS, clients=[*EDGES, APP])
    wire = await Forwarder(origin.port).start(nursery)
    relay = await nodes.start(source("grpc", wire, "relay"), clients=[client("near", "edge")])
    edge = await nodes.start(
        source("grpc", relay, "near"),
        clients=[client("local")],
        client_stale_if_error_secs=window,
        heartbeat_secs=1e6,
    )
    async with Grpclib(edge, metadata=bearer("app")) as grpc, grpc.sync() as stream:
        await stream.until(PAYMENTS)
        wire.cut()
        await edge.until_health(state="stream_lost")
        if window:
            mock_clock.jump(window - 100)
            assert await status(edge, key_of("app")) == 200
            mock_clock.jump(100)
        await until_status(edge, 503, key_of("app"))
        assert (await stream.ended()).code == "UNAVAILABLE"
    assert await status(edge) == 401
    assert await status(edge, key_of("local")) == 200
    assert await status(edge, key_of("near")) == 200, "the node that defines it is in reach"
    wire.heal()
    await until_status(edge, 200, key_of("app"))


@pytest.mark.parametrize("scheme", PLAIN)
@pytest.mark.parametrize("place", ["file", "settings"])
async def test_a_key_is_rotated_with_no_gap(
    nodes, nursery, team_file, tmp_path, caplog, scheme, place
):
    old, new, file = key_of("old"), key_of("new"), tmp_path / "secret"

    def options(key):
        if place == "settings":
            return source(scheme, wire, client_secret=key)
        file.write_text(f"\ufeff{key}\r\n")
        return source(scheme, wire, client_secret_file=str(file))

    origin = await nodes.start(team_file, clients=[client("edge", "edge", keys=[old])])
    wire = await Forwarder(origin.port).start(nursery)
    child = await nodes.start(options(old), allow_anonymous=True)
    async with Grpclib(child) as grpc, grpc.sync() as stream:
        await stream.until(EVERY_FLAG)
        states = set()
        nursery.start_soon(watch_states, child, states)

        child.reconfigure(sources=[options(new)])  # Too soon.
        assert "new secret" in await until_error(child, "rejected our key")
        origin.reconfigure(clients=[client("edge", "edge", keys=[old, new])])
        await until_well(child)
        await eventually(lambda: wire.open_connections == 1)
        origin.reconfigure(clients=[client("edge", "edge", keys=[new])])

        write_flags(team_file, TEAM_FLAGS | {"later": flag()})
        await stream.until(EVERY_FLAG | {"later": "on"})
    assert states == {"live"}
    assert "without a restart" not in caplog.text


async def watch_states(node, states):
    while True:
        states.add(node.state.phase)
        await node.state.store.changed.wait()


async def test_a_bad_secret_file_is_reported_and_the_old_secret_kept(
    nodes, nursery, team_file, tmp_path
):
    origin = await nodes.start(team_file, clients=[client("edge", "edge")])
    wire, file = await Forwarder(origin.port).start(nursery), tmp_path / "secret"
    file.write_text(key_of("edge"))
    child = await nodes.start(source("grpc", wire, client_secret_file=str(file)))
    child.key = key_of("edge")
    await child.until_ready()
    for spoil, cause in (lambda: file.write_text(""), "not empty"), (file.unlink, "cannot read"):
        spoil()
        await until_error(child, cause)
        before = wire.connections
        wire.reset()
        await eventually(lambda before=before: wire.connections > before)
        await child.until_health(state="live")


async def test_client_new_makes_a_block_that_a_running_node_takes(nodes, team_file):
    node = await nodes.spawn(team_file, teams=TEAMS)
    made = await run_relay("client", "new", 'a "new" app', "--team", "payments")
    key = made.stderr.split()[-1]
    [block] = tomllib.loads(made.stdout)["clients"]
    assert block["key_sha256"] == hash_key(key) and key not in made.stdout

    with node.config.open("a") as config:
        config.write(made.stdout)
    await node.until_serving(PAYMENTS, key=key)

    node.config.write_text("clients = [")
    await eventually(lambda: "not valid TOML" in node.log)
    assert await status(node, key) == 200
    node.write_config()
    await until_status(node, 401, key)


async def test_sighup_reloads_the_clients(nodes, team_file):
    node = await nodes.spawn(team_file, clients=[client("old")])
    await eventually(lambda: "listening" in node.log)
    node.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "settings reloaded" in node.log)  # The file has not changed.

    node.write_config(clients=[client("new")])
    node.process.send_signal(signal.SIGHUP)
    await until_status(node, 200, key_of("new"))
    assert await status(node, key_of("old")) == 401
