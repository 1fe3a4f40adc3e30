"""Writes to overrides, in the forms that are stored and sent. All merge by "newest wins".

A clear is a write like any other and is kept, so that absence never has to mean anything: a node
that has lost its disk cannot undo a kill by knowing nothing of it.
"""

from collections.abc import Container
from typing import Annotated

import msgspec
from msgspec.structs import replace

from relay.flags.flag import canonical
from relay.flags.vespa import FlagData, OverrideId, describe

SOMEONE = "an operator"
"""The author of a write, as told to those who may not know."""

_REMEMBERED_WRITES = 16  # More than one override gets between two failovers.

LAST_INSTANT = 253_400_000_000  # In 9999, so that whatever another node sends can be a date.

type Stamp = Annotated[int, msgspec.Meta(ge=0, le=LAST_INSTANT * 1_000_000)]
type Instant = Annotated[float, msgspec.Meta(ge=0, le=LAST_INSTANT)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The last write to one override, in the emergency file or in the operator store."""

    key: str
    flag_set: str | None
    stamp: Stamp = 0
    """Microseconds since 1970, or just past the write before it if the clock was behind."""
    data: FlagData | None = None
    """None is a clear."""
    author: str = ""
    earlier: tuple[int, ...] = ()
    """The stamps of the writes that it replaced, newest first."""

    def __post_init__(self) -> None:
        _check_owner(self.data, self.id)

    @property
    def id(self) -> OverrideId:
        return self.flag_set, self.key

    @property
    def deadline(self) -> float | None:
        return self.data.expires_at.timestamp() if self.data and self.data.expires_at else None

    def followed_by(self, stamp: int, data: FlagData | None, author: str) -> Record:
        earlier = (self.stamp, *self.earlier)[:_REMEMBERED_WRITES] if self.stamp else ()
        return Record(self.key, self.flag_set, stamp, data, author, earlier)

    def redacted(self) -> Record:
        """With all that it takes to obey it, but not who wrote it or why."""
        return replace(self, data=self.data and self.data.without_reason(), author=SOMEONE)

    def supersedes(self, held: Record | None) -> bool:
        if held is None or self.stamp != held.stamp:
            return held is None or self.stamp > held.stamp
        return self._tie_break() > held._tie_break()

    def _tie_break(self) -> tuple[bytes, bool, bytes]:
        """Any order of two writes in one microsecond will do, if all replicas choose it.

        Of two copies of one write, the whole one beats the redacted one.
        """
        whole, redacted = canonical(self), canonical(self.redacted())
        return redacted, whole != redacted, whole


class Layer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One live override in a stack."""

    rank: Annotated[int, msgspec.Meta(ge=0)]
    """Lower goes in front: 0 the emergency file, 1 the store, 2 the parent's file, and so on."""
    stamp: Stamp
    data: FlagData
    deadline: Instant | None = None
    """When it expires, by the holder's clock."""


class Published(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """All that a node holds for one override, its ancestors' share included."""

    key: str
    flag_set: str | None
    stamps: tuple[Stamp, ...]
    """Of the last write to each layer, cleared ones too, newest first.

    Any write, to any layer at any depth, raises one stamp and so makes this tuple greater.
    """
    layers: tuple[Layer, ...] = ()

    def __post_init__(self) -> None:
        for layer in self.layers:
            _check_owner(layer.data, self.id)

    @property
    def id(self) -> OverrideId:
        return self.flag_set, self.key

    def without(self, stamps: Container[int]) -> Published:
        return Published(
            self.key,
            self.flag_set,
            tuple(stamp for stamp in self.stamps if stamp not in stamps),
            tuple(layer for layer in self.layers if layer.stamp not in stamps),
        )


class Inherited(msgspec.Struct, frozen=True):
    """The newest that any parent has sent for one override."""

    published: Published
    link: str
    serial: int
    """How many this node has taken for the override."""

    @property
    def id(self) -> OverrideId:
        return self.published.id

    def amended(self, published: Published) -> Inherited:
        return Inherited(published, self.link, self.serial + 1)

    def supersedes(self, held: Inherited | None) -> bool:
        return held is None or self.serial > held.serial


def _check_owner(data: FlagData | None, override_id: OverrideId) -> None:
    if data and data.override_id != override_id:
        raise ValueError(f"{describe(override_id)} holds the data of {describe(data.override_id)}")
