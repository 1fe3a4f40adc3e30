"""The `relay` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`.

Only the one that is asked for is imported, so a node's start-up pays for none of the others.
"""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from relay import __version__
from relay.config.errors import BadSetting
from relay.flags.names import without_credentials

COMMANDS = {
    "serve": "run a node",
    "demo": "run an origin, a relay and an edge on this machine, and say what to try",
    "check": "check flag files and settings, without serving them",
    "get": "show the flags that a node serves",
    "watch": "show each change to a node's flags as it happens",
    "status": "show every node below one, or wait until a change has reached them all",
    "usage": "show how often each flag is evaluated",
    "override": "set, clear or list overrides: the kill switch",
    "resolve": "write the flags' values for one host into a config file",
    "client": "make a key for a new client",
    "keygen": "make a key for signing exports",
    "export": "write a node's flags to a signed file, for new nodes to start from",
    "verify": "check a signed export",
}


class Failure(Exception):
    """A command could not do its job. The message is for the user, who is spared a traceback."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def main(argv: Sequence[str] | None = None) -> int:
    # No flag can be sent during a collection, and a full one walks every flag and connection.
    # This way a partial one sees some 12,000 objects at most, and a full one is rare.
    gc.set_threshold(4_000, 1, 250)
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:  # Also while the command is being imported.
        return 130


def _run(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Flags may hold what the locale lacks.
    parser = argparse.ArgumentParser(
        prog="relay",
        description="A feature-flag relay that keeps serving through outages.",
        epilog="New here? Run: relay demo",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"relay {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if argv and argv[0] == name:
            module = importlib.import_module(f"relay.cli.{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.configure(command)
    arguments, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:  # argparse would quote them all, and a misplaced one may hold a secret.
        first = unknown[0].partition("=")[0] if unknown[0][:1] == "-" else unknown[0]
        shown = without_credentials(first)[:60]
        parser.exit(2, f"relay {argv[0]}: unrecognized argument: {shown}; see --help\n")
    try:
        return int(arguments.run(arguments) or 0)
    except (Failure, BadSetting) as error:
        print(f"relay {argv[0]}: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, Failure) else 2
    except BrokenPipeError:  # As in `relay get | head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
