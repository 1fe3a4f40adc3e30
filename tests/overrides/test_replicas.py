"""Replicas agree, and their children obey, through partitions, failover and lost disks."""

import shutil
import socket
import ssl

import pytest
import trio
import trustme

from relay.state.clients import hash_key
from relay.wire import peers
from relay.wire.generated.relay import v1
from tests.support.backend import FakeBackend
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpcio
from tests.support.nodes import eventually, flag, free_port, write_flags
from tests.support.overrides import Operator, in_secs, until_value, value_at


@pytest.fixture
async def pair(nodes, nursery, tmp_path):
    """Two replicas, and the links by which each follows the other."""
    flags = write_flags(tmp_path / "flags.json", {"checkout": flag(), "search": flag()})
    ports = free_port(), free_port()
    links = [await Forwarder(port).start(nursery) for port in reversed(ports)]
    one, other = [
        await nodes.start(
            flags, sync_port=port, overrides={"peers": [link.uri]}, heartbeat_secs=0.5
        )
        for port, link in zip(ports, links, strict=True)
    ]
    return await one.until_ready(), await other.until_ready(), links


async def lose_disk(node):
    await node.stop()
    shutil.rmtree(node.state_dir)
    await node.start()


async def test_a_write_at_either_and_a_clear_at_the_other(pair):
    one, other, _ = pair
    for writer, clearer in (one, other), (other, one):
        await Operator(writer).set(False)
        await until_value(clearer, False)
        await Operator(clearer).clear()
        await until_value(writer, True)


@pytest.mark.parametrize("fault", [Forwarder.cut, Forwarder.freeze])
async def test_both_take_writes_in_a_partition_and_the_newest_win_after_it(pair, fault):
    one, other, links = pair
    for link in links:
        fault(link)
    await Operator(one).set(False)
    await Operator(other).clear()
    await Operator(other).clear("search")
    await Operator(one).set(False, "search")
    await eventually(lambda: one.state.problems.by_subject)
    assert (await value_at(one), await value_at(other, "search")) == (False, True)
    for link in links:
        link.heal()
    for replica in one, other:
        await replica.until_serving({"checkout": "on", "search": "off"})
    assert (await one.health())["digest"] == (await other.health())["digest"]


async def test_an_empty_replacement_has_the_overrides_before_it_is_ready(pair):
    one, other, links = pair
    await Operator(other).set(False)
    await until_value(one, False)
    links[1].freeze()
    other.table |= {"startup_wait_secs": 60, "heartbeat_secs": 30}
    await lose_disk(other)
    assert (await other.get("/readyz")).status_code == 503
    links[1].heal()
    assert await value_at(other) is False

    await one.stop()
    await other.stop()
    await other.start()
    assert await value_at(other) is False


async def test_a_name_stands_for_all_its_addresses_as_they_change(nodes, flag_file):
    port, addresses = free_port(), ["127.0.0.1"]

    class Resolver:
        async def getaddrinfo(self, host, port, *_):
            assert host == b"relays.test"
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, port)) for ip in addresses]

    trio.socket.set_custom_hostname_resolver(Resolver())
    settings = {"sync_port": port, "overrides": {"peers": [f"grpc://relays.test:{port}"]}}
    one = await nodes.start(flag_file, name="one", **settings)
    await Operator(one).set(False)
    addresses.append("127.0.0.2")
    await nodes.start(flag_file, name="two", listen="127.0.0.2", **settings)

    async def both_confirm():
        replicas = (await Operator(one).get("delivery/checkout")).json()["replicas"]
        assert [(r["name"], r["applied"]) for r in replicas] == [("one", True), ("two", True)]

    await eventually(both_confirm)


