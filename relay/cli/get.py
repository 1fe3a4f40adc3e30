"""Show the flags that a node serves, overrides included, and how old they are.

  relay get
  relay get new-checkout --url relay.eu:8015
  relay get --selector flagSetId=payments --json

It exits with 1 if a named flag does not exist, 3 if the node cannot be reached or has no flags
yet, and 4 if it refuses the key.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from typing import Any, TypedDict

from relay.cli import Failure
from relay.cli.remote import Remote, add_options, add_selector
from relay.cli.text import plain, print_table
from relay.config.errors import nearest
from relay.flags.overriding import MARKER
from relay.wire import headers

_SCHEMES = ("http://", "https://", "grpc://", "grpcs://")


class _Flag(TypedDict):
    state: str
    variants: dict[str, Any]


class _Document(TypedDict):
    flags: dict[str, _Flag]


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("keys", nargs="*", metavar="KEY", help="show these flags in full")
    add_selector(parser)
    parser.add_argument("--json", action="store_true", help="print a flagd document")
    add_options(parser)


def run(arguments: Namespace) -> None:
    if any(key.startswith(_SCHEMES) for key in arguments.keys):  # Not quoted: it may hold a secret.
        raise Failure("the node goes after --url", exit_code=2)
    remote = Remote(arguments, operator=True)
    response = remote.get("/v1/flags", params={"selector": arguments.selector})
    flags: dict[str, Any] = remote.json_of(response, _Document)["flags"]
    if missing := [key for key in arguments.keys if key not in flags]:
        names = ", ".join(map(repr, missing))
        raise Failure(f"there is no flag {names}{nearest(missing[0], flags)}")
    flags = {key: flags[key] for key in arguments.keys} or flags

    if arguments.json:
        print(json.dumps({"flags": flags}, indent=2))
    elif arguments.keys:
        for key, flag in flags.items():
            lines = f"{key}: {json.dumps(flag, indent=2, ensure_ascii=False)}".split("\n")
            print(*map(plain, lines), sep="\n")
    else:
        print_table(
            ["FLAG", "SET", "STATE", "DEFAULT", "RULES"], [_row(*each) for each in flags.items()]
        )
    source, age = (response.headers.get(name, "?") for name in (headers.SOURCE, headers.AGE))
    print(plain(f"{len(flags)} flags, source {source}, {age} s old"), file=sys.stderr)


def _row(key: str, flag: dict[str, Any]) -> list[str]:
    metadata, default = flag.get("metadata", {}), flag.get("defaultVariant")
    value = json.dumps(flag["variants"].get(default), ensure_ascii=False)
    rules = ["override"] * (MARKER in metadata) + ["targeting"] * bool(flag.get("targeting"))
    return [
        key,
        str(metadata.get("flagSetId", "-")),
        flag["state"],
        f"{default} = {value[:40]}{'...' * (len(value) > 40)}" if default else "-",
        ", ".join(rules) or "-",
    ]
