import httpx
import pytest
import trio

from relay.net import http_request
from relay.net.http import MAX_BODY_BYTES, MAX_HEAD_BYTES, EventStream, Response
from tests.net.harness import (
    BIG,
    GET,
    HUGE,
    connect,
    exchange,
    read_to_end,
    receive,
    responses,
    serving,
    until,
)

POST = b"POST / HTTP/1.1\r\nHost: a\r\n"


class Recorder(list):
    async def __call__(self, request):
        self.append(request)
        return Response(413 if request.too_large else 200, body=b"%d" % len(self))


def always(answer):
    async def handler(request):
        return answer

    return handler


async def test_a_request_reaches_the_handler_as_it_was_sent():
    seen = Recorder()
    headers = [("X-Name", "Zoë".encode()), ("X-Twice", "a"), ("x-twice", "b"), ("X-Odd", b"\xff")]
    async with serving(http=seen) as served, httpx.AsyncClient() as client:
        url = f"http://{served.address}/a%2Fb?c=%20&d"
        response = await client.put(url, headers=headers, content=b"body")
    (request,) = seen
    assert (request.method, request.path, request.query) == ("PUT", "/a%2Fb", "c=%20&d")
    assert [request.headers[f"x-{n}"] for n in ("name", "twice", "odd")] == [
        "Zoë",
        "a, b",
        "\udcff",
    ]
    assert request.body == b"body"
    assert request.peer.address.startswith("127.0.0.1:")
    assert not request.peer.tls
    assert response.reason_phrase == "OK"
    assert response.headers["date"].endswith(" GMT")


async def test_a_target_in_absolute_form_gives_its_path():
    seen = Recorder()
    async with serving(http=seen) as served:
        await exchange(served, GET.replace(b"/", b"http://a:1/b/c?d", 1))
    assert (seen[0].path, seen[0].query) == ("/b/c", "d")


async def test_a_repeated_head_is_parsed_once_and_its_bodies_are_kept_apart():
    seen = Recorder()
    sized = POST + b"Content-Length: 2\r\n\r\n"
    other = sized.replace(b"Host: a", b"Host: b")
    async with serving(http=seen) as served:
        await exchange(served, sized + b"ab" + sized + b"cd" + other + b"ef")
        await exchange(served, sized + b"\r\n")
    assert seen[0].headers is seen[1].headers is seen[3].headers
    assert seen[0].peer != seen[3].peer
    assert [(request.headers["host"], request.body) for request in seen] == [
        ("a", b"ab"),
        ("a", b"cd"),
        ("b", b"ef"),
        ("a", b"\r\n"),
    ]


async def test_only_so_many_heads_are_remembered_and_only_small_ones(monkeypatch):
    monkeypatch.setattr(http_request, "KNOWN_HEADS", 5)
    monkeypatch.setattr(http_request, "_known", known := {})
    long, busy = b"X: " + b"a" * 3000 + b"\r\n", b"".join(b"%d:\r\n" % n for n in range(40))
    async with serving() as served:
        data = await exchange(served, POST + long + b"\r\n" + POST + busy + b"\r\n")
        assert [status for status, *_ in responses(data)] == [200, 200]
        assert not known
        await exchange(served, b"".join(POST + b"X: %d\r\n\r\n" % n for n in range(23)))
    assert 0 < len(known) <= 5


async def test_pipelined_requests_are_answered_in_order_wherever_they_are_cut():
    async def reflect(request):
        return Response(200, body=request.method.encode() + request.body)

    chunked = POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n1\r\ny\r\n0\r\n\r\n"
    sized = POST + b"Content-Length: 1\r\n\r\n"
    text = GET + GET + chunked + b"\r\n" + sized + b"1" + sized + b"2"
    async with serving(http=reflect) as served:
        for cut in range(1, len(text)):
            async with connect(served) as stream:
                await stream.send_all(text[:cut])
                await trio.testing.wait_all_tasks_blocked()
                await stream.send_all(text[cut:])
                await stream.send_eof()
                bodies = [body for *_, body in responses(await read_to_end(stream))]
            assert bodies == [b"GET", b"GET", b"POSTxy", b"POST1", b"POST2"]


async def test_a_long_pipeline_does_not_starve_other_tasks():
    turns, seen = 0, set()

    async def note(request):
        seen.add(turns)
        return Response(204)

    async with serving(http=note) as served, connect(served) as stream:
        await stream.send_all(GET * 500)
        await stream.send_eof()
        while turns < 5000:
            turns += 1
            await trio.lowlevel.checkpoint()
        assert len(responses(await read_to_end(stream))) == 500
    assert len(seen) > 200


async def test_a_connection_is_reused_after_65_idle_seconds_but_not_after_620(mock_clock):
    async with serving() as served, connect(served) as stream:
        for pause in (0, 65, 619):
            mock_clock.jump(pause)
            await trio.testing.wait_all_tasks_blocked()
            await stream.send_all(GET)
            assert responses(await receive(stream))[0][0] == 200
        mock_clock.jump(621)
        assert await receive(stream) == b""


async def test_a_slow_handler_is_not_an_idle_connection():
    async def slow(request):
        await trio.sleep(0.3)
        return Response(200)

    async with serving(http=slow, idle_secs=0.1) as served:
        assert len(responses(await exchange(served, GET * 2))) == 2


@pytest.mark.parametrize(
    ("method", "status", "length"), [("HEAD", 200, b"4"), ("GET", 304, None), ("GET", 204, None)]
)
async def test_some_responses_have_no_body(method, status, length):
    async with serving(http=always(Response(status, body=b"body"))) as served:
        data = await exchange(served, GET.replace(b"GET", method.encode()) * 2)
    found = [(headers.get(b"content-length"), body) for _, headers, body in responses(data, method)]
    assert found == [(length, b"")] * 2


