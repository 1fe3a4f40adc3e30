"""The real flagd and the real providers, over TLS and with keys."""

import grpc
import pytest

from tests.support.flagd import Flagd, python_provider
from tests.support.links import TEAMS, client, key_of, until_error
from tests.support.node import js_provider
from tests.support.nodes import eventually, flag, in_set, write_flags

APP = client("app", team="payments")
OFF = {"checkout": in_set("payments", "off"), "ranking": in_set("search")}


@pytest.fixture
async def node(nodes, team_file, authority):
    tls = authority.issue() | {"client_ca_file": authority.file}
    clients = [APP, client("app.test", team="payments", keys=[])]
    return await authority.start_node(nodes.start, team_file, tls=tls, teams=TEAMS, clients=clients)


@pytest.mark.parametrize(
    "key",
    [{"providerID": key_of("app")}, {"headers": {"x-api-key": key_of("app")}}],
    ids=["providerID", "headers"],
)
async def test_flagd_streams_over_tls_with_a_key(node, team_file, authority, key):
    options = {"uri": f"localhost:{node.port}", "tls": True, "certPath": authority.file}
    async with Flagd(sources=[{"provider": "grpc", **options, **key}]) as flagd:
        await flagd.until("checkout", True)
        write_flags(team_file, OFF)
        await flagd.until("checkout", False)
        assert (await flagd.evaluate("ranking"))["errorCode"] == "FLAG_NOT_FOUND"
        node.reconfigure(clients=[])
        await eventually(lambda: not node.state.subscribers)


async def test_flagd_polls_with_a_key(nodes, team_file):
    node = await nodes.start(team_file, teams=TEAMS, clients=[APP])
    options = {
        "uri": f"{node.url}/v1/flags",
        "interval": 1,
        "authHeader": f"Bearer {key_of('app')}",
    }
    async with Flagd(sources=[{"provider": "http", **options}]) as flagd:
        await flagd.until("checkout", True)
        assert (await flagd.evaluate("ranking"))["errorCode"] == "FLAG_NOT_FOUND"


async def test_a_node_follows_flagd_over_tls(nodes, flag_file, authority):
    cert, key = authority.issue().values()
    async with Flagd("--uri", f"file:{flag_file}", "-c", cert, "-k", key) as flagd:
        node = await nodes.start(
            {"uri": f"grpcs://localhost:{flagd.port}", "ca_file": authority.file}
        )
        await node.until_serving({"checkout": "on"})
        write_flags(flag_file, {"checkout": flag("off")})
        await node.until_serving({"checkout": "off"})
        await until_error(await nodes.start(flagd), "TLS")


async def until_it_follows(provider, team_file):
    await provider.until("checkout", False, True)
    write_flags(team_file, OFF)
    await provider.until("checkout", True, False)
    assert await provider.value("ranking", False) is False


async def test_python_gives_its_key_as_the_provider_id(node, team_file, authority):
    options = {"host": "localhost", "tls": True, "cert_path": authority.file}
    async with python_provider(node, provider_id=key_of("app"), **options) as provider:
        await until_it_follows(provider, team_file)


@pytest.mark.parametrize("resolver", ["in-process", "rpc"])
@pytest.mark.parametrize("way", ["header", "certificate"])
async def test_python_gives_channel_credentials(node, team_file, authority, resolver, way):
    ca = authority.ca.cert_pem.bytes()
    if way == "header":
        key = grpc.access_token_call_credentials(key_of("app"))
        credentials = grpc.composite_channel_credentials(grpc.ssl_channel_credentials(ca), key)
    else:
        leaf = authority.ca.issue_cert("app.test")
        identity = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
        credentials = grpc.ssl_channel_credentials(ca, *identity)
    options = {"host": "localhost", "channel_credentials": credentials}
    async with python_provider(node, resolver, **options) as provider:
        await until_it_follows(provider, team_file)


@pytest.mark.parametrize("resolver", ["in-process", "rpc"])
async def test_javascript_reads_an_anonymous_team_over_tls(node, team_file, authority, resolver):
    node.reconfigure(allow_anonymous=["payments"])
    options = {"host": "localhost", "tls": True, "certPath": authority.file}
    async with js_provider(node.port, resolver, **options) as provider:
        await until_it_follows(provider, team_file)
