"""Entries of `trusted_keys`: an Ed25519 public key behind its id, as in `KEY_ID:BASE64`."""

import base64
import hashlib
import re
from collections.abc import Iterable

from relay.config.errors import BadSetting

type TrustedKeys = dict[str, bytes]
"""Public keys, by id."""

_ENTRY = re.compile(r"([0-9a-f]{16}):([A-Za-z0-9+/]{43}=)")


def key_id(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()[:16]


def entry_for(public_key: bytes) -> str:
    return f"{key_id(public_key)}:{base64.b64encode(public_key).decode()}"


def read_trusted_keys(entries: Iterable[str]) -> TrustedKeys:
    """Raises BadSetting. No entry is quoted, as it may be a private key put in by mistake."""
    keys: TrustedKeys = {}
    for place, entry in enumerate(entries, 1):
        if not (parts := _ENTRY.fullmatch(entry.strip())):
            raise BadSetting(
                f"entry {place} of trusted_keys is malformed; give what 'relay keygen' printed"
            )
        named, public_key = parts[1], base64.b64decode(parts[2])
        if named != key_id(public_key):
            raise BadSetting(f"in entry {place} of trusted_keys, the id does not match the key")
        if named in keys:
            raise BadSetting(f"entry {place} of trusted_keys is a duplicate")
        keys[named] = public_key
    if not keys:
        raise BadSetting("a bootstrap file needs trusted_keys; make one with 'relay keygen'")
    return keys
