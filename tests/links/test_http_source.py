"""Polling a server that is no node: ETags, encodings, ages, limits, redirects and OAuth."""

import gzip
import json
import ssl
from urllib.parse import parse_qs

import pytest

from relay.upstream.poll import jittered
from tests.support.links import until_error, until_well
from tests.support.nodes import flag
from tests.support.web import Site, document

ON, OFF = {"a": flag("on")}, {"a": flag("off")}
YAML = b"flags:\n  a: {state: ENABLED, variants: {on: true, off: false}, defaultVariant: off}\n"


@pytest.fixture
async def site(nursery):
    return await Site(document(ON, etag='"1"')).start(nursery)


async def poller(nodes, site, path="/flags", settings=None, **options):
    source = {"uri": site.url + path, "interval_secs": 0.02, **options}
    node = await nodes.start(source, allow_anonymous=True, **settings or {})
    return await node.until_ready()


async def test_it_sends_its_headers_and_the_etag_on_one_connection(nodes, site):
    await poller(nodes, site, "/f?v=1", client_secret="s3cret", headers={"X-Env": "prod "})
    last = await site.until_asked()
    assert "if-none-match" not in site.requests[0].headers
    assert (last.target, last.status, site.connections) == ("/f?v=1", 304, 1)
    expected = {"authorization": "Bearer s3cret", "x-env": "prod", "accept-encoding": "gzip"}
    assert last.headers.items() >= expected.items()


def test_nodes_do_not_poll_in_step_nor_later_than_asked():
    pauses = {jittered(10) for _ in range(100)}
    assert len(pauses) > 90 and min(pauses) >= 9 and max(pauses) <= 10


@pytest.mark.parametrize(
    ("path", "headers", "body"),
    [
        ("/f", {"content-encoding": "gzip"}, gzip.compress(document(OFF)[2])),
        ("/f", {"transfer-encoding": "chunked"}, b"\xef\xbb\xbf" + document(OFF)[2]),
        ("/f.YML", {"content-type": "text/plain"}, YAML),
        ("/f", {"content-type": "application/x-yaml; charset=utf-8"}, YAML),
    ],
    ids=["gzip", "chunks and a BOM", "YAML by name", "YAML by type"],
)
async def test_each_form_of_document(nodes, site, path, headers, body):
    site.answer = 200, headers, body
    await (await poller(nodes, site, path)).until_serving({"a": "off"})


