"""Every setting, with its type, default and meaning."""

import ipaddress
import re
import socket
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from relay.config.address import Address, FileAddress, parse_address
from relay.config.errors import BadSetting
from relay.config.trusted_keys import read_trusted_keys
from relay.flags.document import MAX_BYTES
from relay.flags.evaluation import HashVersion
from relay.flags.selector import Selector
from relay.net.headers import HEADER_NAME
from relay.state.access import Policy
from relay.state.clients import Client, Role

_FOREVER = 1e9
type Seconds = Annotated[float, Meta(ge=0, le=_FOREVER)]
type Interval = Annotated[float, Meta(gt=0, le=_FOREVER)]
type Count = Annotated[int, Meta(gt=0)]
type Name = Annotated[str, Meta(min_length=1, max_length=200)]

_HEADER_VALUE = re.compile(r"[ -~]*")


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # Settings hold secrets.


class OAuthSettings(_Section, frozen=True, kw_only=True):
    token_url: str
    client_id: str = ""
    client_secret: str = ""
    client_dir: Path | None = None
    """Holds the files client-id and client-secret, which are read again for each token."""

    def __post_init__(self) -> None:
        address = parse_address(self.token_url)
        if isinstance(address, FileAddress) or address.transport != "http":
            raise BadSetting("token_url must be an http:// or https:// URL")
        if not self.client_dir and not (self.client_id and self.client_secret):
            raise BadSetting("oauth needs client_id and client_secret, or client_dir")


class SourceSettings(_Section, frozen=True, kw_only=True):
    uri: str
    name: Name | None = None
    """The `source` of flags that arrive with none. By default the URI, as flagd spells it."""
    fallback_uris: tuple[str, ...] = ()
    """Tried in order while `uri` is not connected."""
    client_id: Name | None = None
    """Who this node is to the upstream. It also names the local snapshot."""
    client_secret: str | None = None
    client_secret_file: Path | None = None
    """The key to present. The file is read again whenever it changes."""
    provider_id: str | None = None
    """What flagd.sync.v1 calls the client. By default `client_id`, or else the node's name."""
    selector: str = ""
    flag_sets: tuple[str, ...] = ()
    """Sets to fetch from a flagd backend even if its stream shows no flag of theirs."""
    supports_deltas: bool = True
    incremental_updates: bool = False
    """As in flagd: each message replaces only the flag sets that it names."""
    headers: dict[str, str] = {}
    oauth: OAuthSettings | None = None
    """Get a token for HTTP polls by OAuth's client-credentials flow."""
    interval_secs: Interval = 5
    """Between HTTP polls."""
    timeout_secs: Interval = 30
    """For one HTTP poll."""
    empty_grace_secs: Seconds = 300
    """How long after connecting to keep the flags of a source that has not yet appeared."""
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None

    def __post_init__(self) -> None:
        Selector.parse(self.selector)
        _together(self, "cert_file", "key_file")
        if self.client_secret and self.client_secret_file:
            raise BadSetting("give client_secret or client_secret_file, not both")
        if self.client_secret is not None:
            check_secret(self.client_secret)
        if self.client_id and not re.fullmatch(r"\w[\w.@-]*", self.client_id):
            raise BadSetting("a client_id has only letters, digits and . @ _ -")
        for name, value in self.headers.items():
            if not HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
                raise BadSetting("a header's name must be a token, and its value printable ASCII")
        if isinstance(self.address, FileAddress):
            if self.fallback_uris or self.selector:
                raise BadSetting("fallback_uris and selector are for network sources, not files")
        elif len(self.network_addresses) <= len(self.fallback_uris):
            raise BadSetting("a fallback cannot be a file; [bootstrap] starts a node from one")
        elif (self.ca_file or self.cert_file) and not any(a.secure for a in self.network_addresses):
            raise BadSetting("ca_file and cert_file need grpcs://, https:// or wss://")
        if self.oauth and not any(a.transport == "http" for a in self.network_addresses):
            raise BadSetting("oauth is for http:// and https:// sources")

    def without_secrets(self) -> SourceSettings:
        """What is left of it cannot change while the node runs."""
        return msgspec.structs.replace(self, client_secret=None, headers={})

    @property
    def address(self) -> Address | FileAddress:
        return parse_address(self.uri)

    @property
    def network_addresses(self) -> list[Address]:
        """In order of preference."""
        addresses = map(parse_address, (self.uri, *self.fallback_uris))
        return [address for address in addresses if isinstance(address, Address)]

    @property
    def source_name(self) -> str:
        return self.name or self.address.name

    @property
    def link_names(self) -> list[str]:
        """One for each URI, and unlike those of another source on the same server."""
        names = [self.source_name, *(address.name for address in self.network_addresses[1:])]
        return [f"{name} {self.selector}".strip() for name in names]


class RetrySettings(_Section, frozen=True, kw_only=True):
    initial_secs: Interval = 1
    max_secs: Interval = 30


class TlsSettings(_Section, frozen=True, kw_only=True):
    cert_file: Path
    key_file: Path
    client_ca_file: Path | None = None
    """Lets a certificate from this CA stand for the key of the client that it names."""


class BootstrapSettings(_Section, frozen=True, kw_only=True):
    source: str
    """A path or an https:// URL."""
    trusted_keys: tuple[str, ...] = ()
    """As `relay keygen` prints them. Several, so that keys can overlap in a rotation."""
    max_age_secs: Interval | None = None
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        read_trusted_keys(self.trusted_keys)
        if "://" in self.source and not self.source.lower().startswith("https://"):
            raise BadSetting("a bootstrap source is a path or an https:// URL")


