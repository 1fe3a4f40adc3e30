"""What a source's URI means."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from relay.config.errors import BadSetting
from relay.flags.names import without_credentials

type Transport = Literal["grpc", "http", "websocket"]

_SCHEMES: dict[str, tuple[Transport, bool, int]] = {
    "grpc": ("grpc", False, 8015),
    "grpcs": ("grpc", True, 443),
    "http": ("http", False, 80),
    "https": ("http", True, 443),
    "ws": ("websocket", False, 80),
    "wss": ("websocket", True, 443),
}
_SUPPORTED = "a file, grpc://, grpcs://, http://, https://, ws:// or wss://"


@dataclass(frozen=True)
class FileAddress:
    name: str
    path: Path


@dataclass(frozen=True)
class Address:
    name: str
    """As flagd spells the source, with no credentials."""
    transport: Transport
    secure: bool
    host: str
    port: int
    url: str = field(repr=False)
    """With no user or password, but with a query that may hold a token."""
    authorization: str | None = field(repr=False)
    """The header for a user and password given in the URI."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """Each part of the URI that may be one."""


def parse_address(uri: str) -> Address | FileAddress:
    if uri.startswith("core.openfeature.dev/"):
        raise BadSetting(f"Kubernetes sources are not supported; use {_SUPPORTED}")
    scheme, separator, _ = uri.partition("://")
    if uri.startswith("file:") or not separator:
        name = uri.removeprefix("file:")
        if not name or "\0" in name:
            raise BadSetting("a source's URI names no file")
        if not uri.startswith("file:") and re.match(r"[^/]*:/?[^/]*@", uri):
            raise BadSetting(f"a URI with a password needs its scheme; use {_SUPPORTED}")
        if re.fullmatch(r"[\w.-]+:[0-9]+(/.*)?", uri) and not uri.startswith("file:"):
            raise BadSetting("HOST:PORT needs its scheme, as in grpc://HOST:PORT")
        return FileAddress(name, Path(name.removeprefix("//")))
    if (scheme := scheme.lower()) not in _SCHEMES:
        named = f"{scheme}://" if re.fullmatch(r"[a-z][a-z0-9+]{0,15}", scheme) else "such"
        raise BadSetting(f"{named} sources are not supported; use {_SUPPORTED}")

    transport, secure, default_port = _SCHEMES[scheme]
    try:
        parts = urlsplit(uri)
        host, port = parts.hostname, parts.port or default_port
        if not host or parts.netloc.endswith(":") or re.search(r"[\x00-\x20\x7f]", uri):
            raise ValueError
        host.encode("idna")
    except ValueError:
        # Not quoted: in a URI that cannot be read, there is no telling which part is a password.
        raise BadSetting(
            f"a {scheme}:// URI needs a host, a numeric port if any, and no spaces; "
            "percent-encode special characters in a password"
        ) from None

    authorization = None
    if parts.username or parts.password:
        pair = unquote(f"{parts.username}:{parts.password or ''}")
        authorization = f"Basic {base64.b64encode(pair.encode()).decode()}"
    given = [parts.password or parts.username or ""]
    given += [item.split("=", 1)[-1] for item in parts.query.split("&")]
    secrets = tuple(filter(None, {*given, *map(unquote, given)}))
    parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
    name = parts.netloc if transport == "grpc" else without_credentials(uri)
    if transport == "websocket" and parts.path in ("", "/"):
        parts = parts._replace(path="/v1/sync")
    return Address(name, transport, secure, host, port, parts.geturl(), authorization, secrets)
