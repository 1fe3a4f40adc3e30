"""A tree of reports, as a list for people: each node once, with what is wrong with it. Pure."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import msgspec

from relay.state.report_tree import Report

type _Teams = tuple[str, ...] | None


class Entry(msgspec.Struct, gc=False):
    id: str
    name: str
    depth: int
    """Its parent is the last entry before it that is less deep."""
    role: str
    version: str
    teams: tuple[str, ...] | None
    state: str
    config_source: str | None
    config_age_secs: int | None
    subscribers: int
    overrides: int
    overridden_here: tuple[str, ...]
    synced: bool
    """It has applied its parent's newest flags and overrides."""
    up_to_date: bool
    """So has every node between it and the top."""
    last_contact_secs: int | None
    """None while it is in contact."""
    conditions: list[str]


class Roster(msgspec.Struct):
    nodes: list[Entry]
    unlisted: int = 0
    unlisted_unwell: int = 0


class _Place(NamedTuple):
    """What a node takes over from those above it."""

    depth: int = 0
    teams: tuple[str, ...] | None = None
    up_to_date: bool = True
    silent_secs: float | None = None


def roster(top: Report, teams: frozenset[str] | None) -> Roster:
    """For a caller confined to `teams`, only theirs, each under the nearest node that shows."""
    listed = Roster([])
    contacts = list(_in_contact(top, None, up_to_date=top.synced))
    in_contact = {(its_teams, node.name) for its_teams, node, _ in contacts}
    followed = {(its_teams, node.id) for its_teams, node, up_to_date in contacts if up_to_date}
    seen: set[tuple[_Teams, str]] = set()

    def add(node: Report, above: _Place) -> None:
        its_teams = above.teams or node.teams  # No team can speak for another.
        silent_secs = above.silent_secs if node.silent_secs is None else node.silent_secs
        up_to_date = above.up_to_date and node.synced and silent_secs is None
        if silent_secs is None and node.id and not node.several_upstreams and node is not top:
            identity = its_teams, node.id
            if identity in seen or (identity in followed and not up_to_date):
                return  # Its link and a fallback are both open, and the other one stands for it.
            seen.add(identity)
        if silent_secs is not None and (its_teams, node.name) in in_contact:
            shows = False  # It has restarted, or moved to another parent.
        elif teams is None or node is top:
            shows = True
        elif its_teams is None:
            shows = False
        elif not (shows := teams.issuperset(its_teams)):
            return
        if shows:
            listed.nodes.append(_entry(node, above.depth, its_teams, up_to_date, silent_secs))
        if node.unlisted and (shows or silent_secs is None):
            listed.unlisted += node.unlisted
            listed.unlisted_unwell += node.unlisted_unwell if up_to_date else node.unlisted
        if node.children:
            place = _Place(above.depth + shows, its_teams, up_to_date, silent_secs)
            for child in sorted(node.children, key=attrgetter("name", "id")):
                add(child, place)

    add(top, _Place())
    if teams is not None:
        listed.nodes[0].overridden_here = ()  # They may be any team's.
    return listed


def _in_contact(
    node: Report, teams: _Teams, *, up_to_date: bool
) -> Iterator[tuple[_Teams, Report, bool]]:
    for child in node.children:
        if child.silent_secs is None:
            its_teams, has_all = teams or child.teams, up_to_date and child.synced
            yield its_teams, child, has_all
            if child.children:
                yield from _in_contact(child, its_teams, up_to_date=has_all)


def _entry(
    node: Report,
    depth: int,
    teams: tuple[str, ...] | None,
    up_to_date: bool,
    silent_secs: float | None,
) -> Entry:
    if silent_secs is not None:
        conditions = ["stopped" if node.stopped else "lost"]
    else:
        conditions = []
        if node.state != "live":
            conditions.append("stale")
        if not up_to_date:
            conditions.append("lagging")
        if node.draining:
            conditions.append("draining")
        if node.overrides:
            conditions.append("overridden")
    # For all we know, a lost node has had no news since we had any of it.
    age_secs = max(node.age_secs or 0, silent_secs or 0)
    return Entry(
        node.id,
        node.name,
        depth,
        node.role,
        node.version,
        teams,
        node.state,
        node.source,
        None if node.source is None else math.ceil(age_secs),
        node.subscribers,
        node.overrides,
        node.overridden_here,
        node.synced,
        up_to_date,
        None if silent_secs is None else math.ceil(silent_secs),
        conditions,
    )
