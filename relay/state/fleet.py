"""The nodes below this one, as they report themselves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from relay.state.clients import Grant
from relay.state.signal import Signal


class Report(msgspec.Struct):
    """What a node says of itself and those below it."""

    id: str = ""
    name: str = ""
    role: str = ""
    version: str = ""
    state: str = ""
    subscribers: int = 0
    overrides: int = 0
    synced: bool = False
    """Whether it has applied its parent's newest flags and overrides. The parent fills this in."""
    children: list[Report] = []


class Child:
    """One node's stream from this one."""

    def __init__(
        self, fleet: Fleet, node_id: str, name: str, grant: Grant, is_newest: Callable[[int], bool]
    ) -> None:
        self.grant = grant
        self.report = Report(node_id, name)
        self._fleet = fleet
        self._is_newest = is_newest
        self._applied = 0

    @property
    def synced(self) -> bool:
        """Whether it serves this node's newest flags and overrides."""
        return self._is_newest(self._applied)

    def heard(self, applied_revision: int, report: bytes) -> None:
        """Raises ValueError if the report is unreadable."""
        self.report = msgspec.json.decode(report, type=Report)
        self._applied = applied_revision
        self._fleet.changed.fire()


class Fleet:
    def __init__(self) -> None:
        self.children: set[Child] = set()
        self.changed = Signal()

    @contextmanager
    def joined(
        self, node_id: str, name: str, grant: Grant, is_newest: Callable[[int], bool]
    ) -> Iterator[Child]:
        child = Child(self, node_id, name, grant, is_newest)
        if node_id:  # A tool has none.
            self.children.add(child)
        self.changed.fire()
        try:
            yield child
        finally:
            self.children.discard(child)
            self.changed.fire()
