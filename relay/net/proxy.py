"""HTTPS_PROXY and NO_PROXY, read as Go and curl read them. No error quotes the proxy's URL."""

import ipaddress
import os
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from relay.net.errors import LinkError
from relay.net.link import Link
from relay.net.peer import join_address


@dataclass(frozen=True, slots=True)
class Proxy:
    host: str
    port: int
    authorization: bytes | None = field(repr=False)


def proxy_for(host: str, port: int) -> Proxy | None:
    """Return the proxy to tunnel through. As in gRPC, it serves plaintext links too."""
    url = _variable("HTTPS_PROXY")
    if not url or is_exempt(host, port):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        proxy_host, proxy_port = parts.hostname, parts.port or 80
    except ValueError:
        proxy_host = None
    if not proxy_host or parts.scheme != "http":
        raise LinkError("HTTPS_PROXY is not of the form http://[USER:PASSWORD@]HOST:PORT", "proxy")
    authorization = None
    if parts.username is not None:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        authorization = b"Basic " + b64encode(credentials)
    return Proxy(proxy_host, proxy_port, authorization)


def is_exempt(host: str, port: int) -> bool:
    """Say whether a host is reached directly: it is on loopback, or NO_PROXY covers it."""
    host = host.lower().rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if host == "localhost" or (address and address.is_loopback):
        return True
    for entry in _variable("NO_PROXY").lower().replace(",", " ").split():
        name = entry.removesuffix(f":{port}") if entry.count(":") == 1 or "]" in entry else entry
        if name == "*":
            return True
        if address is None:
            if f".{host}".endswith(f".{name.removeprefix('*').strip('.')}"):
                return True
        elif _in_network(address, name.strip("[]")):
            return True
    return False


async def open_tunnel(link: Link, proxy: Proxy, host: str, port: int) -> None:
    """Ask the proxy at the other end of the link to connect it to a host."""
    target = join_address(host.encode("idna").decode(), port)
    headers = [(b"Host", target.encode())]
    if proxy.authorization:
        headers.append((b"Proxy-Authorization", proxy.authorization))
    http = h11.Connection(h11.CLIENT)
    try:
        link.write(http.send(h11.Request(method="CONNECT", target=target, headers=headers)))
        http.send(h11.EndOfMessage())
        while not isinstance(reply := http.next_event(), h11.Response):
            if reply is h11.NEED_DATA:
                http.receive_data(await link.receive())
    except h11.ProtocolError:
        raise LinkError("the HTTPS_PROXY gave no HTTP answer to CONNECT", "proxy") from None
    if reply.status_code == 407:
        raise LinkError("the HTTPS_PROXY wants other credentials (HTTP 407)", "proxy")
    if reply.status_code >= 300:
        raise LinkError(f"the HTTPS_PROXY refused to connect (HTTP {reply.status_code})", "proxy")
    link.unread(http.trailing_data[0])


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.lower(), "")).strip()


def _in_network(address: ipaddress.IPv4Address | ipaddress.IPv6Address, network: str) -> bool:
    try:
        return address in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
