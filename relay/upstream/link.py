"""A link: what one connection says the flags are, whether or not the node believes it."""

import time
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import trio

from relay.flags.document import check_size, size_of
from relay.flags.errors import BadDocument, BadFlag
from relay.flags.flag import Flag, FlagId
from relay.flags.names import source_hash
from relay.state.clients import Client
from relay.state.freshness import Freshness
from relay.state.meters import Meters
from relay.state.source import Lineage

type Entries = Mapping[FlagId, Flag | BadFlag | None]

TURN_SECS = 0.004  # How long to read flags before the node's other work gets a turn.


class Link:
    """A transport changes it and then calls `Intake.review`."""

    def __init__(self, rank: int, name: str, max_bytes: int, meters: Meters) -> None:
        self.rank = rank
        """0 for the first choice, then the fallbacks."""
        self.name = name
        self.polled = False
        """Each answer may come from another server, or from one that has restarted."""
        self.heard_at = trio.current_time()

        self.flags: dict[FlagId, Flag] = {}
        self.refused: dict[FlagId, BadFlag] = {}
        self.unreadable: str | None = None
        """Why the latest document was refused whole."""
        self.whole_at: float | None = None
        """When the first complete set of flags arrived."""
        self.dirty: set[FlagId] | None = None
        """What has changed since the intake last took flags from here. None means anything."""
        self.appeared: frozenset[bytes] = frozenset()
        """The sources that have had flags here."""

        self.freshness: Freshness | None = None
        self.context: dict[str, Any] = {}
        self.lineage = Lineage()
        self.parent = ""
        self.clients: tuple[Client, ...] | None = None
        """None unless the upstream is a node."""

        self._max_bytes = max_bytes
        self._meters = meters
        self._size = 0

    def replace(self, entries: Entries) -> None:
        """Take a snapshot. Raises BadDocument, with nothing changed, if it is too large."""
        flags = self.flags
        # A reader gives the same object for a flag that has not changed, and most have not.
        changes = {
            at: new for at, new in entries.items() if new is None or flags.get(at) is not new
        }
        still_listed = len(entries) - len(changes.keys() - flags)
        if self.refused or still_listed < len(flags):
            changes |= {at: None for at in chain(flags, self.refused) if at not in entries}
        # After a restart of the server, the flags that have not changed appear afresh too.
        forgotten = self.whole_at is not None and not self.appeared
        self.update(changes)
        if forgotten:
            self._note_sources(flags.values())

    def update(self, entries: Entries) -> None:
        """Take a delta. Raises as `replace` does."""
        flags, refused = self.flags, self.refused
        size = self._size + sum(map(size_of, entries.values()))
        if self._size:
            size -= sum(size_of(flags.get(at) or refused.get(at)) for at in entries)
        check_size(size, self._max_bytes)
        self._size = size
        for at, entry in entries.items():
            if refused:
                refused.pop(at, None)
            if isinstance(entry, Flag):
                flags[at] = entry
            else:
                flags.pop(at, None)
                if entry is not None:
                    refused[at] = entry
                    self._meters.count("refused_updates", kind="flag")
        self._note_sources(entries.values())
        self.unreadable = None
        if self.whole_at is None:
            self.whole_at = trio.current_time()
        if self.dirty is not None:
            self.dirty.update(entries)

    def refuse(self, error: BadDocument) -> None:
        """A snapshot could not be used, and the link stays open for a better one."""
        self.unreadable = str(error)
        self._meters.count("refused_updates", kind="document")

    def _note_sources(self, entries: Iterable[Flag | BadFlag | None]) -> None:
        sources = {entry.source for entry in entries if isinstance(entry, Flag)}
        if not (hashes := set(map(source_hash, sources))) <= self.appeared:
            self.appeared |= hashes


async def paced[T](items: Iterable[T]) -> list[T]:
    """Run a lazy reader to its end, without holding up probes and subscribers meanwhile."""
    done, turn_ends = [], time.perf_counter() + TURN_SECS
    for item in items:
        done.append(item)
        if time.perf_counter() > turn_ends:
            await trio.lowlevel.checkpoint()
            turn_ends = time.perf_counter() + TURN_SECS
    return done


async def gather[F: Flag | BadFlag](flags: Iterable[F]) -> dict[FlagId, F]:
    return {flag.id: flag for flag in await paced(flags)}
