"""Override a flag at a node and everything below it, whether or not the backend is up.

  relay override set new-checkout off --for 2h --reason "card errors"
  relay override set new-checkout off --when zone=eu --when "version<8.2"
  relay override list
  relay override clear new-checkout

It exits with 1 if a replica has not applied the change. If the node's store cannot take a write,
or no node is running, add --emergency to edit flag.db.
"""

from argparse import ArgumentParser, Namespace

from relay.cli.override import commands
from relay.cli.override.arguments import duration, flag_key, unicode, wait_secs, when
from relay.cli.remote import add_options


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    setting = actions.add_parser("set", help="override a flag, in place of its last override")
    clearing = actions.add_parser("clear", help="remove a flag's override")
    listing = actions.add_parser("list", help="show the overrides in force, of every layer")
    setting.set_defaults(action=commands.set_override)
    clearing.set_defaults(action=commands.clear_override)
    listing.set_defaults(action=commands.list_overrides)

    for action in setting, clearing:
        add = action.add_argument
        add("key", type=flag_key, metavar="KEY")
        add("--reason", type=unicode, help="why, for the audit log")
        add("--force", action="store_true", help="for a key that no source has, or several sets do")
        add(
            "--wait",
            type=wait_secs,
            default=5,
            metavar="SECS",
            help="how long replicas and child nodes have to confirm (5)",
        )
    add = setting.add_argument
    add("value", type=unicode, metavar="VALUE", help="a variant's name, or a value")
    add(
        "--when",
        type=when,
        action="append",
        default=[],
        metavar="DIMENSION=VALUE",
        help="only there: zone=eu,us or zone!=eu or version>=8.1; all dimensions must hold",
    )
    add("--for", type=duration, dest="lasts", metavar="TIME", help="expire after 90s, 2h, 1d...")
    listing.add_argument("--json", action="store_true", help="print JSON")

    for action in setting, clearing, listing:
        add = action.add_argument
        add(
            "--flag-set",
            type=unicode,
            metavar="SET",
            help="the flag set, where several have the key",
        )
        add("--emergency", action="store_true", help="use flag.db, which needs no running node")
        add_options(action)


def run(arguments: Namespace) -> None:
    arguments.action(arguments)
