"""A flagd user's --sources list, as it is; and what a source's URI means."""

import json

import pytest

from relay.config.address import parse_address
from relay.config.errors import BadSetting
from relay.config.load import load_settings, sources_from
from tests.support.backend import FakeBackend
from tests.support.flagd import Flagd
from tests.support.grpc_clients import Grpclib
from tests.support.links import client, key_of
from tests.support.nodes import eventually, flag, in_set, run_relay
from tests.support.web import Site, document


def translate(*sources):
    return sources_from([], json.dumps(sources))


def read(*sources):
    return load_settings(command_line={"sources": translate(*sources)}).sources


async def test_one_list_gives_the_same_flags_here_and_in_flagd(
    nodes, nursery, flag_file, authority
):
    def guarded(request):
        right = (request.headers["authorization"], request.headers["x-a"]) == ("Bearer k", "b")
        return document({"polled": flag(), "checkout": flag("off")}) if right else (401, {}, b"")

    site = await Site(guarded).start(nursery)
    async with FakeBackend({"streamed": in_set("a")}, tls=authority.server()) as backend:
        sources = [
            {"uri": str(flag_file), "provider": "fileinfo"},
            {"uri": f"{site.url}/f.json", "provider": "http", "interval": 1, "timeoutS": 5}
            | {"authHeader": "Bearer k", "headers": {"X-A": "b"}, "intervalSeed": "x"},
            {"uri": f"dns:///localhost:{backend.port}", "provider": "grpc", "tls": True}
            | {"certPath": authority.file, "providerID": "me", "selector": "flagSetId=a"}
            | {"maxMsgSize": 5242880},
        ]
        expected = {"checkout": "off", "polled": "on", "streamed": "on"}
        node = await nodes.prepare().start("--sources", json.dumps(sources))
        await node.until_serving(expected)
        [call] = backend.calls_to("SyncFlags")
        assert (call.request.provider_id, call.request.selector) == ("me", "flagSetId=a")

        sources[2]["uri"] = f"localhost:{backend.port}"  # So that flagd needs no DNS server.
        async with Flagd(sources=sources) as flagd, Grpclib(flagd) as grpc, grpc.sync() as stream:
            await stream.until(expected)
        ours = (await node.document())["flags"]
        assert ours["polled"] == stream.document["flags"]["polled"]
        assert ours["streamed"]["source"] == f"dns:///localhost:{backend.port}"


async def test_incremental_updates_replace_only_the_sets_that_they_name(nodes):
    async with FakeBackend({"a": in_set("one")}) as backend:
        options = {"uri": f"127.0.0.1:{backend.port}", "provider": "grpc"}
        node = await nodes.start(*translate(options | {"incrementalUpdates": True}))
        await node.until_serving({"a": "on"})
        await backend.publish({"b": in_set("two")})
        await node.until_serving({"a": "on", "b": "on"})
        await backend.publish({}, metadata={"flagSetId": "one"})
        await node.until_serving({"b": "on"})


async def test_a_key_given_as_the_provider_id_reaches_a_node(nodes, flag_file):
    origin = await nodes.start(flag_file, clients=[client("edge", "edge")])
    options = {"uri": f"127.0.0.1:{origin.port}", "provider": "grpc", "providerID": key_of("edge")}
    await (await nodes.start(*translate(options))).until_ready()


async def test_oauth_is_asked_for_as_flagd_asks(nodes, nursery):
    token = 200, {"content-type": "application/json"}, b'{"access_token": "t0ken"}'
    issuer = await Site(token).start(nursery)
    site = await Site(document({"a": flag()})).start(nursery)
    oauth = {"clientID": "me", "clientSecret": "a&b", "tokenURL": issuer.url}
    options = {"uri": f"{site.url}/f.json", "provider": "http", "oauth": oauth}
    await (await nodes.start(*translate(options))).until_ready()
    async with Flagd(sources=[options]):
        await eventually(lambda: len(site.requests) >= 2)
    ours, flagds = (sorted(request.body.split(b"&")) for request in issuer.requests[:2])
    assert ours == flagds
    assert {request.headers["authorization"] for request in site.requests} == {"Bearer t0ken"}


def test_go_reads_names_in_any_case_and_zero_as_nothing():
    [source] = read({"URI": "h:1", "Provider": "grpc", "ProviderId": "x", "headers": None})
    assert (source.uri, source.provider_id, source.supports_deltas) == ("grpc://h:1", "x", True)
    [source] = read({"uri": "http://h/f", "provider": "http", "interval": 0, "selector": "x=y"})
    assert (source.interval_secs, source.selector) == (5, "")


@pytest.mark.parametrize(
    ("given", "uri", "name"),
    [
        ({"uri": "h"}, "grpc://h:443", "h"),
        ({"uri": "dns:8015"}, "grpc://dns:8015", "dns:8015"),
        ({"uri": "[::1]:9", "tls": True}, "grpcs://[::1]:9", "[::1]:9"),
        ({"uri": "grpc://h:9", "tls": True}, "grpcs://h:9", "grpc://h:9"),
    ],
)
def test_grpc_targets(given, uri, name):
    [source] = read({"provider": "grpc", **given})
    assert (source.uri, source.source_name) == (uri, name)


def test_urls_that_differ_only_in_the_query_are_two_sources():
    sources = read(*({"uri": f"https://h/f?env={env}", "provider": "http"} for env in "ab"))
    assert [source.source_name for source in sources] == ["https://h/f", "https://h/f (2)"]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        *(({"provider": name}, name) for name in ("kubernetes", "gcs", "azblob", "s3")),
        *(({"uri": f"{name}:///x"}, f"{name}:") for name in ("unix", "xds", "envoy")),
        ({"selecter": "x"}, "selecter"),
        ({"tls": "yes"}, "tls"),
        ({"certPath": "ca.pem"}, "certPath"),
        ({"provider": None}, "provider"),
        ({"provider": "http"}, "http://"),
    ],
)
def test_what_cannot_work_is_refused_by_name(given, named):
    with pytest.raises(BadSetting, match=named):
        read({"uri": "h:1", "provider": "grpc"} | given)


async def test_a_missing_provider_stops_the_command_with_one_line():
    done = await run_relay("serve", "--sources", '[{"uri": "b/o", "provider": "s3"}]')
    assert done.returncode and len(done.stderr.splitlines()) == 1 and "'s3'" in done.stderr


@pytest.mark.parametrize(
    ("uri", "name", "port", "url"),
    [
        ("grpc://u:p@h", "h", 8015, "grpc://h"),
        ("GRPCS://h", "h", 443, "grpcs://h"),
        ("wss://u:p@h?sig=1", "wss://h", 443, "wss://h/v1/sync?sig=1"),
        (
            "http://h/f?sig=1&selector=a#x",
            "http://h/f?selector=a",
            80,
            "http://h/f?sig=1&selector=a",
        ),
    ],
)
def test_uris(uri, name, port, url):
    address = parse_address(uri)
    assert (address.name, address.port, address.url) == (name, port, url)
