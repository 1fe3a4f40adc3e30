"""What a node holds from one of its sources."""

from collections.abc import Sequence
from typing import Any

import msgspec

from relay.flags.evaluation import HashVersion
from relay.state.clients import Client
from relay.state.flag_table import FlagTable
from relay.state.freshness import Freshness


class Lineage(msgspec.Struct, frozen=True):
    """What lies above."""

    path: frozenset[str] = frozenset()
    """The ids of the nodes that our flags, overrides or age could come through."""
    sources: frozenset[bytes] = frozenset()
    """Hashed names of the sources that have spoken. If one of them has no flags, that is true."""
    sources_complete: bool = False
    """Only files and relays lie above, so no other source name can turn up."""
    fractional: HashVersion | None = None


class Source:
    """Anyone may read this. Whoever changes it calls `Store.commit`, which alone changes flags."""

    def __init__(self, name: str, links: Sequence[str], *, is_file: bool) -> None:
        self.name = name
        self.subjects = [f"source {link}" for link in links]
        """What its problems are filed under: one for its first choice and for each fallback."""
        self.is_file = is_file
        self.flags = FlagTable()
        self.freshness: Freshness | None = None
        """None until the source has given flags, be they none at all."""
        self.context: dict[str, Any] = {}
        self.clients: tuple[Client, ...] = ()
        self.lineage = Lineage()
        self.connected_to: str | None = None
        """The link that feeds it, from the first part of a snapshot that it will accept."""
