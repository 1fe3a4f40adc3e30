"""Check flag files and settings as a node would read them. It exits with 1 if any is refused.

  relay check flags.json team/*.yaml
  relay check --config relay.toml

Settings are checked with the secrets, certificates and flag files that they name, and with any
RELAY_* in the environment.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import trio

from relay.cli import Failure
from relay.config.address import FileAddress
from relay.config.load import load_settings
from relay.flags.document import MAX_BYTES, DocumentReader
from relay.flags.errors import BadDocument
from relay.flags.flag import digest
from relay.net.tls import server_context
from relay.node import new_state
from relay.serve.evaluation.cors import Cors
from relay.upstream.credentials import Credentials
from relay.upstream.file import doubts, read_flag_file
from relay.upstream.peers import Peers
from relay.watch import read_file


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="flags in JSON or YAML, or settings in TOML",
    )
    parser.add_argument(
        "--config", action="append", default=[], type=Path, metavar="FILE", help="settings, in TOML"
    )


def run(arguments: Namespace) -> int:
    if not arguments.files and not arguments.config:
        raise Failure("name a flag file, or settings with --config", exit_code=2)
    good = [_check_settings(path) for path in arguments.config]
    for path in arguments.files:
        is_settings = path.suffix.lower() == ".toml"
        good.append(
            _check_settings(path) if is_settings else _check_flags(path, str(path), MAX_BYTES)
        )
    return 0 if all(good) else 1


def _check_settings(path: Path) -> bool:
    try:
        settings = load_settings(path, os.environ)
        Peers(new_state(settings, node_id=""), settings)
        Cors(settings.cors_origins)
        for options in settings.sources:
            Credentials(options)
        if tls := settings.tls:
            server_context(tls.cert_file, tls.key_file, tls.client_ca_file)
    except ValueError as error:
        print(error if str(path) in str(error).split() else f"{path}: {error}", file=sys.stderr)
        return False
    print(f"{path}: ok, {len(settings.sources)} sources, {len(settings.clients)} clients")
    good = [
        _check_flags(address.path, options.source_name, settings.max_document_bytes)
        for options in settings.sources
        if isinstance(address := options.address, FileAddress)
    ]
    return all(good)


def _check_flags(path: Path, name: str, limit: int) -> bool:
    reader = DocumentReader(name, limit)
    try:
        found = trio.run(read_flag_file, path, read_file(path, limit), reader, limit)
    except BadDocument as error:
        print(f"{name}: {error}", file=sys.stderr)
        return False
    flags = found.values()
    for doubt in trio.run(doubts, reader, flags):
        print(f"{name}: warning: {doubt}", file=sys.stderr)
    print(
        f"{name}: ok, {len(flags)} flags, digest {digest(flag.fingerprint for flag in flags).hex()}"
    )
    return True
