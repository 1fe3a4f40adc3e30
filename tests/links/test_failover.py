"""fallback_uris: in order, back again, one stream at rest, no rollback and no loop."""

import itertools

import pytest
import trio

from tests.support.forwarder import Forwarder
from tests.support.links import PLAIN, client, key_of, source, until_error, until_status, uri
from tests.support.nodes import eventually, flag, free_port, write_flags

SETTLE_SECS = 1  # With this heartbeat, a first choice must stay up so long to take over.


def with_fallbacks(scheme, first, *others, **more):
    return source(scheme, first, fallback_uris=[uri(*other) for other in others], **more)


async def until_fed_by(node, wire):
    async def fed():
        health = await node.health()
        assert f":{wire.port}" in (health["sources"][0]["connected_to"] or "")
        assert health["state"] == "live"

    await eventually(fed)


async def until_only(wire, wires):
    await eventually(
        lambda: [each.open_connections for each in wires] == [w is wire for w in wires]
    )


@pytest.mark.parametrize("schemes", list(itertools.permutations(PLAIN))[::2], ids="-".join)
async def test_down_the_list_and_back_with_one_stream_at_rest(nodes, nursery, flag_file, schemes):
    origin = await nodes.start(flag_file)
    wires = first, second, third = [await Forwarder(origin.port).start(nursery) for _ in schemes]
    options = with_fallbacks(schemes[0], first, (schemes[1], second), (schemes[2], third))
    node = await nodes.start(options, heartbeat_secs=SETTLE_SECS)
    await until_fed_by(node, first)
    assert second.connections == third.connections == 0

    steps = [(first.cut, second), (second.cut, third), (second.heal, second), (first.heal, first)]
    for number, (step, expected) in enumerate(steps):
        step()
        await until_fed_by(node, expected)
        await until_only(expected, wires)
        write_flags(flag_file, {f"step-{number}": flag()})
        await node.until_serving({f"step-{number}": "on"})
    assert (await node.health())["sources"][0]["last_error"] is None


async def test_a_first_choice_that_hangs_or_has_no_flags_is_passed_over(nodes, nursery, flag_file):
    origin = await nodes.start(flag_file)
    hanging = await Forwarder(origin.port).start(nursery)
    hanging.freeze()
    empty = await nodes.start(uri("grpc", free_port()))
    options = with_fallbacks("grpc", hanging, ("grpc", empty), ("grpc", origin))
    await until_fed_by(await nodes.start(options, heartbeat_secs=SETTLE_SECS), origin)


@pytest.mark.parametrize("scheme", PLAIN)
async def test_a_first_choice_that_keeps_dropping_is_not_returned_to(
    nodes, nursery, flag_file, caplog, scheme
):
    origin = await nodes.start(flag_file)
    first, second = [await Forwarder(origin.port).start(nursery) for _ in range(2)]
    first.cut()
    node = await nodes.start(with_fallbacks(scheme, first, ("grpc", second)))
    await until_fed_by(node, second)
    first.heal()
    for _ in range(4):
        before = first.bytes_down
        await eventually(lambda before=before: first.bytes_down > before + 200)
        first.reset()
    assert second.connections == 1
    assert sum(line.startswith("connected to") for line in caplog.messages) == 1


@pytest.mark.parametrize("scheme", PLAIN)
async def test_a_fallback_with_older_flags_waits_until_it_catches_up(
    nodes, nursery, flag_file, mock_clock, scheme
):
    mock_clock.rate = 1
    origin = await nodes.start(flag_file)
    first, behind = [await Forwarder(origin.port).start(nursery) for _ in range(2)]
    laggard = await (await nodes.start(behind)).until_ready()
    node = await nodes.start(with_fallbacks("grpc", first, (scheme, laggard)))
    await until_fed_by(node, first)
    behind.cut()
    await laggard.until_health(state="stream_lost")
    mock_clock.jump(8)
    write_flags(flag_file, {"checkout": flag("off")})
    await node.until_serving({"checkout": "off"})

    first.cut()
    await until_error(node, "older than ours")
    await node.until_serving({"checkout": "off"})
    await node.until_health(state="stream_lost")
    write_flags(flag_file, {"search": flag()})
    behind.heal()
    await node.until_serving({"search": "on"})
    await until_fed_by(node, laggard)