async def test_peers_use_tls_and_a_key_that_sees_every_set(nodes, flag_file, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    pem = authority.issue_cert("localhost").private_key_and_cert_chain_pem
    pem.write_to_path(identity := tmp_path / "node.pem")
    one = await nodes.start(
        flag_file,
        tls={"cert_file": str(identity), "key_file": str(identity)},
        teams={"a": {"flag_sets": ["a"]}},
        clients=[
            {"id": "team", "role": "edge", "team": "a", "key_sha256": hash_key("team-key")},
            {"id": "replica", "role": "edge", "key_sha256": hash_key("replica-key")},
        ],
    )
    one.verify = ssl.create_default_context(cafile=ca)
    await Operator(one).set(False)

    (secret := tmp_path / "secret").write_text("team-key")
    settings = {"peers": [one.uri], "ca_file": str(ca), "client_secret_file": str(secret)}
    other = await nodes.start(flag_file, overrides=settings)
    problems = other.state.problems.by_subject
    await eventually(lambda: "must see every flag set" in str(problems))
    assert await value_at(other) is True
    secret.write_text("replica-key")
    await until_value(other, False)


async def test_failover_and_a_lost_disk_undo_no_kill_but_a_clear_there_does(nodes, flag_file):
    first, second = await nodes.start(flag_file), await nodes.start(flag_file)
    edge = await nodes.start({"uri": first.uri, "fallback_uris": [second.uri]})
    await Operator(first).set(False, force="true")
    await until_value(edge, False)

    await first.stop()
    write_flags(flag_file, {"checkout": flag(), "seen": flag()})
    await edge.until_serving({"checkout": "off", "seen": "on"})

    await second.stop()
    shutil.rmtree(first.state_dir)
    write_flags(flag_file, {"checkout": flag()})
    await first.start()
    await edge.until_serving({"checkout": "off"})

    await Operator(first).clear()
    await edge.until_serving({"checkout": "on"})


async def test_a_cut_off_child_keeps_a_kill_over_a_restart_and_expires_it(nodes, flag_file):
    relay = await nodes.start(flag_file)
    edge = await (await nodes.start(relay)).until_ready()
    await Operator(relay).set(False, members={"expiresAt": in_secs(4)})
    await until_value(edge, False)
    await relay.stop()
    await edge.stop()
    await edge.start()
    assert await value_at(edge) is False
    await eventually(lambda: not edge.state.store.overrides.in_force)  # With no request to it.
    assert await value_at(edge) is True


async def test_a_node_left_with_no_parent_drops_what_it_inherited(nodes, flag_file):
    relay = await nodes.start(flag_file)
    edge = await nodes.start(relay)
    await Operator(relay).set(False)
    await until_value(edge, False)
    await edge.stop()
    await edge.start(sources=[{"uri": str(flag_file)}])
    assert await value_at(edge) is True


async def test_a_mistyped_flag_db_lifts_no_kill_at_a_restart_in_an_outage(nodes, flag_file):
    origin = await nodes.start(flag_file)
    relay = await (await nodes.start(origin)).until_ready()
    file = relay.state_dir / "flag.db"
    file.write_text('{"flags": [{"id": "checkout", "rules": [{"value": false}]}]}')
    await until_value(relay, False)
    await origin.stop()
    await relay.stop()
    file.write_text(file.read_text().replace("false", '"off"'))
    await relay.start()
    assert await value_at(relay) is False
    assert "takes BOOLEAN" in relay.state.problems.by_subject["emergency file"].message


KILL = '{"flags": [{"id": "checkout", "rules": [{"value": false}], "reason": "breach"}]}'
CLIENTS = [
    {"id": role, "role": role, "key_sha256": hash_key(role)} for role in ("edge", "operator")
]


@pytest.mark.parametrize("layer", ["store", "flag.db"])
async def test_a_kill_inherited_from_a_peer_ends_with_its_clear_there(nodes, nursery, layer):
    """The backend is no relay, so it will never send a newer write."""
    async with FakeBackend({"checkout": flag()}) as backend:
        ports = free_port(), free_port()
        uris = [f"grpc://127.0.0.1:{port}" for port in ports]
        links = [await Forwarder(backend.port).start(nursery) for _ in ports]
        replicas = [
            await nodes.start(
                {"uri": link.uri, "fallback_uris": [fallback]},
                sync_port=port,
                overrides={"peers": uris},
            )
            for link, fallback, port in zip(links, reversed(uris), ports, strict=True)
        ]
        edges = [await (await nodes.start(each)).until_ready() for each in replicas]

        for writer, cut_off in zip(replicas, reversed(links), strict=True):
            children = writer.state.fleet.children
            cut_off.cut()
            await eventually(lambda children=children: len(children) == 2)
            if layer == "store":
                await Operator(writer).set(False)
            else:
                (writer.state_dir / "flag.db").write_text(KILL)
            for edge in edges:
                await until_value(edge, False)
            cut_off.heal()
            await eventually(lambda children=children: len(children) == 1)
            assert [await value_at(each) for each in replicas] == [False, False]

            if layer == "store":
                await Operator(writer).clear()
            else:
                (writer.state_dir / "flag.db").unlink()
            for node in *replicas, *edges:
                await until_value(node, True)


@pytest.mark.parametrize("key", ["", "edge", "operator"])
async def test_only_an_operator_is_told_reasons_and_authors(nodes, flag_file, key):
    source = {"uri": (await nodes.start(flag_file)).uri, "client_secret": "so-it-is-not-private"}
    node = await (await nodes.start(source, clients=CLIENTS, allow_anonymous=True)).until_ready()
    await Operator(node, "operator").request(
        "PUT",
        "data/checkout?reason=breach",
        json={"id": "checkout", "rules": [{"value": False}]},
        headers={"Relay-User": "ana"},
    )
    (node.state_dir / "flag.db").write_text(KILL)
    await eventually(lambda: any(node.state.store.overrides.emergency))

    inquiry = b'{"key": "checkout", "stamps": [], "flagSets": null, "teams": null, "waitSecs": 0}'
    async with Grpcio(node, metadata={"x-api-key": key} if key else {}) as client:
        for path, request in (peers.FOLLOW_STORE, b""), (peers.CONFIRM, v1.ConfirmRequest(inquiry)):
            async with client.call(path, bytes(request)) as call:
                told = await call.receive()
            assert b'"value":false' in told
            assert (b"breach" in told, b"ana" in told) == (key == "operator",) * 2


async def test_replicas_with_an_edge_key_keep_their_own_reasons(nodes, flag_file, tmp_path):
    (secret := tmp_path / "secret").write_text("edge")
    ports = free_port(), free_port()
    uris = [f"grpc://127.0.0.1:{port}" for port in ports]
    overrides = {"peers": uris, "client_secret_file": str(secret)}
    one, other = [
        await nodes.start(flag_file, sync_port=port, overrides=overrides, clients=CLIENTS)
        for port in ports
    ]
    await one.until_ready()
    await Operator(one, "operator").set(False, reason="breach")
    replicas = (await Operator(one, "operator").get("delivery/checkout?wait=20")).json()["replicas"]
    assert [each["inForce"][0]["data"]["reason"] for each in replicas] == ["breach"] * 2

    [whole], [copy] = one.state.store.overrides.stored, other.state.store.overrides.stored
    assert copy == whole.redacted() != whole
    assert whole.supersedes(copy)
    assert not copy.supersedes(whole)
