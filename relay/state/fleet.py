"""The nodes below this one, as they report themselves. What they can make it hold is bounded."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import msgspec
import trio
from msgspec.structs import replace

from relay.signals import Signal
from relay.state import report_tree
from relay.state.clients import Grant, Scope
from relay.state.report_tree import MAX_NAME, Report

REMEMBER_SECS = 900  # Long enough for someone who was paged to come and look.
MAX_DEPARTED = 10_000
MAX_WEIGHT = 2_000_000  # Of all reports that list further nodes: twice 10,000 ordinary ones.
HEARTBEAT_GRACE_SECS = 10


class Remembered(msgspec.Struct):
    """What is kept of a child over a restart."""

    client_id: str | None
    report: Report


class Child:
    """One node's stream from this one."""

    def __init__(
        self, fleet: Fleet, node_id: str, name: str, grant: Grant, is_newest: Callable[[int], bool]
    ) -> None:
        self.grant = grant
        self.report = Report(node_id[:MAX_NAME], name[:MAX_NAME], state="starting", source=None)
        self.weight = 0
        self.reported_at = self.contact_at = trio.current_time()
        self.listed_until = math.inf
        self._fleet = fleet
        self._is_newest: Callable[[int], bool] | None = is_newest
        self._applied = 0
        self._teams = None if grant.teams is None else tuple(sorted(grant.teams))

    @property
    def synced(self) -> bool:
        """Whether it serves this node's newest flags and overrides."""
        return self._is_newest is not None and self._is_newest(self._applied)

    def is_lost(self, now: float) -> bool:
        """A frozen or cut-off node can leave its stream open, but it sends no heartbeats."""
        interval = self.report.heartbeat_secs
        patience = 2 * interval + min(2 * interval, HEARTBEAT_GRACE_SECS)
        return self._is_newest is None or now - self.contact_at > patience

    def spoke(self) -> None:
        self.contact_at = trio.current_time()

    def heard(self, applied_revision: int, data: bytes) -> None:
        """Raises ValueError if the report is unreadable."""
        report, weight = report_tree.decode(data)
        self.report = replace(report, id=self.report.id, name=self.report.name, teams=None)
        self.reported_at = self.contact_at = trio.current_time()
        self._applied = applied_revision
        if self in self._fleet.children:
            self._fleet.weigh(self, weight)

    def hung_up(self) -> None:
        if not self.is_lost(trio.current_time()):
            self.spoke()
        self._is_newest = None  # It would keep the stream and its view in memory.
        self.listed_until = self.contact_at + REMEMBER_SECS

    def as_of(self, now: float, *, keys: bool = True) -> Report:
        """Its last report, aged, with what only its parent can say."""
        lost = self.is_lost(now)
        return replace(
            report_tree.aged(self.report, now - self.reported_at, keys=keys),
            synced=not lost and self.synced,
            teams=self._teams,
            silent_secs=report_tree.later(0, now - self.contact_at) if lost else None,
        )


class Fleet:
    def __init__(self) -> None:
        self.children: set[Child] = set()
        """Those with an open stream."""
        self.changed = Signal()
        self.turnover = 0
        """Goes up whenever one comes or goes."""
        self._departed = OrderedDict[tuple[str | None, str], Child]()
        self._version = 0
        self._weight = 0

    def __iter__(self) -> Iterator[Child]:
        """The children, and those that left not long ago."""
        self._forget_the_departed()
        yield from self.children
        yield from self._departed.values()

    def standing(self) -> object:
        """A cheap value that is equal for as long as nothing changes but the time."""
        self._forget_the_departed()
        now = trio.current_time()
        return self._version, [None if c.is_lost(now) else c.synced for c in self.children]

    @contextmanager
    def joined(
        self, node_id: str, name: str, grant: Grant, is_newest: Callable[[int], bool]
    ) -> Iterator[Child]:
        child = Child(self, node_id, name, grant, is_newest)
        if not node_id:  # A tool has none.
            yield child
            return
        identity = grant.client_id, child.report.name  # A restart changes the id.
        self._forget(identity)
        self.children.add(child)
        self.turnover += 1
        self._announce()
        try:
            yield child
        finally:
            self.children.remove(child)
            self.turnover += 1
            child.hung_up()
            self._forget(identity)
            self._departed[identity] = child
            self._forget_the_departed()
            self._announce()

    def remembered(self) -> list[Remembered]:
        """Those that a restart should wait for, without the nodes below them."""
        now, remembered = trio.current_time(), []
        for child in self:
            if not (report := child.as_of(now, keys=False)).stopped:
                silent_secs = report_tree.later(0, now - child.contact_at)
                alone = replace(
                    report, silent_secs=silent_secs, children=(), unlisted=0, unlisted_unwell=0
                )
                remembered.append(Remembered(child.grant.client_id, alone))
        return remembered

    def expect(self, children: Iterable[Remembered], ago_secs: float, for_secs: float) -> None:
        """List as lost those that were `remembered` before a restart, for at least `for_secs`."""
        now = trio.current_time()
        for client_id, report in map(msgspec.structs.astuple, children):
            teams = None if report.teams is None else frozenset(report.teams)
            grant = Grant(client_id, "edge", teams, Scope())
            child = Child(self, report.id, report.name, grant, is_newest=lambda _: False)
            child.hung_up()
            child.report, child.reported_at = report, now - ago_secs
            child.contact_at = child.reported_at - (report.silent_secs or 0)
            child.listed_until = max(child.contact_at + REMEMBER_SECS, now + for_secs)
            self._departed[client_id, report.name] = child

    def weigh(self, child: Child, weight: int) -> None:
        """Make room for a child's new report, at the cost of whoever takes the most."""
        self._set_weight(child, weight)
        while self._weight > MAX_WEIGHT:
            heaviest = max(self, key=lambda each: each.weight)
            smaller = report_tree.fitted(heaviest.report, heaviest.weight // 2)
            heaviest.report, weight = report_tree.decode(smaller)
            self._set_weight(heaviest, weight)
        self._announce()

    def _set_weight(self, child: Child, weight: int) -> None:
        weight = weight if child.report.children else 0  # One node is small beside its connection.
        self._weight += weight - child.weight
        child.weight = weight

    def _forget(self, identity: tuple[str | None, str]) -> None:
        if child := self._departed.pop(identity, None):
            self._weight -= child.weight
            self._version += 1

    def _forget_the_departed(self) -> None:
        now = trio.current_time()
        while self._departed:
            identity, first = next(iter(self._departed.items()))
            if first.listed_until > now and len(self._departed) <= MAX_DEPARTED:
                break
            self._forget(identity)

    def _announce(self) -> None:
        self._version += 1
        self.changed.fire()