async def test_a_revocation_arrives_through_a_fallback(nodes, nursery, flag_file):
    origin = await nodes.start(flag_file, clients=[client("edge", "edge"), client("app")])
    first = await Forwarder(origin.port).start(nursery)
    node = await nodes.start(with_fallbacks("grpc", first, ("ws", origin), as_client="edge"))
    await until_status(node, 200, key_of("app"))
    first.cut()
    origin.reconfigure(clients=[client("edge", "edge")])
    await until_status(node, 401, key_of("app"))


@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
async def test_a_fallback_that_missed_a_revocation_does_not_undo_it(
    nodes, nursery, flag_file, mock_clock, restart
):
    mock_clock.rate = 1
    edge = client("edge", "edge")
    origin = await nodes.start(flag_file, clients=[edge, client("old")])
    first, behind = [await Forwarder(origin.port).start(nursery) for _ in range(2)]
    laggard = await (await nodes.start(source("grpc", behind, "edge"))).until_ready()
    node = await nodes.start(with_fallbacks("grpc", first, ("grpc", laggard), as_client="edge"))
    await until_status(node, 200, key_of("old"))
    behind.cut()
    await laggard.until_health(state="stream_lost")
    mock_clock.jump(5)
    origin.reconfigure(clients=[edge, client("new")])
    await until_status(node, 401, key_of("old"))

    if restart:
        await node.stop()
    first.cut()
    if restart:
        await node.start()
    await eventually(lambda: str(laggard.port) in (node.state.store.sources[0].connected_to or ""))
    await eventually(lambda: any(child.synced for child in laggard.state.fleet.children))
    assert (await node.get("/v1/flags", key=key_of("old"))).status_code == 401
    assert (await node.get("/v1/flags", key=key_of("new"))).status_code == 200

    origin.reconfigure(clients=[edge, client("newest")])
    behind.heal()
    await until_status(node, 200, key_of("newest"))
    await until_status(node, 401, key_of("new"))


async def pair(nodes, wires, schemes, **settings):
    ports = free_port(), free_port()
    return [
        await nodes.start(with_fallbacks("grpc", wire, (scheme, other)), sync_port=port, **settings)
        for wire, scheme, port, other in zip(wires, schemes, ports, ports[::-1], strict=True)
    ]


@pytest.mark.parametrize("how", ["at once", "one by one", "in silence"])
@pytest.mark.parametrize(
    "schemes", list(itertools.combinations_with_replacement(PLAIN, 2)), ids="-".join
)
async def test_two_relays_that_name_each_other_both_age(nodes, nursery, flag_file, schemes, how):
    origin = await nodes.start(flag_file)
    wires = [await Forwarder(origin.port).start(nursery) for _ in range(2)]
    relays = await pair(nodes, wires, schemes, heartbeat_secs=SETTLE_SECS)
    for relay, wire in zip(relays, wires, strict=True):
        await until_fed_by(relay, wire)
    for relay, wire in zip(relays, wires, strict=True):
        wire.freeze() if how == "in silence" else wire.cut()
        if how == "one by one" and relay is relays[0]:
            await until_fed_by(relay, relays[1])
    for relay, wire in zip(relays, wires, strict=True):
        await until_error(relay, f":{wire.port}: ")
    for relay in relays:
        await relay.until_health(state="stream_lost")

    lost_at = trio.current_time()
    while (passed := trio.current_time() - lost_at) < 2.2:
        for relay in relays:
            health = await relay.health()
            assert passed <= health["config_age_secs"] < passed + 15
            assert (health["state"], health["flags"]) == ("stream_lost", 1)
        await trio.sleep(0.1)

    write_flags(flag_file, {"checkout": flag("off")})
    wires[0].heal()
    for relay in relays:
        await relay.until_serving({"checkout": "off"})
        await relay.until_health(state="live")


async def test_a_relay_with_an_empty_disk_fills_from_one_that_follows_it(nodes, nursery, flag_file):
    origin, full_port = await nodes.start(flag_file), free_port()
    first = await Forwarder(origin.port).start(nursery)
    back = await Forwarder(full_port).start(nursery)
    back.cut()
    empty = await nodes.start(with_fallbacks("grpc", free_port(), ("grpc", back)))
    full = await nodes.start(
        with_fallbacks("grpc", first, ("grpc", empty)), sync_port=full_port, heartbeat_secs=0.3
    )
    await full.until_ready()
    first.cut()
    await eventually(lambda: empty.state.fleet.children)
    back.heal()
    await empty.until_serving({"checkout": "on"})
