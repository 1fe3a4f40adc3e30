"""Write a running node's flags and clients to a signed file, for new nodes to start from.

  relay export relay.eu:8015 --key signing.key --out eu.fgs

It holds what the reading key's team may see, and no overrides. The signing happens here, so no
server needs the private key.
"""

import codecs
import stat
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import trio
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from relay.cli import Failure
from relay.cli.follow import following
from relay.cli.remote import Remote, add_options
from relay.cli.verify import describe
from relay.config.trusted_keys import entry_for, read_trusted_keys
from relay.storage.disk import write_atomically
from relay.storage.export import read_export, write_export
from relay.storage.fgs import BadFile, label


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the node, as HOST:PORT or a URL")
    add("--key", type=Path, metavar="FILE", required=True, help="from 'relay keygen'")
    add("--out", type=Path, metavar="FILE", required=True, help="new, or an older export")
    add_options(parser, url=False)


def run(arguments: Namespace) -> None:
    key, out = _read_key(arguments.key), arguments.out
    if not _may_replace(out):
        raise Failure(f"--out would replace {out}, which is no export", exit_code=2)
    data, summary = trio.run(_export, Remote(arguments), key)
    try:
        mode = stat.S_IMODE(out.stat().st_mode) if out.exists() else 0o600
        write_atomically(out.resolve(), data, mode=mode)
    except OSError as error:
        raise Failure(f"cannot write {out}: {error.strerror}") from None
    print(f"Wrote {out}: {summary}", file=sys.stderr)


def _may_replace(path: Path) -> bool:
    """Only an export, of any version, or an empty file such as mktemp makes."""
    start = label("export").rsplit(b" ", 2)[0]
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return False
        with path.open("rb") as file:
            return start.startswith(file.read(len(start)))
    except FileNotFoundError:
        return True
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None


async def _export(remote: Remote, key: Ed25519PrivateKey) -> tuple[bytes, str]:
    async with following(remote) as state:
        try:
            data = await write_export(state.store.sources[0], key)
        except BadFile as error:
            raise Failure(f"nothing was exported from {remote.place}: {error}") from None
    trusted = read_trusted_keys([entry_for(key.public_key().public_bytes_raw())])
    return data, describe(await read_export(data, trusted))


def _read_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = load_pem_private_key(path.read_bytes().removeprefix(codecs.BOM_UTF8), password=None)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}", exit_code=2) from None
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise Failure(f"{path} is not an unencrypted Ed25519 key; 'relay keygen' makes one", 2)
    return key
