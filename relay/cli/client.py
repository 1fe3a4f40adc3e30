"""Make a key for a client. The key is shown once, and only its hash goes in the settings.

  relay client new checkout --team payments >> relay.toml
  relay client new eu-relay --role edge

The settings block goes to standard output, and the key to standard error. To rotate a key, list
both hashes in the client's key_sha256 until every caller has the new one.
"""

import json
import sys
from argparse import ArgumentParser, Namespace

from relay.cli import Failure
from relay.state.clients import ROLES, hash_key, new_key


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["new"])
    parser.add_argument("id", help="the client's name")
    parser.add_argument("--team", help="confine it to this team's flag sets")
    parser.add_argument(
        "--role",
        choices=ROLES,
        default="sdk",
        help="each may do all that those before it may (sdk)",
    )


def run(arguments: Namespace) -> None:
    key = new_key()
    block = {
        "id": arguments.id,
        "team": arguments.team,
        "role": arguments.role,
        "key_sha256": hash_key(key),
    }
    if not all(value and value.isprintable() for value in block.values() if value is not None):
        raise Failure("a client's id and team must be printable text", exit_code=2)
    print(f"The key for {arguments.id}, which cannot be shown again:\n\n  {key}", file=sys.stderr)
    print("\n[[clients]]")
    for name, value in block.items():
        if value is not None:
            print(f"{name} = {json.dumps(value, ensure_ascii=False)}")  # A JSON string is TOML too.
