"""One flag, checked and encoded once. Comparing, hashing and serving all use those bytes."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec

type FlagId = tuple[str, str]
"""(flag set, key). The unnamed set is ""."""

type Changes = Mapping[FlagId, Flag | None]
"""What to put where. None deletes."""

DIGEST_BYTES = 16
_DIGEST_MODULUS = 1 << 8 * DIGEST_BYTES

canonical = msgspec.json.Encoder(order="deterministic").encode


class Flag(msgspec.Struct, frozen=True, gc=False):
    id: FlagId
    """Made once, since every table that holds the flag is keyed by it."""
    flag_set: str
    key: str
    source: str
    json: bytes
    """The definition as every subscriber gets it: compact, with sorted keys."""
    fingerprint: int

    @classmethod
    def of(cls, key: str, definition: Mapping[str, Any]) -> Self:
        """Freeze a definition that is already in the form that providers accept."""
        flag_set = flag_set_of(definition.get("metadata"))
        return cls.encoded((flag_set, key), definition.get("source", ""), canonical(definition))

    @classmethod
    def encoded(cls, flag_id: FlagId, source: str, json: bytes) -> Self:
        flag_set, key = sys.intern(flag_id[0]), flag_id[1]
        return cls((flag_set, key), flag_set, key, sys.intern(source), json, fingerprint(key, json))

    def definition(self) -> dict[str, Any]:
        """A copy of the definition that the caller may change."""
        return msgspec.json.decode(self.json, type=dict[str, Any])


def flag_set_of(metadata: object) -> str:
    """As in flagd, only a string names a flag set."""
    name = metadata.get("flagSetId") if isinstance(metadata, dict) else None
    return name if isinstance(name, str) else ""


def fingerprint(key: str, json: bytes) -> int:
    """One flag's share of a digest. Its flag set is in `json`, where a NUL cannot be."""
    return int.from_bytes(hashlib.sha256(key.encode() + b"\0" + json).digest()[:DIGEST_BYTES])


def digest(fingerprints: Iterable[int]) -> bytes:
    """Name a collection of flags. It is a sum, so order is free and a change costs one flag."""
    return (sum(fingerprints) % _DIGEST_MODULUS).to_bytes(DIGEST_BYTES)
