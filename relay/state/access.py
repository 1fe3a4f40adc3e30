"""Who is let in. Every interface asks `Access.authorize`, and nothing else decides."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import trio
from grpclib import GRPCError, Status

from relay.state.clients import ROLES, Client, Credential, Grant, Role, Scope
from relay.state.store import Fact, Store

WAY_IN = (
    "send a client's key as 'Authorization: Bearer KEY' or 'X-API-Key: KEY' "
    "(make one with 'relay client new'), or start the node with --allow-anonymous"
)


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
        self._lapsed = 0
        store.on_inherit = self._rebuild
        self._rebuild()

    @property
    def reads_need_a_key(self) -> bool:
        return self._anonymous is None

    @property
    def has_operator(self) -> bool:
        """Whether the settings name one."""
        return any(client.role == "operator" for client in self._policy.clients)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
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

    def review(self) -> None:
        """Notice the clients that the passing of time has made lapse."""
        lapsed = sum(self._has_lapsed(known.client) for known in self.clients.value)
        if lapsed != self._lapsed:
            self._lapsed = lapsed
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
        if not has_key:
            raise GRPCError(Status.UNAUTHENTICATED, f"this node needs a key: {WAY_IN}")
        if not all(source.freshness for source in self._store.sources):
            raise GRPCError(Status.UNAVAILABLE, "this node has yet to hear from upstream")
        raise GRPCError(Status.UNAUTHENTICATED, f"the key is unknown or revoked: {WAY_IN}")

    def _has_lapsed(self, client: Client) -> bool:
        since = client.unreachable_since
        return since is not None and trio.current_time() - since >= self._policy.stale_secs

    def _rebuild(self) -> None:
        policy, inherited = self._policy, self._store.inherited.value
        everyone = [
            _know(client, link, alone=len(inherited) == 1)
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
        self.on_change()

    def _anonymous_grant(self, everyone: Sequence[_Known]) -> Grant | None:
        policy = self._policy
        teams = policy.allow_anonymous
        if teams is True or (not teams and policy.private and not self._closed):
            return Grant(None, "edge", None, Scope())
        if not teams:
            return None
        inherited = {known.client.team: known.client.flag_sets for known in everyone}
        flag_sets = [policy.teams.get(team, inherited.get(team)) for team in teams]
        if all(sets is None for sets in flag_sets):
            return None  # They may be inherited yet. Until then, "no flags" would be a lie.
        scope = Scope(frozenset[str]().union(*filter(None, flag_sets)))
        return Grant(None, "edge", teams, scope)


def _know(client: Client, link: int | None, *, alone: bool) -> _Known:
    teams = None if client.team is None else frozenset([client.team])
    scope = Scope(client.flag_sets, None if alone else link)
    return _Known(client, Grant(client.id, client.role, teams, scope), link)
