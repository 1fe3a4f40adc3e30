"""Run a node: follow the sources, and serve their flags on one port.

  relay serve --uri flags.json
  relay serve --uri grpc://relay.eu:8015 --sync-port 8016 --name edge-1
  relay serve --config relay.toml

An option beats RELAY_* in the environment, which beats the settings file.
"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

import trio

from relay.cli.logs import start_logging
from relay.cli.process import BootClock, run_until_signalled
from relay.config.load import anonymous_from, context_from, load_settings, sources_from
from relay.config.settings import Settings


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config",
        type=Path,
        metavar="FILE",
        default=os.environ.get("RELAY_CONFIG") or None,
        help="settings, in TOML",
    )
    add(
        "-f",
        "--uri",
        action="append",
        default=[],
        help="a file, grpc(s)://, http(s):// or ws(s)://; of several, the later wins",
    )
    add("-s", "--sources", dest="flagd_sources", metavar="JSON", help="more sources, as in flagd")
    add("-g", "--sync-port", metavar="PORT", help="the one port (8015)")
    add(
        "--listen",
        metavar="ADDRESS",
        help="127.0.0.1; any other needs clients or --allow-anonymous",
    )
    add(
        "--allow-anonymous",
        nargs="?",
        const=True,
        type=anonymous_from,
        metavar="TEAMS",
        help="serve callers that have no key: every flag, or these teams'",
    )
    add("--name", help="what the logs and the fleet call this node")
    add("--state-dir", metavar="DIR", help="where snapshots and overrides are kept")
    add(
        "-X",
        "--context-value",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="add to every evaluation's context",
    )
    add(
        "-C",
        "--cors-origin",
        action="append",
        dest="cors_origins",
        metavar="ORIGIN",
        help="let pages from this origin evaluate flags",
    )
    add(
        "--sync-http-enabled",
        nargs="?",
        const="true",
        metavar="BOOL",
        help="false turns off /v1/flags",
    )
    add("--log-format", metavar="FORMAT", help="text or json")
    add("--log-level", metavar="LEVEL", help="debug, info, warning or error")


def run(arguments: Namespace) -> None:
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in Settings.__struct_fields__ and value is not None
    }
    if sources := sources_from(arguments.uri, arguments.flagd_sources):
        given["sources"] = sources
    given["context"] = context_from(arguments.context_value)

    def load() -> Settings:
        return load_settings(arguments.config, os.environ, given)

    settings = load()
    start_logging(settings.log_format, settings.log_level)
    trio.run(run_until_signalled, arguments.config, load, clock=BootClock())
