"""GET /v1/flags."""

import gzip
import json
import time
from email.utils import formatdate
from urllib.parse import quote

import pytest
import trio

from tests.support.backend import snapshot
from tests.support.grpc_clients import Grpcio
from tests.support.nodes import defaults, eventually, flag, in_set, write_flags

PATH = "/v1/flags"
FLAGS = {"a": in_set("a"), "b": in_set("b"), "c": in_set("c"), "é <&>": in_set("é +")}


@pytest.fixture
async def node(nodes, flag_file):
    return await nodes.start(write_flags(flag_file, FLAGS))


async def exchange(node, head):
    """Send a request as it is written, and return the head and body of the response."""
    async with await trio.open_tcp_stream("127.0.0.1", node.port) as stream:
        await stream.send_all(head + b"\r\nHost: test\r\nConnection: close\r\n\r\n")
        head, _, body = b"".join([data async for data in stream]).partition(b"\r\n\r\n")
    return head.decode().lower(), body


async def usable_date(node, path=PATH):
    """A Last-Modified that earns a 304, as it does once the second of the change is over."""

    async def dated():
        date = (await node.get(path)).headers["Last-Modified"]
        assert (await node.get(path, headers={"If-Modified-Since": date})).status_code == 304
        return date

    return await eventually(dated)


@pytest.mark.parametrize("selector", ["", "flagSetId=a"])
async def test_the_body_is_what_fetch_all_flags_returns_on_the_same_port(node, selector):
    response = await node.get(PATH, params={"selector": selector})
    async with Grpcio(node) as client:
        assert response.text == await client.fetch(selector)
    assert response.http_version == "HTTP/1.1"
    assert response.headers["Content-Type"].startswith("application/json")


@pytest.mark.parametrize(
    ("path", "header", "keys"),
    [
        ("", None, list(FLAGS)),
        ("/", None, list(FLAGS)),
        ("?selector=flagSetId=c", None, ["c"]),
        ("/flagSetId%3Db?selector=flagSetId=c", None, ["b"]),
        ("/flagSetId%3Db?selector=flagSetId=c", "flagSetId=a", ["a"]),
        ("/flagSetId%3D%C3%A9%20+", None, ["é <&>"]),
        ("?selector=flagSetId%3D%C3%A9+%2B", None, ["é <&>"]),
        ("", "flagSetId=é +".encode(), ["é <&>"]),
        ("/flagSetId%3Dempty-set", None, []),
        ("/source%3Dunknown.json", None, []),
    ],
)
async def test_the_selector_is_the_header_else_the_segment_else_the_query(node, path, header, keys):
    response = await node.get(PATH + path, headers=header and {"Flagd-Selector": header})
    assert (response.status_code, list(response.json()["flags"])) == (200, keys)


async def test_a_source_is_one_escaped_segment_and_keeps_its_extension(node, flag_file):
    response = await node.get(f"{PATH}/{quote(f'source={flag_file}', safe='')}")
    assert list(response.json()["flags"]) == list(FLAGS)
    response = await node.get(f"{PATH}/source={flag_file}")
    assert response.status_code == 404 and "%2F" in response.text


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"/flagSetId%3D%01 HTTP/1.1", 400),
        (b"/flagSetId%3D%FF HTTP/1.1", 400),
        (b"?selector=bogus=%0A HTTP/1.1", 400),
        (b"?selector=%C3 HTTP/1.1", 400),
        (b" HTTP/1.1\r\nFlagd-Selector: flagSetId=\xff", 400),
        (b"/bogus%3D1 HTTP/1.1", 404),
        (b"?selector=bogus=1 HTTP/1.1", 404),
        (b" HTTP/1.1\r\nFlagd-Selector: bogus=1", 404),
    ],
)
async def test_a_malformed_selector_is_400_and_an_unknown_filter_404(node, rest, status):
    head, body = await exchange(node, b"GET /v1/flags" + rest)
    assert head.startswith(f"http/1.1 {status}") and b"selector" in body


async def test_an_etag_is_exact_for_its_selector(node, flag_file):
    async def etags():
        return [(await node.get(f"{PATH}/flagSetId={name}")).headers["ETag"] for name in "ab"]

    before = await etags()
    write_flags(flag_file, FLAGS | {"b": in_set("b", "off")})
    await node.until_serving({"b": "off"}, "flagSetId=b")
    after = await etags()
    assert before[0] == after[0] and len({*before, *after}) == 3


async def test_the_same_flags_have_the_same_etag_on_every_node_and_after_a_restart(nodes, node):
    edge = await nodes.start(node)
    responses = [await node.get(PATH), await edge.get(PATH)]
    await node.stop()
    responses.append(await (await node.start()).get(PATH))
    assert len({(each.headers["ETag"], each.content) for each in responses}) == 1


@pytest.mark.parametrize(
    ("form", "status"),
    [("{}", 304), ("W/{}", 304), ('"other", W/{} ', 304), ("*", 304), ('"other"', 200)],
)
async def test_if_none_match(node, form, status):
    first = await node.get(PATH)
    second = await node.get(
        PATH, headers={"If-None-Match": form.format(first.headers["ETag"]).strip()}
    )
    assert (second.status_code, second.content) == (status, b"" if status == 304 else first.content)
    for response in (first, second):
        assert response.headers["ETag"] == first.headers["ETag"]
        assert response.headers["Cache-Control"] == "private, no-cache"
        assert response.headers["FluxGate-Config-Source"] == "stream"
        assert response.headers["FluxGate-Config-Age"] == "0"
        assert {"Flagd-Selector", "Accept-Encoding"} <= set(response.headers["Vary"].split(", "))


