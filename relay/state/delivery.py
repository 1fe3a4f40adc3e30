"""What an operator is told of overrides, and how replicas ask each other how far one has got."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from relay.flags.records import SOMEONE
from relay.flags.vespa import FlagData

MAX_WAIT_SECS = 20  # Within the time that the command line allows a request.


class InForce(msgspec.Struct, omit_defaults=True, rename="camel"):
    layer: Literal["emergency", "store", "inherited"]
    data: FlagData
    by: str
    """Who wrote it, or the link that it came by."""
    since: float
    problem: str | None = None
    """Why it has no effect on some flag, if so."""
    made_up: bool = False
    """No source has the flag."""

    def redacted(self) -> InForce:
        by = SOMEONE if self.layer == "store" else self.by
        return replace(self, data=self.data.without_reason(), by=by)


class Inquiry(msgspec.Struct, rename="camel"):
    """A question about the latest writes to one key."""

    key: str
    stamps: list[tuple[str | None, int]]
    """For each flag set, the write that a replica must hold, or have replaced."""
    flag_sets: frozenset[str] | None
    teams: frozenset[str] | None
    """Whose eyes the answer is for."""
    wait_secs: Annotated[float, msgspec.Meta(ge=0, le=MAX_WAIT_SECS)]


class Below(msgspec.Struct, rename="camel"):
    name: str
    applied: bool
    subscribers: int
    last_contact_secs: int | None = None
    """None while it is in contact."""


class Delivery(msgspec.Struct, rename="camel"):
    """One replica's answer to an inquiry."""

    name: str
    id: str = ""
    applied: bool = False
    problem: str | None = None
    """Why it could not be asked."""
    subscribers: int = 0
    """How many of its own streams show the flag, child nodes aside."""
    sent: int = 0
    nodes: list[Below] = []
    in_force: list[InForce] = []

    @property
    def is_complete(self) -> bool:
        """Whether there is nothing more to wait for."""
        in_contact = (node for node in self.nodes if node.last_contact_secs is None)
        return self.applied and self.sent == self.subscribers and all(n.applied for n in in_contact)


type AskReplicas = Callable[[Inquiry], Awaitable[list[Delivery]]]
