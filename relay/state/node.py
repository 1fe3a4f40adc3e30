"""Everything that a node knows, in one place. Its other parts meet only here."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import trio

from relay.state.access import Access
from relay.state.fleet import Fleet
from relay.state.freshness import Phase, is_ready, phase
from relay.state.meters import Meters
from relay.state.problems import Problems
from relay.state.store import Store
from relay.state.usage import Usage


@dataclass(eq=False)
class NodeState:
    id: str
    name: str
    store: Store
    access: Access
    ready_max_age_secs: float | None
    heartbeat_secs: float = 30
    fleet: Fleet = field(default_factory=Fleet)
    problems: Problems = field(default_factory=Problems)
    usage: Usage = field(default_factory=Usage)
    meters: Meters = field(default_factory=Meters)
    streams: Counter[str] = field(default_factory=Counter)
    """How many are open, by protocol."""
    settled: bool = False
    """Start-up's wait and the first bootstrap attempt are over."""
    on_settling: list[Callable[[], None]] = field(default_factory=list)
    draining: bool = False

    @property
    def role(self) -> Literal["origin", "relay", "edge"]:
        if all(source.is_file for source in self.store.sources):
            return "origin"
        return "relay" if self.fleet.children else "edge"

    @property
    def phase(self) -> Phase:
        return phase(self.store.freshness, trio.current_time(), self.ready_max_age_secs)

    @property
    def ready(self) -> bool:
        return is_ready(self.phase) and not self.draining

    @property
    def subscribers(self) -> int:
        return self.streams.total() - self.streams["fleet"]  # The fleet page takes no flags.

    def settle(self) -> None:
        self.settled = True
        for callback in self.on_settling:
            callback()
        self.store.announce()
