"""Make a key for signing exports, and print its entry for `trusted_keys`.

  relay keygen --out signing.key

Keep the file where `relay export` runs. Nodes need only the entry.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from relay.cli import Failure
from relay.config.trusted_keys import entry_for


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE", required=True, help="a new file")


def run(arguments: Namespace) -> None:
    key, out = Ed25519PrivateKey.generate(), arguments.out
    try:
        with open(out, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    except FileExistsError:
        raise Failure(f"{out} exists, and a key is never overwritten") from None
    except OSError as error:
        raise Failure(f"cannot write {out}: {error.strerror}") from None
    print(f"Wrote the private key to {out}. Its entry for trusted_keys:", file=sys.stderr)
    print(entry_for(key.public_key().public_bytes_raw()))
