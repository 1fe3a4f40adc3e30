"""TLS between nodes and their clients: identities, rotation, and failures that name their cause."""

import shutil
import ssl

import httpx
import pytest
import trio

from tests.support.backend import FakeBackend
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpcio, refused
from tests.support.links import (
    EVERY_FLAG,
    PLAIN,
    SECURE,
    TEAMS,
    client,
    key_of,
    source,
    until_error,
    until_presenting,
    until_well,
)
from tests.support.nodes import eventually, flag, write_flags
from tests.support.web import Site, document


def install(new, place):
    for name, path in new.items():
        shutil.copyfile(path, place[name])


async def test_curl_and_grpc_share_the_port_with_no_options(nodes, flag_file, authority):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    node = await authority.start_node(nodes.start, flag_file)
    curl = ["curl", "-sS", "--cacert", authority.file, "-w", "%{http_version}"]
    done = await trio.run_process([*curl, f"{node.url}/v1/flags"], capture_stdout=True, env={})
    assert b'"checkout"' in done.stdout and done.stdout.endswith(b"1.1")
    async with Grpcio(node, ca_file=authority.file) as grpc:
        assert '"checkout"' in await grpc.fetch()


async def test_a_certificate_stands_for_the_client_that_it_names(
    nodes, team_file, authority, stranger
):
    tls = authority.issue() | {"client_ca_file": authority.file}
    clients = [client("app.test", team="payments", keys=[]), client("keyed")]
    node = await authority.start_node(nodes.start, team_file, tls=tls, teams=TEAMS, clients=clients)
    assert (await node.get("/v1/flags")).status_code == 401
    await node.until_serving(EVERY_FLAG, key=key_of("keyed"))

    node.verify = authority.trust(authority.issue("other.test"))
    assert "names no client" in (await node.get("/v1/flags")).text
    node.verify = authority.trust(stranger.issue("app.test"))
    with pytest.raises((httpx.TransportError, ssl.SSLError)):
        await node.get("/v1/flags")

    identity = authority.issue("app.test")
    node.verify = authority.trust(identity)
    await node.until_serving({"checkout": "on"})
    async with Grpcio(node, ca_file=authority.file, **identity) as grpc, grpc.sync() as stream:
        await stream.until({"checkout": "on"})
        node.reconfigure(clients=clients[1:])
        with refused("UNAUTHENTICATED"):
            await stream.next()


@pytest.mark.parametrize("scheme", SECURE)
async def test_a_child_presents_its_certificate_and_takes_a_new_one(
    nodes, nursery, team_file, authority, scheme
):
    tls = authority.issue() | {"client_ca_file": authority.file}
    clients = [client(f"{team}.test", "edge", team, keys=[]) for team in TEAMS]
    origin = await nodes.start(team_file, tls=tls, teams=TEAMS, clients=clients)
    wire, identity = await Forwarder(origin.port).start(nursery), authority.issue("nobody.test")
    child = await nodes.start(
        source(scheme, wire, ca_file=authority.file, **identity), allow_anonymous=True
    )
    await until_error(child, "rejected our key")
    install(authority.issue("payments.test"), identity)
    await child.until_serving({"checkout": "on"})

    install(authority.issue("payments.test", expired=True), identity)
    await until_error(child, "expired at 2020")
    before = wire.connections
    wire.reset()
    await eventually(lambda: wire.connections > before)
    await child.until_health(state="live")


async def test_the_ports_certificate_is_rotated_under_open_streams(nodes, flag_file, authority):
    place = authority.issue()
    node = await authority.start_node(nodes.start, flag_file, tls=place)
    async with Grpcio(node, ca_file=authority.file) as grpc, grpc.sync() as stream:
        await stream.until({"checkout": "on"})
        good = authority.issue()
        install(good, place)
        await until_presenting(node, good)

        half = {"cert_file": authority.issue()["cert_file"]}
        junk = {"cert_file": flag_file}
        expired = authority.issue(expired=True)
        for bad, cause in (half, "does not match"), (junk, "no PEM"), (expired, "expired at"):
            install(bad, place)
            await until_error(node, cause)
            await until_presenting(node, good)

        install(good := authority.issue(), place)
        await until_presenting(node, good)
        await until_well(node)
        write_flags(flag_file, {"checkout": flag("off")})
        await stream.until({"checkout": "off"})


