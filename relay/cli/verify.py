"""Check a signed export, before an outage does.

  relay verify eu.fgs --trusted-key ENTRY
  relay verify --config relay.toml

With --config, it fetches that node's bootstrap file, or takes the one given, and checks it as the
node would with an empty disk.
"""

import os
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import trio

from relay.cli import Failure
from relay.config.load import load_settings
from relay.config.settings import BootstrapSettings, SourceSettings
from relay.config.trusted_keys import read_trusted_keys
from relay.flags.names import without_credentials
from relay.storage.bootstrap import judge, when, whose
from relay.storage.export import Export, read_export
from relay.storage.fetch import fetch
from relay.storage.fgs import BadFile
from relay.storage.floor import Floor
from relay.upstream.credentials import Credentials


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="a path or an https:// URL")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--trusted-key", action="append", metavar="ENTRY", help="as 'relay keygen' printed it")
    add("--config", type=Path, metavar="FILE", help="a node's settings, with [bootstrap]")


def run(arguments: Namespace) -> None:
    options = None
    if arguments.config:
        given = {"bootstrap": {"source": arguments.file}} if arguments.file else {}
        node = load_settings(arguments.config, os.environ, given)
        if (settings := node.bootstrap) is None:
            raise Failure(f"{arguments.config} has no [bootstrap]", exit_code=2)
        options = next(source for source in node.sources if source.network_addresses)
    elif arguments.file:
        settings = BootstrapSettings(source=arguments.file, trusted_keys=arguments.trusted_key)
    else:
        raise Failure("name the file to check", exit_code=2)

    name = without_credentials(settings.source)
    try:
        print(f"{name} is good: {describe(trio.run(_check, settings, options))}")
    except BadFile as error:
        raise Failure(f"{name} would be ignored: {error}") from None


async def _check(settings: BootstrapSettings, options: SourceSettings | None) -> Export:
    data = await fetch(settings.source, settings.ca_file)
    export = await read_export(data, read_trusted_keys(settings.trusted_keys))
    if options is None:
        return export
    return judge(export, Floor(current_at=0), settings, options, Credentials(options).secret.value)


def describe(export: Export) -> str:
    return (
        f"{len(export.flags)} flags and {len(export.clients)} clients for {whose(export.team)}, "
        f"current at {when(export.generated_at)} ({time.time() - export.generated_at:.0f} s ago), "
        f"signed by {export.signed_by}"
    )
