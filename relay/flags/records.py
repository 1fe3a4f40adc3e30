"""Writes to overrides, in the forms that are stored and sent. All merge by "newest wins".

A clear is a write like any other and is kept, so that absence never has to mean anything: a node
that has lost its disk cannot undo a kill by knowing nothing of it.
"""

import msgspec

from relay.flags.flag import canonical
from relay.flags.vespa import FlagData, OverrideId


class Record(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The last write to one override, in the emergency file or in the operator store."""

    key: str
    flag_set: str | None
    stamp: int
    """Microseconds since 1970, or just past the write before it if the clock was behind."""
    data: FlagData | None = None
    """None is a clear."""
    author: str = ""

    @property
    def id(self) -> OverrideId:
        return self.flag_set, self.key

    @property
    def deadline(self) -> float | None:
        return self.data.expires_at.timestamp() if self.data and self.data.expires_at else None

    def supersedes(self, held: Record | None) -> bool:
        if held is None or self.stamp != held.stamp:
            return held is None or self.stamp > held.stamp
        # Two replicas wrote in the same microsecond. Any order will do if both choose it.
        return canonical(self) > canonical(held)


class Layer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One live override in a stack."""

    rank: int
    """Lower goes in front: 0 the emergency file, 1 the store, 2 the parent's file, and so on."""
    stamp: int
    data: FlagData
    deadline: float | None = None
    """When it expires, by the holder's clock."""


class Published(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """All that a node holds for one override, its ancestors' share included."""

    key: str
    flag_set: str | None
    stamps: tuple[int, ...]
    """Of the last write to each layer, cleared ones too, newest first.

    Any write, to any layer at any depth, raises one stamp and so makes this tuple greater.
    """
    layers: tuple[Layer, ...] = ()

    @property
    def id(self) -> OverrideId:
        return self.flag_set, self.key

    def supersedes(self, held: Published | None) -> bool:
        return held is None or self.stamps > held.stamps