async def test_if_none_match_beats_if_modified_since(node):
    etag, future = (await node.get(PATH)).headers["ETag"], formatdate(time.time() + 99, usegmt=True)
    for headers, status in [
        ({"If-Modified-Since": future}, 304),
        ({"If-Modified-Since": future, "If-None-Match": '"other"'}, 200),
        ({"If-Modified-Since": formatdate(0, usegmt=True), "If-None-Match": etag}, 304),
        ({"If-Modified-Since": "yesterday"}, 200),
        ({"If-Modified-Since": "Mon, 01 Jan 99999999999999999999 00:00:00 GMT"}, 200),
    ]:
        assert (await node.get(PATH, headers=headers)).status_code == status


async def test_last_modified_follows_any_flag_but_not_an_identical_resync(nodes, backend):
    await backend.publish(FLAGS)
    node, path = await nodes.start(backend), f"{PATH}/flagSetId=a"
    since = {"If-Modified-Since": await usable_date(node, path)}
    await backend.stop()
    await node.until_health(state="stream_lost")
    await backend.start()
    await node.until_health(state="live")
    assert (await node.get(path, headers=since)).status_code == 304

    await backend.publish(FLAGS | {"b": in_set("b", "off")})
    await node.until_serving({"b": "off"}, "flagSetId=b")
    assert (await node.get(path, headers=since)).status_code == 200


async def test_last_modified_follows_a_flag_that_only_a_selector_shows(nodes, flag_file):
    def write(default):
        return write_flags(flag_file, [in_set("a", default, key="k"), in_set("b", key="k")])

    node, path = await nodes.start(write("on")), f"{PATH}/flagSetId=a"
    since = {"If-Modified-Since": await usable_date(node, path)}
    write("off")
    await node.until_serving({"k": "off"}, "flagSetId=a")
    assert (await node.get(path, headers=since)).status_code == 200


async def test_changes_within_one_second_never_give_a_stale_304(nodes, backend, flag_file):
    node = await nodes.start(backend)
    async with Grpcio(node) as client, client.sync() as stream:
        await stream.next()
        for number in range(20):
            since = {"If-Modified-Since": (await node.get(PATH)).headers["Last-Modified"]}
            await backend.send(snapshot({str(number): flag()}))
            await stream.next()
            assert (await node.get(PATH, headers=since)).status_code == 200

    origin = await nodes.start(flag_file)
    for number in range(5):
        since = {"If-Modified-Since": (await origin.get(PATH)).headers["Last-Modified"]}
        await origin.stop()
        write_flags(flag_file, {str(number): flag()})
        assert (await (await origin.start()).get(PATH, headers=since)).status_code == 200


async def test_head_has_the_length_and_no_body_and_other_methods_are_refused(node):
    length = len((await node.get(PATH)).content)
    head, body = await exchange(node, b"HEAD /v1/flags HTTP/1.1")
    assert f"content-length: {length}\r\n" in head + "\r\n" and "etag" in head and not body
    response = await node.request("POST", PATH)
    assert (response.status_code, response.headers["Allow"]) == (405, "GET, HEAD")


@pytest.mark.parametrize(
    ("accepted", "compressed"),
    [
        (b"gzip", True),
        (b"br, GZIP; q=0.5", True),
        (b"*", True),
        (b"gzip;q=1.0", True),
        (b"identity", False),
        (b"gzip;q=0", False),
        (b"gzip; q=0.000, *", False),
    ],
)
async def test_gzip_is_for_those_who_accept_it(node, accepted, compressed):
    head, body = await exchange(node, b"GET /v1/flags HTTP/1.1\r\nAccept-Encoding: " + accepted)
    assert ("content-encoding: gzip" in head) == compressed
    assert json.loads(gzip.decompress(body) if compressed else body) == await node.document()


async def test_gzip_is_made_once_however_many_ask(node, monkeypatch):
    calls, compress = [], gzip.compress
    monkeypatch.setattr(gzip, "compress", lambda *a, **k: calls.append(a) or compress(*a, **k))
    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(exchange, node, b"GET /v1/flags HTTP/1.1\r\nAccept-Encoding: gzip")
    assert len(calls) == 1


async def test_it_can_be_turned_off_alone(nodes, flag_file):
    node = await nodes.start(flag_file, sync_http_enabled=False)
    assert (await node.get(PATH)).status_code == 404
    await node.until_ready()
    await (await nodes.start(f"ws://127.0.0.1:{node.port}")).until_serving({"checkout": "on"})
    async with Grpcio(node) as client:
        assert "checkout" in await client.fetch()


async def test_during_start_up_a_request_waits_for_flags(nodes, nursery, backend):
    backend.opening, answers = [], []
    node = await nodes.start(backend, startup_wait_secs=60)

    async def poll():
        answers.append(await node.get(PATH))

    nursery.start_soon(poll)
    await backend.until_streams()
    await node.until_health(state="starting")
    assert not answers
    await backend.publish({"f": flag()})
    [response] = await eventually(lambda: answers)
    assert defaults(response.json()) == {"f": "on"}
