"""Reports: trees of nodes, as they travel up a link. Pure, and never changed once made.

Times in a report are durations at the moment it was made. Whoever holds one knows when it came,
and ages it before passing it on.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

MAX_REPORT_BYTES = 1_040_000  # A message may have 1 MiB.
NODE_BYTES = 100  # What an ordinary node takes, and the least that any is counted as.
MAX_DEPTH = 32
MAX_NAME = 100
MAX_KEYS = 5  # Enough to say what someone switched off. The node itself lists them all.
MAX_NUMBER = 10**12

type Name = Annotated[str, Meta(max_length=MAX_NAME)]
type Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
type Secs = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]


class Report(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The defaults describe an ordinary edge, so that 10,000 of those fit in one message."""

    id: Name = ""
    name: Name = ""
    role: Name = "edge"
    version: Name = ""
    state: Name = "live"
    source: Name | None = "stream"
    age_secs: Secs | None = None
    """None while its flags are current, or it has none."""
    subscribers: Count = 0
    overrides: Count = 0
    overridden_here: Annotated[tuple[Name, ...], Meta(max_length=MAX_KEYS)] = ()
    """Some keys that it overrides itself, rather than by inheritance."""
    draining: bool = False
    heartbeat_secs: Secs = 30
    several_upstreams: bool = False
    """If not, two streams from it are a link and its fallback, and it follows only one."""

    # Its parent fills in these three.
    synced: bool = False
    """Whether it has applied its parent's newest flags and overrides."""
    teams: tuple[str, ...] | None = None
    """Those of its key, or None if it is not confined to any."""
    silent_secs: Secs | None = None
    """The time since the last contact, once it has been lost."""

    children: tuple[Report, ...] = ()
    unlisted: Count = 0
    """Nodes below it for which there was no room."""
    unlisted_unwell: Count = 0

    @property
    def stopped(self) -> bool:
        """It said that it was shutting down, and then it went."""
        return self.draining and self.silent_secs is not None

    @property
    def unwell(self) -> bool:
        well = self.synced and self.state == "live" and self.silent_secs is None
        return not well and not self.stopped


_decode = msgspec.json.Decoder(Report).decode


def decode(data: bytes) -> tuple[Report, int]:
    """A report and its weight. Raises ValueError if it is unreadable or past the limits."""
    report, nodes = _decode(data), 0
    for depth, level in enumerate(_levels(report)):
        nodes += len(level)
        if depth > MAX_DEPTH or nodes * NODE_BYTES > MAX_REPORT_BYTES:
            raise ValueError(
                f"it has more than {MAX_DEPTH} levels or {MAX_REPORT_BYTES // NODE_BYTES} nodes"
            )
    return report, max(len(data), nodes * NODE_BYTES)


def later(secs: float | None, by: float) -> float | None:
    return None if secs is None else min(round(secs + by, 1), MAX_NUMBER)


def aged(report: Report, secs: float, *, keys: bool = True) -> Report:
    """The same tree some time later, and with no flag keys in it if `keys` is false."""
    if keys and not report.children and report.age_secs is None and report.silent_secs is None:
        return report
    return replace(
        report,
        age_secs=later(report.age_secs, secs),
        silent_secs=later(report.silent_secs, secs),
        overridden_here=report.overridden_here if keys else (),
        children=tuple([aged(child, secs, keys=keys) for child in report.children]),
    )


def fitted(report: Report, max_weight: int) -> bytes:
    """Encode as much as fits, and the top node in any case. The healthy are left out first."""
    levels = list(_levels(report))
    room = max_weight // NODE_BYTES
    few_enough = len(levels) <= MAX_DEPTH + 1 and sum(map(len, levels)) <= room
    if few_enough and len(data := msgspec.json.encode(report)) <= max_weight:
        return data
    ranked = _most_telling_first(levels)
    while True:
        room = min(room, len(ranked))
        data = msgspec.json.encode(_pruned(report, {id(node) for node in ranked[:room]}))
        if len(data) <= max_weight or room <= 1:
            return data
        room = min(room - 1, room * max_weight // len(data) * 99 // 100)


def _levels(report: Report) -> Iterator[list[Report]]:
    level = [report]
    while level:
        yield level
        level = [child for node in level for child in node.children]


def _most_telling_first(levels: list[list[Report]]) -> list[Report]:
    """A node always comes after its parent."""
    troubled: set[int] = set()
    for level in reversed(levels):
        for node in level:
            below = any(id(child) in troubled for child in node.children)
            if below or node.unwell or node.overridden_here:
                troubled.add(id(node))
    top, *rest = (node for level in levels[: MAX_DEPTH + 1] for node in level)
    return [top, *sorted(rest, key=lambda node: (id(node) not in troubled, not node.children))]


def _pruned(report: Report, keep: set[int]) -> Report:
    if not report.children:
        return report
    children, unlisted, unwell = [], report.unlisted, report.unlisted_unwell
    for child in report.children:
        if id(child) in keep:
            children.append(_pruned(child, keep))
            continue
        for level in _levels(child):
            unlisted += sum(1 + node.unlisted for node in level)
            unwell += sum(node.unwell + node.unlisted_unwell for node in level)
    return replace(
        report,
        children=tuple(children),
        unlisted=min(unlisted, MAX_NUMBER),
        unlisted_unwell=min(unwell, MAX_NUMBER),
    )
