"""What an operator is told: which overrides are in force, and how far a write has got."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Annotated, Literal

import msgspec

from relay.flags.flag import Flag
from relay.flags.overriding import misfit
from relay.flags.vespa import FlagData
from relay.state.clients import Scope
from relay.state.store import Store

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


def covered(store: Store, data: FlagData) -> list[Flag]:
    """The sources' flags that an override lies on."""
    flags = store.flags.with_key(data.id).values()
    return [flag for flag in flags if data.flag_set_id in (None, flag.flag_set)]


def first_misfit(data: FlagData, flags: Iterable[Flag]) -> str | None:
    problems = (misfit(data, flag.definition()["variants"]) for flag in flags)
    return next(filter(None, problems), None)


def in_force(store: Store, scope: Scope, key: str) -> Iterator[InForce]:
    """The live overrides of a key that `scope` may know of, front first."""
    overrides, defined = store.overrides, store.flags.with_key(key)
    layers = (layer for published in overrides.published(key) for layer in published.layers)
    for layer in sorted(layers, key=lambda layer: (layer.rank, -layer.stamp)):
        data = layer.data
        sets = list(defined) if data.flag_set_id is None else [data.flag_set_id]
        if sets and not any(map(scope.sees, sets)):
            continue
        flags = [flag for flag in covered(store, data) if scope.sees(flag.flag_set)]
        standing = layer.stamp / 1e6, first_misfit(data, flags), not flags
        if layer.rank > 1 and (inherited := overrides.inherited.get(data.override_id)):
            yield InForce("inherited", data, inherited.link, *standing)
        elif record := (overrides.emergency, overrides.stored)[layer.rank].get(data.override_id):
            name: Literal["emergency", "store"] = "store" if layer.rank else "emergency"
            yield InForce(name, record.data or data, record.author, *standing)
