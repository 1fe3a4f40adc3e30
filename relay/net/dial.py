"""Outgoing connections: a fresh DNS look-up, the proxy if one is set, then TLS."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from relay.net.errors import WANTS_TLS, LinkError, explain
from relay.net.link import Link
from relay.net.poller import open_poller
from relay.net.proxy import is_exempt, open_tunnel, proxy_for

CONNECT_SECS = 10  # For DNS, TCP, a proxy and TLS together. It allows for a few lost packets.
READ_BYTES = 256 * 1024  # Upstream sends snapshots.


@asynccontextmanager
async def dial(
    host: str, port: int, *, tls: ssl.SSLContext | None, server_name: str | None = None
) -> AsyncIterator[Link]:
    """Connect, or raise LinkError. The certificate must be for `server_name`, or else `host`."""
    proxy = None if server_name and is_exempt(server_name, port) else proxy_for(host, port)
    async with AsyncExitStack() as stack:
        at_proxy = proxy is not None
        try:
            poller = await stack.enter_async_context(open_poller())
            with trio.fail_after(CONNECT_SECS):
                address = (proxy.host, proxy.port) if proxy else (host, port)
                stream = await trio.open_tcp_stream(*address)
                sock = socket.socket(fileno=stream.socket.detach())
                link = stack.enter_context(Link(sock, poller, read_bytes=READ_BYTES))
                if proxy:
                    await open_tunnel(link, proxy, host, port)
                    at_proxy = False
                if tls:
                    await link.start_tls(tls, server_name or host)
        except UnicodeError:
            raise LinkError("the host name is not valid in DNS", "dns") from None
        except (OSError, trio.TooSlowError) as error:
            if at_proxy:
                raise LinkError(f"cannot use HTTPS_PROXY: {explain(error)}", "proxy") from error
            raise explain(error) from error
        yield link


def reject_tls_reply(first: bytes) -> None:
    """Raise LinkError if a peer's first bytes are how a TLS port answers plaintext."""
    # A TLS alert; or the 400 of nginx, of Go or of this program, which all use the word.
    if first.startswith(b"\x15\x03") or (first[8:13] == b" 400 " and b" HTTPS " in first):
        raise LinkError(WANTS_TLS, "tls_required")
