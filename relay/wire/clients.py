"""Inherited clients as JSON, for a child or a stored file."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from relay.state.clients import ROLES, Client


class _Entry(msgspec.Struct, omit_defaults=True):
    id: str
    role: str
    key_sha256: tuple[str, ...] = ()
    team: str | None = None
    flag_sets: list[str] | None = None
    defined_by: str = ""
    unreachable_secs: Annotated[float, msgspec.Meta(ge=0)] | None = None


def encode_clients(clients: Iterable[Client], now: float) -> bytes:
    return msgspec.json.encode(
        [
            _Entry(
                client.id,
                client.role,
                client.key_sha256,
                client.team,
                None if client.flag_sets is None else sorted(client.flag_sets),
                client.defined_by,
                None if (since := client.unreachable_since) is None else max(0.0, now - since),
            )
            for client in clients
        ]
    )


def decode_clients(data: bytes, now: float) -> tuple[Client, ...]:
    """`now` is the time at which they were encoded. Raises ValueError if they are unreadable.

    A role that this release does not know is no way in, and an operator is never inherited.
    """
    roles = {str(role): role for role in ROLES if role != "operator"}
    return tuple(
        Client(
            entry.id,
            roles[entry.role],
            entry.key_sha256,
            entry.team,
            None if entry.flag_sets is None else frozenset(entry.flag_sets),
            entry.defined_by,
            None if entry.unreachable_secs is None else now - entry.unreachable_secs,
        )
        for entry in msgspec.json.decode(data, type=list[_Entry])
        if entry.role in roles
    )
