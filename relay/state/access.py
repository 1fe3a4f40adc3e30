"""Who is let in. Every interface asks `Access.authorize`, and nothing else decides."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import trio
from grpclib import GRPCError, Status

from relay.state.clients import ROLES, Client, Credential, Grant, Role, Scope
from relay.state.store import Fact, Store

SEND_A_KEY = (
    "send a client's key as 'Authorization: Bearer KEY' or 'X-API-Key: KEY' "
    "(make one with 'relay client new')"
)
WAY_IN = f"{SEND_A_KEY}, or start the node with --allow-anonymous"


class Need(enum.Enum):
    """What a route does: the least role for it, and whether an open node allows it to anyone."""

    EVALUATE = "evaluate", True
    READ = "sdk", True
    FOLLOW = "edge", True
    OBSERVE = "operator", True
    WRITE = "operator", False

    def __init__(self, role: Role, open_to_anonymous: bool) -> None:
        self.role = role
        self.roles = frozenset(ROLES[ROLES.index(role) :])
        self.open_to_anonymous = open_to_anonymous


class Policy(NamedTuple):
    """The part of the settings that says who is let in. It can be replaced while the node runs."""

    clients: Sequence[Client]
    teams: Mapping[str, frozenset[str]]
    allow_anonymous: bool | frozenset[str]
    private: bool
    """It listens on loopback and has no secret for an upstream, so it may be open by default."""
    stale_secs: float


class _Known(NamedTuple):
    client: Client
    grant: Grant
    link: int | None


class Access:
    def __init__(self, store: Store, policy: Policy) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called at once when an earlier answer may no longer hold."""
        self.clients = Fact[tuple[_Known, ...]](())
        self._store = store
        self._policy = policy
        self._closed = False
        self._operator: Client | None = None
        self._by_key: dict[str, _Known] = {}
        self._by_id: dict[str, _Known] = {}
        self._anonymous: Grant | None = None
        self._next_lapse = math.inf
        store.on_inherit = self._rebuild
        self._rebuild()

    @property
    def reads_need_a_key(self) -> bool:
        return self._anonymous is None

    @property
    def has_operator(self) -> bool:
        """Whether the settings name one."""
        return any(client.role == "operator" for client in self._policy.clients)

    @property
    def own_clients(self) -> set[str]:
        return {client.id for client in self._policy.clients}

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy._replace(private=policy.private and self._policy.private)
        self._rebuild()

    def admit_operator(self, key_sha256: str) -> None:
        """The node's own operator key. Unlike a client in the settings, it does not close reads."""
        self._operator = Client("operator", "operator", (key_sha256,))
        self._rebuild()

    def authorize(self, credential: Credential, need: Need) -> Grant:
        """Raises GRPCError: UNAUTHENTICATED, PERMISSION_DENIED, or, if unsure, UNAVAILABLE."""
        known = self._identify(credential)
        if known is None:
            return self._admit_stranger(credential, need)
        client = known.client
        if self._has_lapsed(client):
            raise GRPCError(
                Status.UNAVAILABLE,
                f"client {client.id!r} is defined by a node that has been out of reach for more "
                f"than {self._policy.stale_secs:g} s (client_stale_if_error_secs)",
            )
        if client.role not in need.roles:
            raise GRPCError(
                Status.PERMISSION_DENIED,
                f"client {client.id!r} has the role {client.role}, and this needs {need.role}",
            )
        return known.grant

    def clients_for(self, grant: Grant) -> list[Client]:
        """The clients that a child is to accept too."""
        if grant.client_id is None:
            return []
        # An inherited client sees one link's flags, and a child could not tell those apart.
        return [
            client
            for client, theirs, link in self.clients.value
            if client.role != "operator"
            and (grant.teams is None or client.team in grant.teams)
            and (link is None or theirs.scope.link == grant.scope.link)
        ]

    def may_come_to_know(self, credential: Credential) -> bool:
        """Whether a caller that we do not know may be one that upstream has yet to tell us of."""
        if self._identify(credential) or all(source.freshness for source in self._store.sources):
            return False
        if credential.key_sha256 is not None:
            return self._closed or not self._anonymous
        has_a_claim = credential.certificate_names or self._policy.allow_anonymous
        return bool(has_a_claim) and not self._anonymous

    def review(self) -> None:
        """Notice the clients that the passing of time has made lapse."""
        if trio.current_time() >= self._next_lapse:
            self._announce()

    def _announce(self) -> None:
        cuts = {known.client.unreachable_since for known in self.clients.value}
        lapses = [since + self._policy.stale_secs for since in cuts if since is not None]
        self._next_lapse = min((at for at in lapses if at > trio.current_time()), default=math.inf)
        self.on_change()

    def _identify(self, credential: Credential) -> _Known | None:
        if credential.key_sha256 is not None:
            return self._by_key.get(credential.key_sha256)
        named = (self._by_id.get(name) for name in credential.certificate_names)
        return next(filter(None, named), None)

    def _admit_stranger(self, credential: Credential, need: Need) -> Grant:
        has_key = credential.key_sha256 is not None
        # Where there are clients, a wrong key is a mistake or a revoked one, and must not pass
        # for no key. Where there are none, there is nothing for it to be wrong about.
        if self._anonymous and need.open_to_anonymous and not (has_key and self._closed):
            return self._anonymous
        if not need.open_to_anonymous:
            raise GRPCError(
                Status.UNAUTHENTICATED,
                "this needs an operator's key as 'Authorization: Bearer KEY': that of a client "
                "with the role operator, or else operator.key in the node's state folder",
            )
        if self.may_come_to_know(credential):
            raise GRPCError(Status.UNAVAILABLE, "this node has yet to hear from upstream")
        if has_key:
            raise GRPCError(Status.UNAUTHENTICATED, f"the key is unknown or revoked: {SEND_A_KEY}")
        cause = "this node needs a key"
        if credential.certificate_names:
            cause = "the certificate names no client"
        raise GRPCError(Status.UNAUTHENTICATED, f"{cause}: {WAY_IN}")

    def _has_lapsed(self, client: Client) -> bool:
        since = client.unreachable_since
        return since is not None and trio.current_time() >= since + self._policy.stale_secs

    def _rebuild(self) -> None:
        policy, inherited = self._policy, self._store.inherited.value
        # A client that every source sent may see them all.
        sent = [{_terms(client) for client in clients} for clients in inherited]
        everyone = [
            _know(client, link, alone=all(_terms(client) in each for each in sent))
            for link, clients in enumerate(inherited)
            for client in clients
            if client.role != "operator"
        ] + [_know(client, None, alone=True) for client in policy.clients]
        self._by_id = {known.client.id: known for known in everyone}  # The node's own win.
        self._by_key = {key: known for known in everyone for key in known.client.key_sha256}
        if self._operator and not self.has_operator:
            self._by_key[self._operator.key_sha256[0]] = _know(self._operator, None, alone=True)

        self._closed |= bool(everyone or policy.teams)  # Losing the last client opens nothing.
        self._anonymous = self._anonymous_grant(everyone)
        if tuple(everyone) != self.clients.value:
            self.clients.set(tuple(everyone), self._store.announce())
        self._announce()

    def _anonymous_grant(self, everyone: Sequence[_Known]) -> Grant | None:
        policy = self._policy
        teams = policy.allow_anonymous
        if teams is True or (not teams and policy.private and not self._closed):
            return Grant(None, "edge", None, Scope())
        if not teams:
            return None
        inherited = {known.client.team: known.grant.scope for known in everyone}
        own = {team: Scope(flag_sets) for team, flag_sets in policy.teams.items()}
        scopes = [scope for team in sorted(teams) if (scope := own.get(team, inherited.get(team)))]
        if not scopes:
            return None  # They may be inherited yet. Until then, "no flags" would be a lie.
        # One upstream's team opens only that upstream's flags, and a scope has room for one link.
        link = None if any(scope.link is None for scope in scopes) else scopes[0].link
        flag_sets = (scope.flag_sets or () for scope in scopes if scope.link == link)
        return Grant(None, "edge", teams, Scope(frozenset[str]().union(*flag_sets), link))


def _terms(client: Client) -> object:
    return client.id, client.role, client.key_sha256, client.flag_sets


def _know(client: Client, link: int | None, *, alone: bool) -> _Known:
    teams = None if client.team is None else frozenset([client.team])
    scope = Scope(client.flag_sets, None if alone else link)
    return _Known(client, Grant(client.id, client.role, teams, scope), link)
