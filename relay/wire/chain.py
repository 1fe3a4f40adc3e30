"""relay.v1's messages. As in `wire.sync`, each function gives a piece, and pieces concatenate."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import msgspec

from relay.flags.entries import write_entries
from relay.flags.evaluation import HashVersion
from relay.flags.flag import Changes
from relay.flags.records import Published
from relay.state.freshness import ORIGINS, Freshness
from relay.state.source import Lineage
from relay.wire.generated.relay import v1
from relay.wire.overrides import encode_overrides
from relay.wire.protobuf import BadMessage
from relay.wire.sync import checked_context

SERVICE = "relay.v1.Relay"
SUBSCRIBE = f"/{SERVICE}/Subscribe"
WEBSOCKET_PATH = "/v1/sync"

COARSE_PROOF_SECS = 5  # Older proofs are rounded up, so that heartbeats' answers share their bytes.
PART_BYTES = 256 << 10  # Far under the 1 MiB that proxies pass, and a few milliseconds to read.
MAX_AGE_SECS = 1e12  # Older than any clock, and still a number that a header can carry.

_FRACTIONALS: dict[str, HashVersion] = {"v2": "v2", "v3": "v3"}


def flag_parts(changes: Changes, digest: bytes, *, snapshot: bool) -> list[bytes]:
    parts = [v1.Flags(entries=entries) for entries in write_entries(changes, PART_BYTES)]
    parts[0].snapshot = snapshot
    parts[-1].digest = digest
    return [bytes(v1.FromParent(flags=part)) for part in parts]


def override_parts(records: Sequence[Published]) -> list[bytes]:
    if not records:
        return []
    whole = encode_overrides(records)
    if len(whole) <= PART_BYTES or len(records) == 1:
        return [bytes(v1.FromParent(overrides=whole))]
    half = len(records) // 2
    return override_parts(records[:half]) + override_parts(records[half:])


@functools.lru_cache(maxsize=4096)
def revision_field(revision: int) -> bytes:
    return bytes(v1.FromParent(revision=revision))


@functools.lru_cache(maxsize=1024)  # Children that connected together are at the same count.
def answer_fields(heartbeats: int, usage_receipt: bytes) -> bytes:
    return bytes(v1.FromParent(usage_receipt=usage_receipt, heartbeats=heartbeats))


def age_field(freshness: Freshness, now: float) -> bytes:
    age_secs = None if freshness.stale_since is None else freshness.age(now)
    proof_secs = max(0.0, now - freshness.proven_at)
    if proof_secs > COARSE_PROOF_SECS:
        proof_secs = math.ceil(proof_secs)
    return _age_field(freshness.origin, age_secs, proof_secs, freshness.live)


@functools.lru_cache(maxsize=64)
def _age_field(source: str, age_secs: float | None, proof_secs: float, live: bool) -> bytes:
    return bytes(v1.FromParent(age=v1.Age(source, age_secs, proof_secs, live)))


def read_age(age: v1.Age, now: float) -> Freshness:
    if not all(0 <= secs <= MAX_AGE_SECS for secs in (age.age_secs or 0, age.proof_secs)):
        raise BadMessage("an age is negative, absurd or not a number")
    stale_since = None if age.age_secs is None else now - age.age_secs
    # A source that a later release adds is at any rate no stream.
    return Freshness(ORIGINS.get(age.source, "local"), stale_since, now - age.proof_secs, age.live)


def write_lineage(name: str, lineage: Lineage) -> v1.Lineage:
    return v1.Lineage(
        name=name,
        path=sorted(lineage.path),
        sources=sorted(lineage.sources),
        sources_complete=lineage.sources_complete,
        fractional=lineage.fractional or "",
    )


def read_lineage(lineage: v1.Lineage) -> Lineage:
    return Lineage(
        frozenset(lineage.path),
        frozenset(lineage.sources),
        lineage.sources_complete,
        _FRACTIONALS.get(lineage.fractional),
    )


def read_context(data: bytes) -> dict[str, Any]:
    return checked_context(msgspec.json.decode(data, type=dict[str, Any]))
