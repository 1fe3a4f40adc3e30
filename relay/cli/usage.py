"""Show how often each flag was evaluated, at a node and all below it, since that node started.

  relay usage
  relay usage --url relay.eu:8015 --json

Providers that evaluate in their own process are not counted, so a flag with no count may be in use.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import Any, TypedDict

from relay.cli.remote import Remote, add_options
from relay.cli.text import print_table


class _Usage(TypedDict):
    flags: list[dict[str, Any]]
    dropped: int


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the node's answer")
    add_options(parser)


def run(arguments: Namespace) -> None:
    remote = Remote(arguments, operator=True)
    usage = remote.json_of(remote.get("/v1/usage"), _Usage)
    if arguments.json:
        print(json.dumps(usage, indent=2))
        return
    rows = [row for flag in usage["flags"] for row in _rows(flag)]
    print_table(["FLAG", "SET", "VARIANT", "REASON", "COUNT", "LAST SEEN"], rows)
    if usage["dropped"]:
        print(
            f"{usage['dropped']} more evaluations were dropped from a full queue", file=sys.stderr
        )


def _rows(flag: dict[str, Any]) -> list[list[str]]:
    name = [flag["key"] + ("" if flag["defined"] else " (deleted)"), flag["flag_set"] or "-"]
    return [
        [*name, a["variant"] or "-", a["reason"], str(a["count"]), f"{a['last_seen_secs']} s ago"]
        for a in flag["answers"]
    ] or [[*name, "-", "-", "0", "never"]]