class OverrideSettings(_Section, frozen=True, kw_only=True):
    file: Path | None = None
    """The emergency file. By default flag.db in the state folder."""
    peers: tuple[str, ...] = ()
    """The region's replicas. A DNS name stands for all its addresses."""
    client_secret_file: Path | None = None
    ca_file: Path | None = None
    """The key and CA with which to follow the peers."""
    zookeeper: str | None = None
    """Hosts, as "host:port,host:port/chroot", that keep the store. Peers then only confirm."""


class TeamSettings(_Section, frozen=True, kw_only=True):
    flag_sets: frozenset[str]


class ClientSettings(_Section, frozen=True, kw_only=True):
    id: Name
    team: str | None = None
    role: Role = "sdk"
    key_sha256: str | tuple[str, ...] = ()
    """Several, so that keys can overlap in a rotation. None for a client with a certificate."""

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[0-9a-f]{64}", each) for each in self.hashes):
            raise BadSetting("key_sha256 takes a key's SHA-256 as 64 hex digits, not the key")

    @property
    def hashes(self) -> tuple[str, ...]:
        given = (self.key_sha256,) if isinstance(self.key_sha256, str) else self.key_sha256
        return tuple(each.lower() for each in given)


class Settings(_Section, frozen=True, kw_only=True):
    name: Name | None = None
    """By default the host's name and the port."""
    listen: Name = "127.0.0.1"
    sync_port: Annotated[int, Meta(ge=0, le=65535)] = 8015
    sync_http_enabled: bool = True
    state_dir: Path | None = None
    """By default the platform's state folder, with one folder for each port."""
    local_snapshots: bool = True
    context: dict[str, Any] = {}
    fractional: HashVersion | None = None
    """By default the parent's, or else v2."""
    allow_anonymous: bool | frozenset[str] = False
    cors_origins: tuple[str, ...] = ()

    heartbeat_secs: Interval = 30
    ready_max_age_secs: Seconds | None = None
    startup_wait_secs: Seconds = 5
    client_stale_if_error_secs: Seconds = 86400
    drain_secs: Seconds = 5
    max_stream_secs: Interval | None = None
    """End each stream after about this long, so that a load balancer can spread them again."""

    max_document_bytes: Count = MAX_BYTES
    max_connections: Count | None = None
    """By default just under the open-file limit."""
    idle_secs: Interval = 620  # Outlasts load balancers, which reuse a connection for up to 600 s.
    stall_secs: Interval = 30
    min_read_bytes_per_sec: Count = 32 << 10
    """A subscriber that has more to read and averages less over `stall_secs` is dropped."""

    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    sources: tuple[SourceSettings, ...] = ()
    retry: RetrySettings = RetrySettings()
    tls: TlsSettings | None = None
    bootstrap: BootstrapSettings | None = None
    overrides: OverrideSettings = OverrideSettings()
    teams: dict[str, TeamSettings] = {}
    clients: tuple[ClientSettings, ...] = ()

    def __post_init__(self) -> None:
        _unique("sources have the client_id", [s.client_id for s in self.sources if s.client_id])
        _unique("sources are", [f"{s.source_name} {s.selector}".strip() for s in self.sources])
        _unique("clients have the id", [client.id for client in self.clients])
        _unique("clients have the key hash", [h for c in self.clients for h in set(c.hashes)])
        for client in self.clients:
            if client.team is not None and client.team not in self.teams:
                raise BadSetting(f"client {client.id!r} is in {client.team!r}, which is not a team")
        only_files = self.sources and not any(source.network_addresses for source in self.sources)
        if only_files and not isinstance(self.allow_anonymous, bool):
            for team in self.allow_anonymous - self.teams.keys():
                raise BadSetting(f"allow_anonymous names {team!r}, which is not a team")
        if self.bootstrap and not any(source.network_addresses for source in self.sources):
            raise BadSetting("[bootstrap] fills a network source, and there is none")

    @property
    def node_name(self) -> str:
        return self.name or f"{socket.gethostname()}:{self.sync_port}"

    @property
    def answer_secs(self) -> float:
        """How long an upstream has to show that it is alive."""
        return min(10, self.heartbeat_secs)

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.listen).is_loopback
        except ValueError:
            return self.listen == "localhost"

    def without_secrets(self) -> Settings:
        sources = tuple(source.without_secrets() for source in self.sources)
        return msgspec.structs.replace(self, sources=sources)

    def policy(self) -> Policy:
        teams = {name: team.flag_sets for name, team in self.teams.items()}
        clients = [
            Client(c.id, c.role, c.hashes, c.team, teams.get(c.team), self.node_name)
            if c.team is not None
            else Client(c.id, c.role, c.hashes, defined_by=self.node_name)
            for c in self.clients
        ]
        has_secret = any(s.client_secret or s.client_secret_file for s in self.sources)
        private = self.on_loopback and not has_secret
        return Policy(
            clients, teams, self.allow_anonymous, private, self.client_stale_if_error_secs
        )


def check_secret(secret: str) -> str:
    if not re.fullmatch(r"[!-~]+", secret):
        raise BadSetting("a client secret must be printable ASCII, not empty and with no spaces")
    return secret


def read_secret(path: Path) -> str:
    """Raises BadSetting, which names the file and never its content."""
    try:
        return check_secret(path.read_text("utf-8-sig", "replace").strip())
    except OSError as error:
        raise BadSetting(f"cannot read {path}: {error.strerror}") from None
    except BadSetting as error:
        raise BadSetting(f"{path}: {error}") from None


def _together(section: _Section, first: str, second: str) -> None:
    if bool(getattr(section, first)) != bool(getattr(section, second)):
        raise BadSetting(f"{first} and {second} go together")


def _unique(what: str, values: list[str]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise BadSetting(f"two {what} {value!r}")
