"""The overrides that a node holds, and what they make of its flags.

Three tables lie on each other: the emergency file, the operator store, and what parents sent.
The cost of a write does not depend on how many other keys are overridden.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol

import trio
from msgspec.structs import replace

from relay.flags.flag import Flag
from relay.flags.overriding import made_up, misfit, overridden
from relay.flags.records import Inherited, Layer, Published, Record
from relay.flags.vespa import FlagData, OverrideId, describe
from relay.state.override_table import OverrideTable

log = logging.getLogger(__name__)

_CLOCK_CHECK_SECS = 1.0  # Deadlines are wall time, which can jump while trio's clock sleeps.


class StoreUnavailable(Exception):
    """The operator store could not take a write. The message is for the operator."""


class OperatorStore(Protocol):
    plain_ids: bool
    """Whether an override of the unnamed set is best stored as one of every set, as Vespa's are."""

    async def write(
        self, override_id: OverrideId, data: FlagData | None, *, author: str, reason: str | None
    ) -> None:
        """Set or clear an override: durable, then in force, then audited.

        Raises StoreUnavailable.
        """


class Overrides:
    def __init__(
        self,
        on_change: Callable[[Collection[str]], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`on_change` is called at once with the keys whose overrides changed, for any reason."""
        self.emergency = OverrideTable[Record](self._refresh)
        self.stored = OverrideTable[Record](self._refresh)
        self.inherited = OverrideTable[Inherited](self._refresh)
        self._own = self.emergency, self.stored
        self.clock = clock
        self._on_change = on_change
        self._published: dict[str, tuple[Published, ...]] = {}
        self._compiled: dict[str, tuple[tuple[Flag, ...], bool, tuple[Flag, ...]]] = {}
        self._in_force = 0
        self._deadlines: dict[str, float] = {}
        self._new_deadline = trio.Event()

    @property
    def in_force(self) -> int:
        return self._in_force

    def keys(self) -> Collection[str]:
        """The keys with any record, clears included."""
        return self._published.keys()

    def published(self, key: str) -> tuple[Published, ...]:
        """What children are sent for `key`. Reasons and authors stay here."""
        return self._published.get(key, ())

    def inherit(self, link: str, records: Iterable[Published]) -> None:
        """Merge what a parent sent. All parents share one table, so any can clear any kill."""
        news = []
        for sent in records:
            held, theirs = self.inherited.get(sent.id), self._without_echoes(sent)
            if theirs.stamps > (held.published.stamps if held else ()):
                news.append(Inherited(theirs, link, held.serial + 1 if held else 1))
                change = "overrides" if sent.layers else "has no override of"
                log.info("%s now %s %s", link, change, describe(sent.id))
        self.inherited.merge(news)

    def lift(self, clears: Iterable[Record]) -> None:
        """End what was inherited from a replica's emergency file, now that it is cleared there.

        This node had fallen back on that replica, and its usual parent knows nothing of it.
        """
        for clear in clears:
            held = self.inherited.get(clear.id)
            if held and any(layer.stamp in clear.earlier for layer in held.published.layers):
                rest = held.published.without(clear.earlier)
                stamps = tuple(sorted({clear.stamp, *rest.stamps}, reverse=True))
                log.info("a peer's emergency file no longer overrides %s", describe(clear.id))
                self.inherited.merge([held.amended(replace(rest, stamps=stamps))])

    def own_record(self, layer: Layer) -> Record | None:
        """The write behind a layer, with its reason and author. None if it is inherited."""
        is_own = layer.rank < len(self._own)
        return self._own[layer.rank].get(layer.data.override_id) if is_own else None

    def next_stamp(self, key: str) -> int:
        """A stamp for a write to `key` that beats this node's last, whatever the clock says."""
        known = (record.stamp + 1 for table in self._own for record in table.with_key(key))
        return max([int(self.clock() * 1_000_000), *known])

    def live(self, record: Record | None) -> FlagData | None:
        """The record's data, unless it is a clear or has expired."""
        return record.data if record and not self._is_past(record.deadline) else None

    def layers(self, flag_set: str | None, key: str) -> list[Layer]:
        """What lies on one flag, front first."""
        covering = [p for p in self.published(key) if p.flag_set in (flag_set, None)]
        return sorted(
            (layer for published in covering for layer in published.layers),
            key=lambda layer: (layer.rank, -layer.stamp, layer.data.flag_set_id is None),
        )

    def apply(self, key: str, flags: tuple[Flag, ...], *, known: bool) -> tuple[Flag, ...]:
        """The sources' `flags` for `key`, overridden, and one made up for each set that lacks it.

        An override of every set makes up a flag, in the unnamed set, only if no source has the
        key at all (`known`).
        """
        if key not in self._published:
            return flags
        cached = self._compiled.get(key)
        if cached is None or cached[:2] != (flags, known):
            cached = self._compiled[key] = flags, known, tuple(self._compile(key, flags, known))
        return cached[2]

    async def expire_on_time(self) -> None:
        """Lift each override at its deadline, with or without traffic. Runs until cancelled."""
        while True:
            self._refresh([key for key, due in self._deadlines.items() if self._is_past(due)])
            wait = math.inf
            if self._deadlines:
                wait = min(min(self._deadlines.values()) - self.clock(), _CLOCK_CHECK_SECS)
            self._new_deadline = trio.Event()
            with trio.move_on_after(max(wait, 0)):
                await self._new_deadline.wait()

    def _compile(self, key: str, flags: tuple[Flag, ...], known: bool) -> Iterator[Flag]:
        for flag in flags:
            stack = [layer.data for layer in self.layers(flag.flag_set, key)]
            for data in stack:
                if problem := misfit(data, flag.definition()["variants"]):
                    log.error("the override of %s has no effect: %s", describe(flag.id), problem)
            yield overridden(flag, stack) if stack else flag
        named = {
            published.flag_set or ""
            for published in self.published(key)
            if published.layers and not (published.flag_set is None and known)
        }
        for flag_set in sorted(named - {flag.flag_set for flag in flags}):
            if new := made_up(flag_set, key, (layer.data for layer in self.layers(flag_set, key))):
                yield new

    def _refresh(self, keys: Collection[str]) -> None:
        # An echo can arrive before its write. Drop it for good, while the write is remembered.
        self.inherited.merge(
            [
                entry.amended(theirs)
                for key in keys
                for entry in self.inherited.with_key(key)
                if (theirs := self._without_echoes(entry.published)) != entry.published
            ]
        )
        for key in keys:
            before, after = self.published(key), tuple(self._stacks(key))
            self._published[key] = after
            self._compiled.pop(key, None)
            self._in_force += sum(bool(p.layers) for p in after)
            self._in_force -= sum(bool(p.layers) for p in before)
            self._deadlines.pop(key, None)
            if due := [layer.deadline for p in after for layer in p.layers if layer.deadline]:
                self._deadlines[key] = min(due)
                self._new_deadline.set()
        if keys:
            self._on_change(keys)

    def _stacks(self, key: str) -> Iterator[Published]:
        sets = {record.flag_set for table in self._own for record in table.with_key(key)}
        sets |= {entry.published.flag_set for entry in self.inherited.with_key(key)}
        for flag_set in sorted(sets, key=lambda name: (name is not None, name)):
            stamps, layers = [], []
            for rank, table in enumerate(self._own):
                if record := table.get((flag_set, key)):
                    stamps.append(record.stamp)
                    if record.data:
                        data = record.data.without_reason()
                        layers.append(Layer(rank, record.stamp, data, record.deadline))
            if entry := self.inherited.get((flag_set, key)):
                above = entry.published
                stamps += above.stamps
                layers += (
                    replace(layer, rank=layer.rank + len(self._own)) for layer in above.layers
                )
            live = tuple(layer for layer in layers if not self._is_past(layer.deadline))
            yield Published(key, flag_set, tuple(sorted(stamps, reverse=True)), live)

    def _without_echoes(self, sent: Published) -> Published:
        """Replicas that fall back on each other hear their own writes from above.

        Those must not count as inherited, or no clear at this level could end them.
        """
        records = filter(None, (table.get(sent.id) for table in self._own))
        return sent.without({stamp for each in records for stamp in (each.stamp, *each.earlier)})

    def _is_past(self, deadline: float | None) -> bool:
        return deadline is not None and deadline <= self.clock()
