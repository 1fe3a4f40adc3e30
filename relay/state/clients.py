"""Clients, their keys, and what each may see."""

import hashlib
import math
import secrets
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

type Role = Literal["evaluate", "sdk", "edge", "operator"]

ROLES: tuple[Role, ...] = ("evaluate", "sdk", "edge", "operator")
"""Each may do all that those before it may."""

KEY_PREFIX = "relay_"  # Tells a key from a name in gRPC's provider_id, and helps secret scanners.


def new_key() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(32)


def hash_key(key: str) -> str:
    """Keys are random and long, so a plain hash keeps them safe and a look-up leaks no timing."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


class Client(msgspec.Struct, frozen=True):
    id: str
    role: Role
    key_sha256: tuple[str, ...] = ()
    team: str | None = None
    flag_sets: frozenset[str] | None = None
    """Its team's, or None for all."""
    defined_by: str = ""
    """The name of the node whose settings it comes from."""
    unreachable_since: float | None = None
    """When that node was last in reach, if it no longer is. A revocation since would be unheard."""

    def cut_off(self, since: float) -> Client:
        if self.unreachable_since is not None and self.unreachable_since <= since:
            return self
        return msgspec.structs.replace(self, unreachable_since=since)


def newest_clients(
    held: Sequence[Client], told: Sequence[Client], parent: str
) -> tuple[Client, ...]:
    """Each defining node's clients, from whichever list heard from that node last.

    A parent that was cut off before a revocation must not bring the key back.
    """
    ours, theirs = _last_heard(held), _last_heard(told)
    otherwise = min(ours.values(), default=-math.inf)  # For a node whose last client has gone.
    stale = {node for node, heard in theirs.items() if heard < ours.get(node, otherwise)}
    if not stale <= ours.keys():  # It last heard from another replica of a node that we know.
        stale |= ours.keys() - theirs.keys() - {parent}
    return (
        *(client for client in held if client.defined_by in stale),
        *(client for client in told if client.defined_by not in stale),
    )


def _last_heard(clients: Sequence[Client]) -> dict[str, float]:
    return {
        client.defined_by: math.inf if (since := client.unreachable_since) is None else since
        for client in clients
    }


class Scope(NamedTuple):
    """Which flags exist, as far as one caller can tell."""

    flag_sets: frozenset[str] | None = None
    link: int | None = None
    """Only this source's flags: one upstream's clients have no say over another's flags."""

    @property
    def sees_all(self) -> bool:
        return self.flag_sets is None and self.link is None

    def sees(self, flag_set: str) -> bool:
        return self.flag_sets is None or flag_set in self.flag_sets


class Credential(NamedTuple):
    """What a caller presented. The key itself is not kept."""

    key_sha256: str | None = None
    certificate_names: tuple[str, ...] = ()


class Grant(NamedTuple):
    client_id: str | None
    """None for a caller that was let in with no key."""
    role: Role
    teams: frozenset[str] | None
    """None for a caller that is not confined to teams."""
    scope: Scope
