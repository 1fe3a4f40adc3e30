"""Who is at the other end of a connection."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Peer:
    address: str
    """`host:port`, with an IPv6 host in brackets."""

    certificate_names: tuple[str, ...] = ()
    """The common name and the DNS and URI names of a verified client certificate."""

    tls: bool = False


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