GZIP = {"content-encoding": "gzip"}
FAULTS = {
    "half a document": (200, {}, b'{"flags": {', "refused"),
    "no flags member": (200, {}, b"{}", "refused"),
    "an HTML page": (200, {"content-type": "text/html"}, b"<html>", "refused"),
    "a bad flag": (*document({"a": flag("typo")}), "typo"),
    "cut gzip": (200, GZIP, gzip.compress(document(OFF)[2])[:-6], "gzip is damaged"),
    "a gzip bomb": (200, GZIP, gzip.compress(b" " * 5_000_000), "limit"),
    "brotli": (200, {"content-encoding": "br"}, b"?", "encoded as 'br'"),
    "too long": (200, {}, b" " * 100_000, "limit"),
    "too many chunks": (200, {"transfer-encoding": "chunked"}, b" " * 100_000, "limit"),
    "an error": (500, {}, b"", "HTTP 500"),
    "no content": (204, {}, b"", "HTTP 204"),
    "endless redirects": (302, {"location": "/again"}, b"", "more than 5 times"),
    "a redirect to a file": (302, {"location": "file:///flags.json"}, b"", "redirects"),
    "a redirect to nonsense": (302, {"location": "http://127.0.0.1:port/"}, b"", "redirects"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_bad_answer_is_named_and_neither_it_nor_its_etag_is_kept(nodes, site, fault):
    node = await poller(nodes, site, settings={"max_document_bytes": 50_000})
    status, headers, body, cause = FAULTS[fault]
    site.answer = status, headers | {"etag": '"2"'}, body
    await until_error(node, cause)
    assert (await site.until_asked()).headers.get("if-none-match") != '"2"'
    await node.until_serving({"a": "on"})
    await node.until_health(state="stream_lost")

    site.answer = document(OFF, etag='"2"')
    await node.until_serving({"a": "off"})
    await until_well(node)


async def test_a_304_for_the_last_good_body_ends_a_fault(nodes, site):
    node, good = await poller(nodes, site), site.answer
    site.answer = 200, {}, b"junk"
    await until_error(node, "refused")
    site.answer = good
    await until_well(node)
    assert site.requests[-1].status == 304


async def test_a_poll_has_a_time_limit(nodes, site):
    node = await poller(nodes, site, timeout_secs=0.5)
    site.answer = None
    await until_error(node, "took more than 0.5 s")


async def test_source_and_age_come_from_each_answer(nodes, site):
    async def claim_after(**headers):
        site.answer = document(ON, etag='"1"', **headers)
        await site.until_asked(3)
        health = await node.health()
        return health["config_source"], health["config_age_secs"] // 100 * 100

    node = await poller(nodes, site)
    assert await claim_after() == ("stream", 0)
    assert await claim_after(Age="200") == ("stream", 200)
    assert await claim_after(Age="100, 300.5") == ("stream", 300)
    assert await claim_after(Age="9" * 400) == ("stream", 10**10)
    old = {"FluxGate_Config_Source": "bootstrap", "FluxGate_Config_Age": "500"}
    assert await claim_after(**old, Age="200") == ("bootstrap", 700)
    assert await claim_after() == ("bootstrap", 500), "a bare 304 does not make them fresh"
    fresh = {"FluxGate_Config_Source": "stream", "FluxGate_Config_Age": "0"}
    assert await claim_after(**fresh) == ("stream", 0)
    assert {request.status for request in site.requests[1:]} == {304}


async def test_a_stale_replica_behind_the_url_rolls_nothing_back(nodes, site):
    node = await poller(nodes, site)
    site.answer = document(OFF, etag='"0"', FluxGate_Config_Age="600")
    await until_error(node, "older than ours")
    await site.until_asked()
    await node.until_serving({"a": "on"})
    site.answer = document(OFF, etag='"0"', FluxGate_Config_Age="0")
    await node.until_serving({"a": "off"})


async def test_an_empty_set_is_doubted_only_after_a_lost_connection(nodes, site):
    site.answer = document(ON, connection="close")
    node = await poller(nodes, site)
    site.answer = document({}, connection="close")
    await node.until_serving({})

    site.answer = document(ON)
    await node.until_serving({"a": "on"})
    site.hang_up()
    site.answer = document({})
    await until_error(node, "empty_grace_secs")
    await node.until_serving({"a": "on"})


async def test_credentials_follow_a_redirect_only_on_their_own_host(nodes, nursery, authority):
    def asking_for_a_certificate():
        context = authority.server()
        context.load_verify_locations(authority.file)
        context.verify_mode = ssl.CERT_OPTIONAL
        return context

    def redirect(request):
        onward = "/moved" if request.target.startswith("/flags") else f"{other.url}/there"
        return 307, {"location": onward, "set-cookie": "session=s3cret"}, b""

    other = await Site(document(ON), asking_for_a_certificate()).start(nursery)
    home = await Site(redirect, asking_for_a_certificate()).start(nursery)
    options = {"client_secret": "s3cret", "headers": {"X-Token": "s3cret"}}
    options |= {"ca_file": authority.file, **authority.issue("edge.test")}
    await poller(nodes, home, "/flags?token=s3cret", **options)
    moved = home.requests[1]
    assert moved.headers["x-token"] == "s3cret" and moved.certificate
    assert "s3cret" not in str(other.requests[0]) and not other.requests[0].certificate


async def test_https_is_not_redirected_to_http(nodes, nursery, site, authority):
    home = await Site((302, {"location": site.url}, b""), authority.server()).start(nursery)
    node = await nodes.start({"uri": home.url, "ca_file": authority.file})
    await until_error(node, "not https")
    assert not site.requests


async def test_an_oauth_token_is_fetched_kept_and_replaced(nodes, nursery, site, tmp_path):
    valid = set()

    def issue(request):
        form = parse_qs(request.body.decode())
        assert form["grant_type"] == ["client_credentials"] and form["client_id"] == ["me"]
        if form["client_secret"] != ["right"]:
            return 401, {}, b""
        token = f"token-{len(issuer.requests)}"
        valid.add(f"Bearer {token}")
        return 200, {}, json.dumps({"access_token": token, "expires_in": lifetime}).encode()

    issuer, lifetime = await Site(issue).start(nursery), 3600
    site.answer = lambda r: document(ON) if r.headers["authorization"] in valid else (401, {}, b"")
    (tmp_path / "client-id").write_text("me\n")
    (tmp_path / "client-secret").write_text("wrong\n")
    oauth = {"token_url": issuer.url, "client_dir": str(tmp_path)}
    node = await nodes.start({"uri": site.url, "interval_secs": 0.02, "oauth": oauth})
    await until_error(node, "no token from the OAuth server")
    (tmp_path / "client-secret").write_text("right\n")
    await node.until_serving({"a": "on"})
    await site.until_asked(3)
    assert len(valid) == 1

    lifetime = 0.01
    valid.clear()
    await issuer.until_asked(3)
    await until_well(node)
