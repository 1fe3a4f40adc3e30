"""Links through a CONNECT proxy on loopback, which alone knows where "flags.test" is."""

import traceback
from base64 import b64encode

import pytest
import trio

from relay.net.errors import LinkError
from relay.net.grpc_client import open_channel
from relay.net.http import Upgrade
from relay.net.proxy import proxy_for
from relay.net.websocket import open_websocket
from tests.net.harness import closed_port, peer_that, serving

CREDENTIALS = "user:s3cret%40"


def tunnel_to(served, requests):
    async def pipe(source, sink):
        async for data in source:
            await sink.send_all(data)
        await sink.send_eof()

    async def behave(client):
        requests.append(await client.receive_some())
        async with await trio.open_tcp_stream("127.0.0.1", served.number) as server:
            await client.send_all(b"HTTP/1.1 200 Connection established\r\n\r\n")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pipe, client, server)
                nursery.start_soon(pipe, server, client)

    return peer_that(behave)


@pytest.mark.parametrize("tls", [False, True])
async def test_grpc_and_websocket_go_through_the_tunnel(tls, authority, monkeypatch):
    async def greet(outlet):
        await outlet.send(b"hi")

    async def upgrade(request):
        assert request.headers["host"] == "flags.test:8015"
        assert "proxy-authorization" not in request.headers
        return Upgrade([], greet)

    requests = []
    server = authority.server("flags.test") if tls else None
    async with (
        serving(http=upgrade, grpc=greet, tls=server) as served,
        tunnel_to(served, requests) as number,
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{CREDENTIALS}@127.0.0.1:{number}")
        async with (
            open_channel("flags.test", 8015, tls=authority.client() if tls else None) as channel,
            channel.call("/a/b", max_message_bytes=10) as call,
        ):
            assert await call.receive() == b"hi"
        url = f"{'wss' if tls else 'ws'}://flags.test:8015"
        context = authority.client("http/1.1") if tls else None
        async with open_websocket(url, tls=context, max_message_bytes=10) as socket:
            assert await socket.receive() == b"hi"
    assert requests[0] == requests[1]
    assert requests[0].startswith(b"CONNECT flags.test:8015 HTTP/1.1\r\n")
    assert b"Proxy-Authorization: Basic %b\r\n" % b64encode(b"user:s3cret@") in requests[0]


async def failure_through(url, monkeypatch):
    monkeypatch.setenv("https_proxy", url)
    with pytest.raises(LinkError) as caught:
        async with open_channel("flags.test", 8015, tls=None):
            pass
    assert caught.value.kind == "proxy"
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (b"HTTP/1.1 407 s3cret\r\n\r\n", "other credentials"),
        (b"HTTP/1.1 403 No\r\n\r\n", "HTTP 403"),
        (b"s3cret\r\n\r\n", "no HTTP answer"),
        (b"", "no HTTP answer"),
    ],
)
async def test_a_refusal_is_named_without_the_credentials(reply, text, monkeypatch):
    async def behave(stream):
        await stream.receive_some()
        await stream.send_all(reply)

    async with peer_that(behave) as number:
        assert text in await failure_through(f"{CREDENTIALS}@127.0.0.1:{number}", monkeypatch)


async def test_a_proxy_that_cannot_be_used_is_named_without_the_credentials(monkeypatch):
    with closed_port() as sock:
        address = f"{CREDENTIALS}@127.0.0.1:{sock.getsockname()[1]}"
        assert "connection refused" in await failure_through(address, monkeypatch)
        for url in (f"socks5://{address}", f"http://{CREDENTIALS}", f"http://[{address}"):
            assert "not of the form" in await failure_through(url, monkeypatch)


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "flags.test", False),
        ("", "localhost", True),
        ("", "127.0.0.2", True),
        ("", "::1", True),
        ("*", "flags.test", True),
        ("a.test, FLAGS.test", "flags.test", True),
        ("flags.test", "eu.flags.test.", True),
        (".flags.test", "eu.flags.test", True),
        ("*.flags.test", "eu.flags.test", True),
        ("flags.test", "myflags.test", False),
        ("flags.test:8015", "flags.test", True),
        ("flags.test:443", "flags.test", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/30,2.7", "192.0.2.7", False),
        ("[2001:db8::1]:8015", "2001:db8::1", True),
        ("2001:db8::/32", "2001:db8::1", True),
    ],
)
def test_no_proxy(no_proxy, host, direct, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(host, 8015) is None) == direct
