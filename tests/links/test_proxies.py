"""Links through other people's proxies: nginx in front of a parent, and HTTPS_PROXY."""

import base64
import signal
import socket

import pytest
import trio

from tests.support.links import (
    PLAIN,
    SECURE,
    client,
    key_of,
    source,
    until_error,
    until_status,
    until_well,
    uri,
)
from tests.support.nginx import nginx
from tests.support.nodes import eventually, flag, free_port, write_flags
from tests.support.web import Proxy

IDLE_SECS = 2
HOST = "flags.test"


@pytest.mark.parametrize("scheme", ["grpc", "grpcs", "ws", "wss"])
async def test_heartbeats_hold_a_chain_open_through_nginx_which_cannot_fake_them(
    nodes, flag_file, tmp_path, authority, scheme
):
    origin = await nodes.spawn(flag_file, clients=[client("relay", "edge"), client("app")])
    tls = authority.issue() if scheme in SECURE else None
    trust = {"ca_file": authority.file} if tls else {}
    async with nginx(tmp_path / "nginx", origin, IDLE_SECS, tls) as front:
        options = source(scheme, front.port(scheme), "relay", **trust)
        relay = await nodes.start(options, heartbeat_secs=0.8)
        edge = await nodes.start(source("grpc", relay, "relay"))
        edge.key = relay.key = key_of("app")
        await edge.until_serving({"checkout": "on"})
        await trio.sleep(IDLE_SECS + 1)
        assert not front.ended(), "the first stream is still open"
        bulk = {f"bulk-{n}": flag("a", variants={"a": f"{n}" * 20_000}) for n in range(60)}
        write_flags(flag_file, bulk)
        await edge.until_serving(dict.fromkeys(bulk, "a"))

        origin.process.send_signal(signal.SIGSTOP)
        frozen_at = trio.current_time()
        await edge.until_health(state="stream_lost", ready=True)
        silent_for = trio.current_time() - frozen_at
        assert (await edge.health())["config_age_secs"] >= silent_for
        origin.process.send_signal(signal.SIGCONT)
        await until_well(relay)

        origin.write_config(clients=[client("relay", "edge")])
        await until_status(edge, 401, key_of("app"))
        origin.write_config(clients=[client("app")])
        await until_error(relay, "rejected our key", key=key_of("relay"))


@pytest.mark.parametrize("scheme", ["grpc", "ws"])
async def test_with_slow_heartbeats_nginx_cuts_the_stream_and_the_child_returns(
    nodes, flag_file, tmp_path, scheme
):
    origin = await nodes.start(flag_file)
    async with nginx(tmp_path / "nginx", origin, idle_secs=1) as front:
        child = await nodes.start(source(scheme, front.port(scheme)))
        await child.until_ready()
        await eventually(lambda: front.ended())
        write_flags(flag_file, {"checkout": flag("off")})
        await child.until_serving({"checkout": "off"})


class OnLoopback(trio.abc.HostnameResolver):
    async def getaddrinfo(self, host, port, *more):
        return socket.getaddrinfo("127.0.0.1", port, *more)

    async def getnameinfo(self, address, flags):
        return socket.getnameinfo(address, flags | socket.NI_NUMERICHOST)


@pytest.fixture
async def proxy(nursery, monkeypatch):
    """Loopback is never proxied, so the tests name another host, which leads there too."""
    trio.socket.set_custom_hostname_resolver(OnLoopback())
    proxy = await Proxy().start(nursery)
    for name in "NO_PROXY", "no_proxy", "https_proxy":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", f"http://user:s3cret%40@127.0.0.1:{proxy.port}")
    return proxy


@pytest.fixture(params=PLAIN + SECURE)
async def far(request, nodes, flag_file, authority):
    """A source on another host."""
    scheme = request.param
    secure = scheme in SECURE
    origin = await nodes.start(flag_file, **{"tls": authority.issue(HOST)} if secure else {})
    trust = {"ca_file": authority.file} if secure else {}
    return source(scheme, origin, "edge", uri=uri(scheme, origin, HOST), **trust)


async def test_a_link_goes_through_the_proxy_and_names_its_faults(
    nodes, proxy, far, monkeypatch, caplog
):
    proxy.refusal = 407
    child = await nodes.start(far, allow_anonymous=True)
    assert "HTTPS_PROXY" in await until_error(child, "407")
    proxy.refusal = None
    await child.until_serving({"checkout": "on"})
    head = proxy.heads[-1]
    assert HOST in head.splitlines()[0] and base64.b64encode(b"user:s3cret@").decode() in head
    assert head.startswith("CONNECT") or far["uri"].startswith("http://")

    for url in f"http://user:s3cret@127.0.0.1:{free_port()}", "socks5://user:s3cret@127.0.0.1":
        monkeypatch.setenv("HTTPS_PROXY", url)
        await until_error(await nodes.start(far, allow_anonymous=True), "HTTPS_PROXY")
    assert "s3cret" not in caplog.text


async def test_no_proxy_sends_a_link_direct(nodes, proxy, far, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/8, ::1, .test")
    await (await nodes.start(far)).until_ready()
    assert not proxy.heads
