"""Show a node and every node below it: how old its flags are, and whether it has the newest.

examples:
  relay status
  relay status --url relay.eu.example.com:8015 --json
  cp flags.json /etc/relay/ && relay status --wait-synced --timeout 30
  relay status --wait-synced --ignore stale      # in an outage: has the override got everywhere?

exit codes: 0 done, 1 not synced in time, 2 a mistake in the command, 3 unreachable, 4 key refused
"""

import json
import math
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from relay.cli import Failure
from relay.cli.remote import UNREACHABLE, Remote, add_options
from relay.net.errors import printable
from relay.state.roster import Entry, Roster

LOOK_SECS = 0.25
STEADY_SECS = 1  # An edit made just before the command may still be on its way to the node.
MAX_NAMED = 10

_BLOCKING = ("lost", "stale", "lagging")
_COLOURS = {"lost": "red", "stale": "yellow", "lagging": "blue", "overridden": "magenta"}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--wait-synced",
        action="store_true",
        help="wait until no node is lagging, stale or lost",
    )
    add("--timeout", type=float, default=60, metavar="SECS", help="how long to wait (60)")
    add(
        "--ignore",
        action="append",
        default=[],
        choices=["lost", "stale"],
        help="do not wait on nodes for being this; repeatable",
    )
    add("--json", action="store_true", help="print what /v1/fleet answers")
    add_options(parser)


def run(arguments: Namespace) -> None:
    if not 0 <= arguments.timeout < math.inf:
        raise Failure("--timeout is a number of seconds, from 0", exit_code=2)
    remote = Remote(arguments, operator=True)
    blocking = [condition for condition in _BLOCKING if condition not in arguments.ignore]
    if arguments.wait_synced:
        body, fleet = _wait(remote, blocking, arguments.timeout)
    else:
        body, fleet = _fetch(remote)
    if arguments.json:
        print(json.dumps(body, indent=2))
    else:
        _show(fleet)
    if arguments.wait_synced and (late := _obstacles(fleet, blocking)):
        more = f", and {len(late) - MAX_NAMED} more" if len(late) > MAX_NAMED else ""
        raise Failure(f"not synced in {arguments.timeout:g} s: {', '.join(late[:MAX_NAMED])}{more}")


def _fetch(remote: Remote) -> tuple[Any, Roster]:
    body = remote.json_of(remote.get("/v1/fleet"), Roster)
    return body, msgspec.convert(body, Roster)


def _wait(remote: Remote, blocking: Collection[str], secs: float) -> tuple[Any, Roster]:
    """The fleet once it has been synced for a moment, or as it is when the time is up."""
    deadline, synced_since = time.monotonic() + secs, math.inf
    while True:
        now = time.monotonic()
        try:
            body, fleet = _fetch(remote)
        except Failure as failure:  # The deploy may be restarting this very node.
            if failure.exit_code != UNREACHABLE or now >= deadline:
                raise
            synced_since = math.inf
        else:
            synced_since = math.inf if _obstacles(fleet, blocking) else min(synced_since, now)
            if now - synced_since >= STEADY_SECS or now >= deadline:
                return body, fleet
        time.sleep(LOOK_SECS)


def _obstacles(fleet: Roster, blocking: Collection[str]) -> list[str]:
    late = [
        f"{printable(node.name)} is {' and '.join(wrong)}"
        for node in fleet.nodes
        if (wrong := [condition for condition in node.conditions if condition in blocking])
    ]
    if fleet.unlisted_unwell:
        late.append(f"{fleet.unlisted_unwell} unlisted nodes are not well")
    return late


def _show(fleet: Roster) -> None:
    table = Table(box=None, pad_edge=False)
    for title in "NODE", "ROLE", "VERSION", "SOURCE", "AGE", "SUBSCRIBERS", "OVERRIDES", "STATUS":
        numeric = title in ("AGE", "SUBSCRIBERS", "OVERRIDES")
        table.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for branch, node in zip(_branches(fleet.nodes), fleet.nodes, strict=True):
        cells = node.role, node.version, node.config_source or "-"
        numbers = _duration(node.config_age_secs), str(node.subscribers), str(node.overrides)
        table.add_row(
            Text(branch + printable(node.name)),
            *(Text(printable(cell)) for cell in cells),
            *numbers,
            _status(node),
        )
    console = Console(width=None if sys.stdout.isatty() else 1000)  # Never fold a line for grep.
    with console.capture() as drawn:
        console.print(table)
    print(*map(str.rstrip, drawn.get().splitlines()), sep="\n")
    present = [node for node in fleet.nodes if "stopped" not in node.conditions]
    unlisted = f", and {fleet.unlisted} more are not listed" if fleet.unlisted else ""
    print(f"\n{sum(map(_is_synced, present))} of {len(present)} nodes are synced{unlisted}")


def _is_synced(node: Entry) -> bool:
    return node.up_to_date and node.state == "live"


def _branches(nodes: list[Entry]) -> Iterator[str]:
    """The lines of the tree. Working upwards, it is known which levels have more to come."""
    lines: list[str] = []
    continuing: set[int] = set()
    for node in reversed(nodes):
        trunk = "".join("│  " if depth in continuing else "   " for depth in range(1, node.depth))
        twig = "├─ " if node.depth in continuing else "└─ "
        lines.append(trunk + twig if node.depth else "")
        continuing = {depth for depth in continuing if depth < node.depth} | {node.depth}
    return reversed(lines)


def _status(node: Entry) -> Text:
    details = {
        "stale": node.state,
        "overridden": ", ".join(node.overridden_here),
        "lost": f"last contact {_duration(node.last_contact_secs)} ago",
        "stopped": f"{_duration(node.last_contact_secs)} ago",
    }
    words = [Text("synced", "green")] if _is_synced(node) else []
    for condition in node.conditions:
        word = f"{condition} ({detail})" if (detail := details.get(condition)) else condition
        words.append(Text(printable(word), _COLOURS.get(condition, "dim")))
    return Text(", ").join(words)


def _duration(secs: int | None) -> str:
    if secs is None:
        return "-"
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if secs >= 2 * size:
            return f"{secs // size} {unit}"
    return f"{secs} s"