@pytest.mark.parametrize("text", [b"GET / HTTP/1.0\r\n\r\n", GET[:-2] + b"Connection: CLOSE\n\n"])
async def test_the_connection_closes_when_the_client_expects_it(text):
    async with serving() as served, connect(served) as stream:
        await stream.send_all(text)
        assert responses(await read_to_end(stream))[0][1][b"connection"] == b"close"


async def test_a_header_value_cannot_split_the_response():
    response = Response(200, [("X-Flag", "a\r\nSet-Cookie: b\n\n\0c")])
    async with serving(http=always(response)) as served:
        ((_, headers, body),) = responses(await exchange(served, GET))
    assert headers[b"x-flag"] == b"a  Set-Cookie: b   c"
    assert body == b""


@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 431), (100_000, 431)])
async def test_the_limit_on_a_head(extra, status):
    padding = b"a" * (MAX_HEAD_BYTES - len(GET) + extra)
    async with serving() as served:
        data = await exchange(served, GET.replace(b"/", b"/" + padding, 1))
    assert responses(data)[0][0] == status


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413)])
async def test_the_limit_on_a_body(chunked, extra, status):
    body = BIG[: MAX_BODY_BYTES + extra]

    async def chunks():
        yield body

    seen = Recorder()
    async with serving(http=seen) as served, httpx.AsyncClient() as client:
        content = chunks() if chunked else body
        response = await client.post(f"http://{served.address}", content=content)
    assert response.status_code == status
    assert seen[0].body == (b"" if extra else body)
    assert ("connection" in response.headers) == bool(extra)


async def test_a_client_that_expects_100_is_told_to_go_on_only_if_its_body_fits():
    expecting = POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    async with serving(http=Recorder()) as served, connect(served) as stream:
        chunked = POST + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
        for head, body in [(expecting % 2, b"ok"), (chunked, b"0\r\n\r\n")] * 2:
            await stream.send_all(head)
            assert await receive(stream) == b"HTTP/1.1 100 Continue\r\n\r\n"
            await stream.send_all(body)
            assert (await receive(stream)).startswith(b"HTTP/1.1 200")
        await stream.send_all(expecting % 2_000_000)
        assert (await receive(stream)).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        (b"nonsense\r\n\r\n", 400, b"illegal request line"),
        (b"GET / HTTP/1.1\r\n\r\n", 400, b"Host"),
        (POST + b"Authorization Bearer secret\r\n\r\n", 400, b"illegal header line"),
        (POST + b"Content-Length: 5\r\n\r\nab", 400, b"cut short"),
        (POST + b"Content-Length: -1\r\n\r\n", 400, b"Content-Length"),
        (POST + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n", 400, b"Content-Length"),
        (POST + b"Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n", 400, b"both"),
        (POST + b"Transfer-Encoding: gzip\r\n\r\n", 501, b"Transfer-Encoding"),
    ],
    ids=lambda value: str(value)[-30:],
)
async def test_a_malformed_request_is_told_why(text, status, cause):
    async with serving() as served:
        ((found, _, body),) = responses(await exchange(served, text))
    assert found == status
    assert cause in body
    assert b"secret" not in body


async def test_a_failing_handler_gives_500_and_a_traceback(tracebacks):
    async def fail(request):
        raise KeyError("private detail")

    async with serving(http=fail) as served:
        ((status, _, body),) = responses(await exchange(served, GET))
    assert status == 500
    assert b"private" not in body
    assert "KeyError: 'private detail'" in tracebacks.pop()


async def test_a_reader_that_stalls_is_dropped_and_one_that_reads_is_not():
    async with (
        serving(http=always(Response(200, body=HUGE)), stall_secs=0.5) as served,
        connect(served) as stalled,
    ):
        await stalled.send_all(GET)
        await until(lambda: served.port.connections)
        assert (await exchange(served, GET)).endswith(HUGE)
        await until(lambda: not served.port.connections)
        assert len(await read_to_end(stalled)) < len(HUGE)


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
async def test_an_event_stream_carries_its_messages_as_they_are(version):
    async def run(outlet):
        outlet.send_nowait(b"data: ", b"", b"1\n\n")
        outlet.send_nowait(b"")
        outlet.send_nowait(BIG, b"\n\n")

    async with serving(http=always(EventStream([], run))) as served, connect(served) as stream:
        await stream.send_all(GET.replace(b"1.1", version))
        ((_, headers, body),) = responses(await read_to_end(stream))
    assert body == b"data: 1\n\n" + BIG + b"\n\n"
    assert headers[b"content-type"] == b"text/event-stream"
    assert (b"transfer-encoding" in headers) == (version == b"1.1")


async def test_an_event_stream_that_fails_is_logged_and_does_not_look_whole(tracebacks):
    async def run(outlet):
        outlet.send_nowait(b"data: 1\n\n")
        raise OSError("not the client's doing")

    async with serving(http=always(EventStream([], run))) as served, connect(served) as stream:
        await stream.send_all(GET)
        assert (await read_to_end(stream)).endswith(b"data: 1\n\n\r\n")
    assert "not the client's doing" in tracebacks.pop()


async def test_a_later_request_that_trickles_in_gets_408(mock_clock):
    async with serving() as served, connect(served) as stream:
        await stream.send_all(GET + POST)
        assert (await receive(stream)).endswith(b"hello")
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(31)
        assert responses(await read_to_end(stream))[0][0] == 408
