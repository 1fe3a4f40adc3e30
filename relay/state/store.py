"""The store: every source's flags, merged, with overrides on top and one version for it all.

Each change takes the next version, in one step with no checkpoint. So a subscriber's whole
position is one number, and "what is new since?" is a comparison.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from relay.flags.evaluation import HashVersion
from relay.flags.flag import Changes, Flag, canonical
from relay.signals import Signal
from relay.state.clients import Client
from relay.state.flag_table import FlagTable
from relay.state.freshness import Freshness, oldest
from relay.state.overrides import Overrides
from relay.state.source import Lineage, Source
from relay.state.view import MIN_LOG, Lens, View

IDLE_VIEWS = 1024
IDLE_VIEW_BYTES = 64 << 20  # Of flags. With its index and messages a view takes a few times that.
AGE_JITTER_SECS = 0.5  # Each heartbeat restates an age with some network delay. That is no news.


class Fact[T]:
    """Something that subscribers are told, and the version at which it last changed."""

    def __init__(self, value: T) -> None:
        self.value = value
        self.version = 0

    def set(self, value: T, version: int) -> None:
        if value != self.value:
            self.value, self.version = value, version


class Store:
    def __init__(
        self,
        node_id: str,
        sources: Sequence[Source],
        *,
        context: Mapping[str, Any],
        fractional: HashVersion | None,
    ) -> None:
        self.sources = sources
        self.flags = sources[0].flags if len(sources) == 1 else FlagTable()
        """Merged, without overrides."""
        self.overrides = Overrides(self._on_overrides)
        self.version = 0
        self.changed = Signal()
        self.on_inherit: Callable[[], None] = lambda: None

        self.loaded = Fact(False)
        """Whether there are flags to serve. It never goes back."""
        self.context = Fact(b"")
        """As canonical JSON, which tells 1 from true where Python does not."""
        self.lineage = Fact(Lineage())
        self.inherited = Fact[tuple[tuple[Client, ...], ...]](())
        """Each source's clients."""
        self.announced = Fact[Freshness | None](None)
        """The freshness that children last had to hear of. Ask `freshness` for the present one."""

        self._node_id, self._own_context, self._own_fractional = node_id, context, fractional
        self._modified_at = time.time()
        self._withheld = 0
        self._views: dict[Lens, View] = {}
        self._idle: dict[Lens, View] = {}
        """Those of them that nobody holds, the most recently used last."""
        self._restate()

    @property
    def freshness(self) -> Freshness | None:
        if not self.loaded.value:
            return None
        if len(self.sources) == 1:
            return self.sources[0].freshness
        return oldest([source.freshness for source in self.sources if source.freshness])

    @property
    def fractional(self) -> HashVersion:
        return self.lineage.value.fractional or "v2"

    def commit(self, source: Source, changes: Changes) -> None:
        """Apply changes to a source's flags as one update, with whatever else was set on it."""
        self.version += 1
        touched: list[Flag | None] = []
        for flag_id, flag in changes.items():
            old = source.flags.put(flag_id, flag)
            touched += (old, flag)
            if self.flags is not source.flags:
                found = (each.flags.find(flag_id) for each in reversed(self.sources))
                winner = next(filter(None, found), None)
                touched += (self.flags.put(flag_id, winner), winner)
        if flags := list(filter(None, touched)):
            self._refresh_views(flags)
        self._restate()

    def announce(self) -> int:
        """Take a version for a change that is kept elsewhere, and wake the subscribers."""
        self.version += 1
        self.changed.fire()
        return self.version

    @contextmanager
    def withholding(self) -> Iterator[None]:
        """Keep a node that has not yet served from starting to, whatever its sources deliver."""
        self._withheld += 1
        try:
            yield
        finally:
            self._withheld -= 1
            self.version += 1
            self._restate()

    def view(self, lens: Lens) -> View:
        """It is kept current until the next checkpoint, and beyond that within `holding`."""
        view = self._views.get(lens)
        if view is None:
            self._forget_idle_views(keep=IDLE_VIEWS - 1)
            link = lens.scope.link
            table = self.flags if link is None else self.sources[link].flags
            view = View(
                lens, table, self._is_unknown, self.overrides, self.version, self._modified_at
            )
            self._views[lens] = self._idle[lens] = view
        elif not view.holders and next(reversed(self._idle.values())) is not view:
            self._idle[lens] = self._idle.pop(lens)
        return view

    @contextmanager
    def holding(self, lens: Lens) -> Iterator[View]:
        view = self.view(lens)
        view.holders += 1
        self._idle.pop(lens, None)
        try:
            yield view
        finally:
            view.holders -= 1
            if not view.holders:
                self._idle[lens] = view

    def _is_unknown(self, key: str) -> bool:
        """No source has it, so it is no team's secret. Until all have spoken, one may."""
        return self.loaded.value and not self.flags.with_key(key)

    def _forget_idle_views(self, keep: int) -> None:
        size = 0
        for place, view in enumerate(list(reversed(self._idle.values()))):
            size += view.footprint
            if place >= keep or (place and size > IDLE_VIEW_BYTES):
                del self._views[view.lens], self._idle[view.lens]

    def _refresh_views(self, touched: Collection[Flag]) -> None:
        self._modified_at = time.time()
        if len(touched) > 2 * MIN_LOG:
            self._forget_idle_views(keep=0)  # Making one again, if it is wanted, costs no more.
        if not self._views:
            return
        by_set = defaultdict[str, set[str]](set)
        for flag in touched:
            by_set[flag.flag_set].add(flag.key)
        every_key = set[str]().union(*by_set.values())
        sources = {None, *(flag.source for flag in touched)}
        # An override can make a flag up in any view, depending on whether any set has its key.
        overridden = self.overrides.keys()
        everywhere = {key for key in every_key if key in overridden}

        for view in self._views.values():
            if view.lens.selector.source not in sources:
                keys = everywhere
            elif view.flag_sets is None:
                keys = every_key
            else:
                keys = everywhere.union(
                    *(by_set[name] for name in view.flag_sets if name in by_set)
                )
            if keys:
                view.refresh(keys, self.version)

    def _on_overrides(self, keys: Collection[str]) -> None:
        self._modified_at = time.time()
        version = self.announce()
        for view in self._views.values():
            view.refresh(keys, version)

    def _restate(self) -> None:
        """Work out the facts again from the sources."""
        sources, version = self.sources, self.version
        if not (self.loaded.value or self._withheld) and all(each.freshness for each in sources):
            self.loaded.set(True, version)
            for view in self._views.values():  # Some keys are now known to be unknown.
                view.refresh(self.overrides.keys(), version)

        context = {key: value for source in sources for key, value in source.context.items()}
        self.context.set(canonical({**context, **self._own_context}), version)

        above = [source.lineage for source in sources]
        hashings = [self._own_fractional, *(each.fractional for each in reversed(above))]
        lineage = Lineage(
            path=frozenset([self._node_id]).union(*(each.path for each in above)),
            sources=frozenset[bytes]().union(*(each.sources for each in above)),
            sources_complete=all(each.sources_complete for each in above),
            fractional=next(filter(None, hashings), None),
        )
        self.lineage.set(lineage, version)

        if _is_news(self.announced.value, freshness := self.freshness):
            self.announced.set(freshness, version)

        self.inherited.set(tuple(source.clients for source in sources), version)
        if self.inherited.version == version:
            self.on_inherit()
        self.changed.fire()


def _is_news(old: Freshness | None, new: Freshness | None) -> bool:
    if old is None or new is None or (old.origin, old.live) != (new.origin, new.live):
        return old != new
    if old.stale_since is None or new.stale_since is None:
        return old.stale_since != new.stale_since
    return abs(old.stale_since - new.stale_since) > AGE_JITTER_SECS