@pytest.mark.parametrize("scheme", SECURE)
async def test_a_new_ca_is_taken_with_no_restart(nodes, flag_file, authority, stranger, scheme):
    origin = await nodes.start(flag_file, tls=authority.issue())
    child = await nodes.start(source(scheme, origin, ca_file=stranger.file))
    await until_error(child, "unknown CA")
    shutil.copyfile(authority.file, stranger.file)
    await child.until_serving({"checkout": "on"})


@pytest.mark.parametrize("scheme", SECURE)
async def test_with_no_ca_file_a_private_ca_is_not_trusted(nodes, flag_file, authority, scheme):
    origin = await nodes.start(flag_file, tls=authority.issue())
    child = await nodes.start(source(scheme, origin))
    await until_error(child, "unknown CA")
    await child.until_health(ready=False)


@pytest.mark.parametrize(
    ("scheme", "fault", "cause"),
    [
        *((scheme, "expired", "certificate has expired") for scheme in SECURE),
        *((scheme, "another name", "name mismatch") for scheme in SECURE),
        *((scheme, "wrong key", "rejected our key") for scheme in SECURE),
        *((scheme, "plaintext port", "speaks plaintext") for scheme in SECURE),
        *((scheme, "TLS port", "expects TLS") for scheme in PLAIN),
    ],
)
async def test_a_failure_is_named_once_and_costs_no_flags(
    nodes, nursery, flag_file, authority, caplog, scheme, fault, cause
):
    tls, trust = {"tls": authority.issue()}, {"ca_file": authority.file}
    secure = scheme in SECURE
    good = await nodes.start(flag_file, **tls if secure else {})
    wire = await Forwarder(good.port).start(nursery)
    child = await nodes.start(
        source(scheme, wire, "edge", **trust if secure else {}), allow_anonymous=True
    )
    await child.until_ready()

    match fault:
        case "expired":  # A node would not start with it.
            bad = await Site(document({}), authority.server(expired=True)).start(nursery)
        case "another name":
            bad = await nodes.start(flag_file, tls=authority.issue("other.test"))
        case "wrong key":
            bad = await nodes.start(flag_file, clients=[client("other")], **tls)
        case "plaintext port":
            bad = await nodes.start(flag_file)
        case "TLS port":
            bad = await authority.start_node(nodes.start, flag_file)
    wire.target_port = bad.port
    wire.reset()
    await until_error(child, cause)
    before = wire.connections
    await eventually(lambda: wire.connections >= before + 2)
    ours = [line for line in caplog.messages if line.startswith("source") and cause in line]
    assert len(ours) == 1, ours
    await child.until_serving({"checkout": "on"})
    await child.until_health(ready=True, state="stream_lost")
    if fault == "TLS port":
        await until_error(bad, "sent plaintext, but this port expects TLS")

    wire.target_port = good.port
    await until_well(child)


async def test_without_a_key_that_sees_all_an_error_shows_only_its_kind(nodes, authority):
    async with FakeBackend({"a": flag()}, tls=authority.server("other.test")) as backend:
        clients = [client("all"), client("app", team="payments")]
        options = {"uri": backend.uri, "ca_file": authority.file}
        child = await nodes.start(options, teams=TEAMS, clients=clients)
        await until_error(child, "is for another host", key=key_of("all"))
        for key in None, key_of("app"):
            health = await child.health(key=key)
            assert health["sources"][0]["last_error"] == "name_mismatch"
            assert "digest" not in health
